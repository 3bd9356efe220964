import itertools
import os
import shutil
import subprocess
import sys

import pytest
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import ddpipe
from ddpipe.data.progress import silent
from ddpipe.jobs.upkeep import collect_garbage, verify
from ddpipe.recipe import load_recipe, override
from ddpipe.runs.weights import load_model
from tests.helpers import jsonl, write
from tests.train.runs import lines, train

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


def test_a_dict_is_a_recipe_and_each_row_names_its_source(tmp_path, site, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for word in ("one", "two"):
        write(tmp_path / f"{word}.jsonl", jsonl(f"{word} " * size for size in range(20, 120)))
    data = {"tokenizer": "builtin-4k", "holdout": 0.1, "sources": ["one.jsonl", {"path": tmp_path / "two.jsonl"}]}
    for layout in ({}, {"kind": "best-fit"}, {"transform": {"from_length": 16, "to_length": 64}}):
        recipe = {"data": data, "layout": {"min_length": 16, "max_length": 64} | layout}
        dataset = ddpipe.Dataset(recipe | {"schedule": {"tokens_per_step": 512}}, site.workspace, 1, 2)
        for batch in [*dataset, *dataset.held_out()]:
            texts = [dataset.tokenizer.decode(row) for row in batch.targets]
            assert all(source in text for source, text in zip(batch.sources, texts, strict=True))
            assert layout.get("kind") or not any("one" in text and "two" in text for text in texts)
    assert data["sources"][0] == "one.jsonl"
    assert (dataset.vocab_size, dataset.tokenizer.decode(dataset.tokenizer.encode("Ünï 中"))) == (4096, "Ünï 中")


def test_the_held_out_batches_give_the_trainers_own_loss(recipe_file, site):
    result = train(load_recipe(recipe_file, ["train.precision=fp32"]), site)
    model, batches = load_model(result.checkpoint)[0], list(ddpipe.Dataset(recipe_file, site.workspace).held_out())
    nats = sum(
        cross_entropy(model(b.inputs).flatten(0, 1), b.targets.flatten(), reduction="sum").item() for b in batches
    )
    scored = lines(result.run_dir, "held_out.jsonl")[-1]
    assert nats / sum(batch.step_targets for batch in batches) == pytest.approx(scored["loss"], rel=1e-5)


SCRIPT = """
import sys
import ddpipe
from ddpipe.jobs import cluster

print("started", flush=True)
cluster.Cluster._wanted = lambda self, *_: self.spawn  # so that this small corpus goes to Dask
assert len(list(ddpipe.batches("recipe.yaml", "workspace"))) == 12 and "distributed" in sys.modules
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_prepares_on_dask_and_runs_once(recipe_file, tmp_path):
    command, env = [sys.executable, write(tmp_path / "script.py", SCRIPT)], os.environ | {"DDPIPE_WORKERS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "started\n"), done.stderr
