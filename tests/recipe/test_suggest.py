import json
from pydoc_data.topics import topics

import numpy as np
import pytest

from ddpipe.jobs.init import suggest_recipe
from ddpipe.jobs.pipeline import plan_recipe
from ddpipe.jobs.sizing import Documents, choose_settings
from ddpipe.recipe import load_recipe
from ddpipe.runs.branches import warnings_on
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
    assert plan.ledger.trained > 0.4 * plan.ledger.read  # the second source is a copy of the first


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
    lengths = 2 ** np.arange(6, 16)
    choice = choose_settings(Documents(lengths, tokens / 10 / lengths, 0 * lengths), [80 * 10**9] * gpus)
    assert (choice.preset, choice.tokens_per_step) == (preset, step)
    assert choice.tokens_per_step % (choice.max_length * max(1, gpus)) == 0


def test_a_small_budget_gets_mostly_short_rows_only_if_the_sources_can_keep_their_shares():
    ragged = np.arange(100, 9000, 7)
    choice = choose_settings(Documents(ragged, np.full(len(ragged), 50.0), 0 * ragged), [])
    assert choice.mixture == {64: 2, 128: 2, 256: 2, 512: 2, 1024: 1, 2048: 1} and choice.min_length == 64
    assert choose_settings(Documents(np.array([3072]), np.array([1e5]), np.array([0])), []).mixture is None


WORDS = " ".join(topics.values()).split()


def texts_of(sizes, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(WORDS[at] for at in rng.integers(0, len(WORDS), size)) for size in sizes]


@pytest.mark.parametrize(
    "sources",
    [
        {"tweets": (3000, 2.5, 0.4)},
        {"news": (600, 5.3, 0.5)},
        {"books": (30, 9, 0.3)},
        {"tweets": (3000, 2.5, 0.4), "news": (300, 5.3, 0.5), "books": (10, 9, 0.3)},
    ],
    ids=lambda sources: "+".join(sources),
)
def test_what_init_writes_raises_no_warning_and_loses_no_token(sources, tmp_path, site):
    for seed, (name, (count, mean, spread)) in enumerate(sources.items()):
        sizes = 1 + np.random.default_rng(seed).lognormal(mean, spread, count).astype(int)
        write(tmp_path / "c" / name / "a.jsonl", jsonl(texts_of(sizes, seed)))
    recipe = load_recipe(write(tmp_path / "r.yaml", suggest_recipe(str(tmp_path / "c"), site, None, None)))
    plan = plan_recipe(recipe, site)
    assert warnings_on(recipe, plan, site) == []
    assert plan.ledger.too_short == 0 and plan.ledger.padding < 0.02 * plan.ledger.trained
