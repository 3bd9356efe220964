"""What an earlier release stored must open, whole, and go on as it would have."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest

from ddpipe.data.progress import silent
from ddpipe.jobs.pipeline import choose_run, plan_recipe
from ddpipe.jobs.upkeep import verify
from ddpipe.recipe import Site, override, parse_recipe
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train.launch import launch
from tests.fixtures.make_workspace import RECIPE, VARIANTS, batches_id


@pytest.fixture(params=["format-1"])
def stored(request, tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "fixtures" / request.param, tmp_path / "old")
    monkeypatch.chdir(folder)
    return Site(workspace=folder / "workspace"), json.loads((folder / "expected.json").read_text())


def test_stored_plans_give_their_batches_and_their_recipes_still_lead_to_them(stored):
    site, expected = stored
    assert verify(site, silent)[1:] == ([], [])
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


def test_stored_deployments_find_their_flows_and_their_parameters_keep_their_meaning(stored):
    def given(value):
        if isinstance(value, dict):
            return {key: given(own) for key, own in value.items() if own is not None and key != "precision"}
        return list(map(given, value)) if isinstance(value, list) else value

    for entrypoint, parameters in json.loads(Path("deployments.json").read_text()).items():
        flow = pkgutil.resolve_name(entrypoint)
        assert given(flow.serialize_parameters(flow.validate_parameters(parameters))) == given(parameters)
