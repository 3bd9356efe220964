import itertools
import shutil

import pytest
from torch.utils.data import DataLoader

import ddpipe
from ddpipe.data.progress import silent
from ddpipe.jobs.upkeep import collect_garbage, verify
from ddpipe.recipe import load_recipe, override
from tests.helpers import jsonl, write

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def contents(batches):
    return [(batch.step, batch.targets.tolist()) for batch in batches]


def test_resuming_twice_at_a_cycles_edge_gives_the_unbroken_batches(recipe_file, site):
    whole = contents(ddpipe.batches(recipe_file, site.workspace))
    parts = [itertools.islice(ddpipe.batches(recipe_file, site.workspace, start_step=start), 4) for start in (0, 4, 8)]
    assert [step for step, _ in whole] == list(range(12))
    assert contents(itertools.chain(*parts)) == whole
    assert contents(ddpipe.batches(recipe_file, site.workspace, start_step=12)) == []
    with pytest.raises(ddpipe.UserError, match="the plan has 12 steps"):
        ddpipe.batches(recipe_file, site.workspace, start_step=13)


@pytest.mark.parametrize("before, after", [(0, 0), (2, 3), (3, 0)])
def test_a_dataset_resumes_exactly_under_any_number_of_workers(before, after, recipe_file, site):
    dataset = ddpipe.Dataset(recipe_file, site.workspace)
    first = list(itertools.islice(DataLoader(dataset, batch_size=None, num_workers=before), 5))
    if before:
        with pytest.raises(ddpipe.UserError, match="after=last_batch"):
            dataset.state_dict()
    resumed = ddpipe.Dataset(recipe_file, site.workspace)
    resumed.load_state_dict(dataset.state_dict(after=first[-1]) if before else dataset.state_dict())
    rest = list(DataLoader(resumed, batch_size=None, num_workers=after))
    assert len(resumed) == 7
    assert contents(first + rest) == contents(ddpipe.batches(recipe_file, site.workspace))


def test_new_files_and_gc_do_not_change_a_resumed_run_but_other_settings_are_refused(
    recipe_file, corpus, tmp_path, site
):
    recipe = override(load_recipe(recipe_file), {"data.sources.0.path": str(shutil.copytree(corpus, tmp_path / "c"))})
    dataset = ddpipe.Dataset(recipe, site.workspace, start_step=3)
    state, expected = dataset.state_dict(), contents(dataset)
    write(tmp_path / "c" / "new.jsonl", jsonl(["new text " * 500]))
    assert ddpipe.Dataset(recipe, site.workspace).plan.id != state["plan"]
    assert contents(ddpipe.batches(recipe, site.workspace, start_step=3)) == expected

    today = ddpipe.Dataset(recipe, site.workspace)
    assert contents(today)[3:] != expected
    collect_garbage(site, dry_run=False)
    today.load_state_dict(state)
    assert contents(today) == expected
    write(tmp_path / "c" / "half.jsonl.gz", b"")
    assert contents(ddpipe.Dataset(recipe, site.workspace, state=state)) == expected
    assert verify(site, silent).missing == []
    with pytest.raises(ddpipe.UserError, match="of another run"):
        ddpipe.Dataset(override(recipe, {"seed": 1}), site.workspace, state=state)
