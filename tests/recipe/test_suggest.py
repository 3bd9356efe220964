import json

import numpy as np
import pytest

from ddpipe.jobs.init import choose_settings, suggest_recipe
from ddpipe.jobs.pipeline import plan_recipe
from ddpipe.recipe import load_recipe
from tests.helpers import jsonl, write


def test_init_writes_a_source_per_subfolder_and_finds_their_text(tmp_path, site):
    texts = [f"Document {number} " + "has words " * number for number in range(300)]
    write(tmp_path / "c" / "a: #b" / "x.jsonl", jsonl(texts))
    write(
        tmp_path / "c" / "web" / "x.jsonl",
        "\n".join(json.dumps({"url": "http://a", "meta": {"body": t}}) for t in texts),
    )
    write(tmp_path / "c" / "README.md", "About")
    recipe = load_recipe(
        write(tmp_path / "elsewhere" / "r.yaml", suggest_recipe(str(tmp_path / "c"), site, "builtin-4k", None))
    )
    assert [(source.name, source.text_field) for source in recipe.data.sources] == [
        ("a_b", "text"),
        ("web", "meta.body"),
    ]
    plan = plan_recipe(recipe, site)
    assert plan.steps > 50
    assert plan.ledger.held_out > 0
    assert plan.ledger.trained > 0.7 * plan.ledger.read


@pytest.mark.parametrize(
    "tokens, gpus, preset, step",
    [
        (1e12, 0, "tiny", 4096),
        (1e8, 1, "160m", 2**16),
        (1e10, 1, "410m", 2**19),
        (1e12, 1, "1b", 2**19),
        (1e12, 8, "7b", 2**19),
    ],
)
def test_the_model_and_step_follow_the_corpus_and_the_machine(tokens, gpus, preset, step):
    lengths = 2.0 ** np.arange(6, 16)
    choice = choose_settings(lengths, tokens / 10 / lengths, [80 * 10**9] * gpus)
    assert (choice.preset, choice.tokens_per_step) == (preset, step)
    assert choice.tokens_per_step % (choice.max_length * max(1, gpus)) == 0


def test_a_small_budget_gets_mostly_short_rows_only_if_the_documents_ends_supply_them():
    ragged, round_ = np.arange(100.0, 9000, 7), np.array([4096.0])
    choice = choose_settings(ragged, np.full(len(ragged), 50.0), [])
    assert choice.mixture == {64: 2, 128: 2, 256: 2, 512: 2, 1024: 1, 2048: 1} and choice.min_length == 64
    assert choose_settings(round_, np.array([1e5]), []).mixture is None
