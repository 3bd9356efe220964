"""A corpus that a filter empties is refused with the name of that filter's setting."""

import json

import pytest

from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_or_outlook
from tests.helpers import recipe_for, write

TEXTS = [" ".join(str(100000 + 50 * record + word) for word in range(50)) for record in range(20)]


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("kind", ["decompose", "concat"])
@pytest.mark.parametrize("setting", ["data.decontaminate", "data.deduplicate", "data.holdout", "eval.validation"])
def test_the_setting_that_dropped_everything_is_named(setting, kind, steps, tmp_path, site):
    rows = "".join(json.dumps({"text": text, "context": text, "continuation": "x"}) + "\n" for text in TEXTS)
    first, second = (str(write(tmp_path / name, rows)) for name in ("a.jsonl", "b.jsonl"))
    changes = {
        "data.decontaminate": {"data__decontaminate": [second]},
        "data.deduplicate": {"data__sources": [{"path": path, "weight": 1} for path in (first, second)]},
        "data.holdout": {"data__holdout": 0.5, "schedule__tokens_per_step": 4096},
        "eval.validation": {"eval__validation": {"v": second}},
    }
    recipe = recipe_for(first, layout__kind=kind, schedule__steps=steps, **changes[setting])
    for command in (plan_or_outlook, choose_run):
        with pytest.raises(UserError, match=f"{setting} leaves out"):
            command(recipe, site)
