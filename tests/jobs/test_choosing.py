"""Which run a recipe means. `ddpipe train` and the main job both ask the pipeline."""

import json
import shutil
from pydoc_data.topics import topics

import pytest

from ddpipe.errors import UserError
from ddpipe.jobs.comparison import arm_recipes, design
from ddpipe.jobs.pipeline import pipeline
from ddpipe.recipe import override
from ddpipe.runs.run import Run
from ddpipe.runs.weights import export_checkpoint
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from tests.eval.helpers import SENTENCES, checkpoint_in
from tests.helpers import jsonl, recipe_for, write
from tests.train.runs import lines, train

TEXTS = [topics[name] for name in sorted(topics)]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "corpus/first.jsonl", jsonl(TEXTS[:20])).parent


def recipe_in(folder, **changes):
    return recipe_for(folder, **{"schedule__steps": 3, "schedule__tokens_per_step": 256} | changes)


def choose(recipe, site, fresh=False):
    with pipeline(site) as stages:
        return stages.choose_run(recipe, fresh)


def finished(recipe, site):
    run = choose(recipe, site).run
    run.finish(Store.of(site))
    return run


def test_new_data_waits_for_an_unfinished_run_unless_it_is_left(folder, site):
    first = choose(recipe_in(folder), site).run
    write(folder / "second.jsonl", jsonl(TEXTS[20:30]))
    assert choose(recipe_in(folder), site).run.name == first.name
    second = choose(recipe_in(folder), site, fresh=True).run
    assert second.snapshot != first.snapshot
    shutil.rmtree(folder)
    assert choose(recipe_in(folder), site).run.name == second.name


def test_a_finished_run_stands_until_enough_is_new(folder, site):
    recipe = recipe_in(folder, operations__min_new_tokens=1000)
    first = finished(recipe, site)
    assert choose(recipe, site) == (first, f"The corpus has not changed since {first.name}.")
    write(folder / "second.jsonl", jsonl([*TEXTS[:20], "Little is new."]))
    run, reason = choose(recipe, site)
    assert run.name == first.name and "1,000 are needed" in reason
    write(folder / "third.jsonl", jsonl(TEXTS[20:30]))
    run = choose(recipe, site).run
    assert (run.finished, run.continues, run.snapshot) == (False, None, run.corpus)


def test_settings_outside_the_id_follow_the_recipe_and_others_start_a_run(folder, site):
    first = finished(recipe_in(folder), site)
    assert choose(recipe_in(folder, eval__every=2), site).run.name == first.name
    assert Run.load(Store.of(site), first.name).recipe.eval.every == 2
    assert choose(recipe_in(folder, train__lr=0.5), site).run.name != first.name


def test_a_run_started_again_keeps_its_time_and_becomes_the_latest(folder, site):
    first = choose(recipe_in(folder), site).run
    added = write(folder / "second.jsonl", jsonl(TEXTS[20:30]))
    choose(recipe_in(folder), site, fresh=True)
    added.unlink()
    choose(recipe_in(folder), site, fresh=True)
    latest = choose(recipe_in(folder), site).run
    assert (latest.name, latest.created) == (first.name, first.created)


def test_short_new_documents_do_not_shrink_the_context(folder, site, tmp_path):
    recipe = recipe_in(folder, operations__on_new_data="continue", data__holdout=0.2, eval__held_out_tokens=2048)
    recipe = override(recipe, {"operations.max_regression": None})
    first = train(recipe, site)
    for number in (1, 2):
        write(folder / f"short-{number}.jsonl", jsonl([text for text in SENTENCES[number::2] if len(text) < 100]))
        result = train(recipe, site)
    run = Run.load(Store.of(site), result.run_dir.name)
    assert run.lineage(Store.of(site))[2].name == first.run_dir.name
    assert Plan.load(Store.of(site), run.plan).max_length <= 32
    assert export_checkpoint(result.checkpoint, tmp_path / "export")["max_position_embeddings"] == 256
    assert lines(result.run_dir, "held_out.jsonl")[-1]["by_position"][-1]["end"] == 256


@pytest.mark.parametrize("on_new_data", ["retrain", "continue"])
def test_another_model_in_the_pretrained_folder_starts_anew(on_new_data, folder, site, tmp_path):
    model = checkpoint_in(tmp_path / "model", 256)
    recipe = recipe_in(folder, model__from_pretrained=str(model), operations__on_new_data=on_new_data)
    finished(recipe, site)
    write(folder / "second.jsonl", jsonl(TEXTS[20:30]))
    last = finished(recipe, site)
    assert choose(recipe, site).run.name == last.name
    checkpoint_in(model, 512)
    run = choose(recipe, site).run
    assert (run.finished, run.continues, run.snapshot) == (False, None, last.corpus)


def test_what_verify_set_aside_is_built_again_for_a_finished_run(folder, site):
    first = finished(recipe_in(folder), site)
    Store.of(site).delete(f"plans/{first.plan}.json")
    assert choose(recipe_in(folder), site).run.name == first.name
    assert Plan.load(Store.of(site), first.plan).steps == 3


@pytest.mark.parametrize("compared", [False, True])
def test_what_is_cheap_to_check_is_refused_first(compared, folder, site, tmp_path, monkeypatch):
    """Each mistake in turn hides the next, and none costs a download or a token."""
    monkeypatch.setenv("DDPIPE_TASK_MIRROR", "no mirror")
    model = write(tmp_path / "t5/config.json", json.dumps({"model_type": "t5", "is_encoder_decoder": True})).parent
    recipe = recipe_in(tmp_path / "none", eval__tasks=["piqua"], model__from_pretrained=str(model), data__holdout=0.1)
    for cause, mended in [
        ("did you mean 'piqa'", {"eval.tasks": ["piqa"]}),
        ("there are no files at", {"data.sources.0.path": str(folder)}),
        ("not a causal language model", {"model.preset": "tiny"}),
        ("DDPIPE_TASK_MIRROR must be", {}),
    ]:
        with pytest.raises(UserError, match=cause), pipeline(site) as stages:
            design(recipe, arm_recipes(recipe), stages) if compared else stages.choose_run(recipe)
        recipe = override(recipe, mended)
    assert not Store.of(site).sizes("shards")
