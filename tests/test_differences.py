import re
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from ddpipe.report.context import verdict
from ddpipe.report.differences import in_held_out, outgrown_length, paired


@pytest.mark.parametrize("seed", range(20))
def test_a_difference_is_significant_where_a_paired_t_test_says_so(seed):
    rng = np.random.default_rng(seed)
    before = rng.normal(3, 1, 2 + seed % 5)
    after = before + rng.normal(0.1, 0.1, len(before))
    found, test = paired(after, before), stats.ttest_rel(after, before)
    assert found.mean / found.error == pytest.approx(test.statistic)
    assert found.is_significant() == (test.pvalue < 0.05)


def test_the_error_over_documents_of_unequal_sizes_is_that_of_drawing_them_again():
    rng = np.random.default_rng(0)
    tokens = rng.integers(10, 2000, (2000, 32))
    found = [
        paired(nats, 0, sizes) for nats, sizes in zip(tokens * rng.normal(0.1, 0.2, tokens.shape), tokens, strict=True)
    ]
    assert np.mean([one.error for one in found]) == pytest.approx(np.std([one.mean for one in found]), rel=0.1)


def test_no_error_is_given_for_one_document_for_other_tokens_or_for_older_scores():
    after = {"loss": 2, "groups": [[20, 10, 20, 10], [40, 20, 40, 20]]}
    for before in ({"loss": 3}, {"loss": 3, "groups": [[30, 10, 30, 10], [90, 30, 90, 30]]}):
        assert in_held_out(after, before, "loss") == (-1, None, 1)
    assert not paired([1], [9]).is_significant()


def test_context_is_said_to_help_only_as_far_as_it_does():
    rng = np.random.default_rng(0)

    def claim(gains):
        losses = rng.normal(3, 1, 8) - np.array(gains)[:, None] + rng.normal(0, 0.02, (len(gains), 8))
        return outgrown_length({str(512 << at): {"losses": row} for at, row in enumerate(losses)})

    assert sum(claim([0] * 5) is not None for _ in range(200)) <= 10
    assert claim([0, 0.2, 0.4, 0.4, -6]) == 1024


@pytest.mark.parametrize(
    ("repeats", "claim"), [(1, r"shows no clear change \(.*, on only 3 documents\)"), (4, r"fell \([^,]*\)")]
)
def test_a_claim_says_if_it_rests_on_few_documents(repeats, claim):
    def scores(losses):
        return {"held_out": {"loss": np.mean(losses), "groups": [[loss, 1, 0, 0] for loss in losses * repeats]}}

    results = SimpleNamespace(scores=scores([3, 4, 5]), before={"before": scores([6, 6, 6])})
    assert re.fullmatch(rf"Loss on held-out text {claim}\.", verdict(results))
