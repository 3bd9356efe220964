from types import SimpleNamespace
from uuid import uuid4

import pytest

from ddpipe.errors import UserError
from ddpipe.flows.parameters import effective_parameters, recipe_parameter
from ddpipe.recipe.files import parse_recipe

DATA = {"sources": [{"path": "/corpus", "name": "corpus"}]}
STORED = {"name": "nightly", "data": DATA, "schedule": {"steps": 9}, "model": {"from_pretrained": "/old"}}


def scheduled(**overrides):
    """The effective parameters of a run that Prefect made from a schedule with these overrides."""
    stored = {"recipe": recipe_parameter(parse_recipe(STORED)), "site": {"store": "/store"}, "fresh": False}
    schedule = SimpleNamespace(id=uuid4(), parameters=overrides)
    client = SimpleNamespace(read_deployment=lambda _: SimpleNamespace(parameters=stored, schedules=[schedule]))
    run = SimpleNamespace(auto_scheduled=True, deployment_id=1, created_by=schedule, parameters=stored | overrides)
    run.labels = {}
    return effective_parameters(client, run)


def test_a_schedule_overrides_only_the_keys_that_it_fills_in():
    recipe = {"schedule": {"tokens": 2**20}, "model": {"from_pretrained": "/new"}, "train": {"lr": None}}
    parameters = scheduled(recipe=recipe, site={"store": None, "nproc": 2}, fresh=True)
    assert (parameters["site"], parameters["fresh"]) == ({"store": "/store", "nproc": 2}, True)
    result = parse_recipe(parameters["recipe"])
    assert (result.name, result.schedule.budget, result.data.tokenizer) == ("nightly", 2, "/new")
    assert not result.train.model_fields_set and not result.layout.model_fields_set


def test_an_invalid_override_names_the_schedule():
    with pytest.raises(UserError, match=r"(?s)layout.min_length: 100 is not.*schedule"):
        scheduled(recipe={"layout": {"min_length": 100}})
