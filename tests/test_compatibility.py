"""What an earlier release stored must open, whole, and go on as it would have."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest

from ddpipe.data.progress import silent
from ddpipe.jobs.pipeline import choose_run, plan_recipe, prepare
from ddpipe.jobs.upkeep import verify
from ddpipe.layout.layout import Layout
from ddpipe.recipe import Site, override, parse_recipe
from ddpipe.runs.checkpoints import read_manifest
from ddpipe.runs.run import Run
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train.launch import launch
from tests.fixtures.make_workspace import RECIPE, VARIANTS, batches_id

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=["format-1", "format-2"])
def stored(request, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / request.param, tmp_path / "old")
    monkeypatch.chdir(folder)
    return Site(workspace=folder / "workspace"), json.loads((folder / "expected.json").read_text())


def test_stored_plans_give_their_batches_and_their_recipes_still_lead_to_them(stored):
    site, expected = stored
    assert verify(site, silent)[1:] == ([], [], {})
    assert {id: batches_id(Plan.load(Store.of(site), id), site) for id in expected["batches"]} == expected["batches"]
    assert [plan_recipe(override(parse_recipe(RECIPE), own), site).id for own in VARIANTS] == list(expected["batches"])


def test_the_stored_run_resumes_to_the_losses_that_it_once_had(stored):
    site, expected = stored
    run = choose_run(parse_recipe(RECIPE), site, fresh=True)
    assert run.name == expected["run"]
    folder = launch(run, site).run_dir
    assert json.loads((folder / "trainer.json").read_text())["resumed_from"] == 4
    losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(expected["losses"], abs=1e-4)


def test_stored_deployments_find_their_flows_and_their_parameters_keep_their_meaning():
    def given(value, stored):
        """Settings that were added since are left out."""
        if isinstance(stored, dict):
            return {key: given(value.get(key), own) for key, own in stored.items()}
        return [given(*pair) for pair in zip(value, stored, strict=True)] if isinstance(stored, list) else value

    for entrypoint, parameters in json.loads((FIXTURES / "format-1" / "deployments.json").read_text()).items():
        flow = pkgutil.resolve_name(entrypoint)
        assert given(flow.serialize_parameters(flow.validate_parameters(parameters)), parameters) == parameters


@pytest.mark.parametrize("stored", ["format-1"], indirect=True)
def test_nothing_stored_is_tokenized_again_and_its_indexes_gain_checks_without_the_corpus(stored):
    site, expected = stored
    store, recipe = Store.of(site), parse_recipe(RECIPE)
    run = Run.load(store, expected["run"])
    plan = Plan.load(store, run.plan)
    assert not Layout.load(store, plan.layout).checked
    Path("a.jsonl").rename("away")
    assert choose_run(recipe, site).name == run.name
    assert Layout.load(store, plan.layout).checked
    assert batches_id(plan, site) == expected["batches"][plan.id]
    Path("away").rename("a.jsonl")
    tokenized = prepare(recipe, site).tokenized
    assert (tokenized.built, tokenized.snapshot.id, len(store.sizes("heads"))) == (0, run.snapshot, 1)


def test_a_copy_of_a_manifest_has_the_stored_bytes_which_go_into_ids(stored, tmp_path):
    [file] = stored[0].workspace.glob("runs/*/checkpoints/*/model.json")
    Store(str(tmp_path)).save("copy.json", read_manifest(file.parent))
    assert (tmp_path / "copy.json").read_bytes() == file.read_bytes()
