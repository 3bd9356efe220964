"""Living with runs: listing, sampling, scoring on one's own sets, and removing."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from ddpipe.errors import UserError
from ddpipe.eval import loading
from ddpipe.eval.generation import continuation, whole_characters
from ddpipe.jobs.pipeline import choose_run
from ddpipe.jobs.runs import list_runs, remove_run
from ddpipe.jobs.training import train_recipe
from ddpipe.jobs.upkeep import collect_garbage
from ddpipe.recipe import Site, override
from ddpipe.report import run_report
from ddpipe.runs.lease import RunLease
from ddpipe.runs.models import model_folder
from ddpipe.runs.weights import load_model
from ddpipe.tracking.metrics import of_held_out
from tests.helpers import ddpipe_json, encoded, jsonl, write
from tests.train.runs import lines, small_recipe, train, train_until

SETS = {"legal": ["The party of the first part agrees.", "So ordered."], "notes": ["Buy milk.", "Call back."]}


@pytest.fixture(scope="module")
def done(corpus, tmp_path_factory):
    """A finished run that holds nothing out, and has two sets of its own."""
    folder = tmp_path_factory.mktemp("done")
    legal, notes = write(folder / "a.jsonl", jsonl(SETS["legal"])), write(folder / "b.txt", "\n".join(SETS["notes"]))
    sets = {"legal": str(legal), "notes": {"path": str(notes), "format": "lines"}}
    recipe, site = small_recipe(corpus, name="mine", eval__validation=sets, eval__every=6), Site(workspace=folder / "w")
    return recipe, site, train(recipe, site)


def test_validation_sets_are_scored_shown_and_kept_from_gc(done):
    recipe, site, result = done
    model, scored = load_model(result.checkpoint)[0], lines(result.run_dir, "held_out.jsonl")
    assert [line["step"] for line in scored] == [6, 12]
    for name, texts in SETS.items():
        rows = [torch.tensor([[0, *ids]]) for ids in encoded(texts)]
        losses = torch.cat([model.token_losses(row[:, :-1], row[:, 1:])[0] for row in rows])
        assert scored[-1]["validation"][name]["tokens"] == len(losses)
        assert of_held_out(scored[-1])[f"validation/{name}"] == pytest.approx(losses.mean().item(), rel=1e-5)
    report = run_report(choose_run(recipe, site), site)
    assert {"Validation sets", "Samples"} <= {section.title for section in report.sections}
    assert "legal" in report.html
    assert "Validation sets" in train_recipe(recipe, site).report.read_text()

    for head in site.workspace.glob("heads/*"):
        head.unlink()
    collect_garbage(site, dry_run=False)
    again = ddpipe_json("eval", result.run_dir, "--workspace", site.workspace)["held_out"]["validation"]
    found, kept = again["legal"], scored[-1]["validation"]["legal"]
    assert found.pop("groups") == [pytest.approx(group, rel=1e-5) for group in kept.pop("groups")]
    assert found == pytest.approx(kept, rel=1e-5)


def test_a_missing_set_is_refused_before_the_corpus_is_tokenized(done, site):
    with pytest.raises(UserError, match="source 'legal': there are no files"):
        choose_run(override(done[0], {"eval.validation": {"legal": "/nowhere"}}), site)
    assert not list(site.workspace.glob("shards/*"))


def test_a_run_stands_for_its_newest_checkpoint_by_name_id_recipe_or_folder(done, tmp_path, monkeypatch):
    _, site, result = done
    name = result.run_dir.name
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "mine" / "a.txt", "`init` names a recipe after the folder of its corpus.")
    for given in (name, name[-12:], "mine", result.run_dir, result.run_dir / "checkpoints", result.checkpoint):
        assert model_folder(str(given), site) == str(result.checkpoint)
    with pytest.raises(UserError, match=f"has no run 'mine-000000000000'. Its newest runs: {name}"):
        model_folder("mine-000000000000", site)
    write(tmp_path / "mine" / "config.json", "{}")
    assert model_folder("mine", site) == "mine"


def test_a_samples_prompt_ends_with_a_whole_character(done):
    model, text = loading.load(str(done[2].checkpoint), torch.device("cpu")), "Maelström 中文 😀."
    [ids] = model.encode([text])
    assert any(not text.startswith(model.decode(ids[:end].tolist())) for end in range(len(ids)))
    starts = {model.decode(whole_characters(model, ids[:end]).tolist()) for end in range(len(ids) + 1)}
    assert all(map(text.startswith, starts)) and {"Maelströ", "Maelström 中", text} <= starts


def test_greedy_text_is_that_of_whole_passes_and_a_seed_fixes_a_sample(done):
    _, site, result = done
    (model, _, _), ids = load_model(result.checkpoint), [0, *encoded(["The if"])[0][:-1]]
    ours = loading.load(str(result.checkpoint), torch.device("cpu"))
    prompt = np.array(ids[1:])
    for _ in range(9):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    flags = "--prompt", "The if", "--tokens", 9, "--temperature", 0, "--workspace", site.workspace
    assert ddpipe_json("sample", "mine", *flags)["text"] == ours.decode(ids[-9:])
    # Three hundred tokens outrun the model's context twice.
    one, again, other = (list(itertools.islice(continuation(ours, prompt, 1, seed), 300)) for seed in (1, 1, 2))
    assert one == again != other


def test_a_run_is_listed_through_its_life_and_removed_only_when_that_is_safe_and_meant(corpus, site):
    recipe = small_recipe(corpus)
    run = choose_run(recipe, site)

    def state():
        return [(run["state"], run["step"], run["steps"], run["checkpoints"]) for run in list_runs(site)]

    def remove(answer):
        command = [sys.executable, "-m", "ddpipe", "remove", run.name, "--json", "--workspace", site.workspace]
        return subprocess.run(command, input=answer, capture_output=True, text=True)

    assert state() == [("planned", 0, 12, [])]
    train_until(2, recipe, site)
    with RunLease(run, site):
        assert state() == [("training", 2, 12, [2])]
        with pytest.raises(UserError, match="already running"):
            remove_run(site, run.name, print)
    assert (remove("").returncode, state()) == (2, [("stopped", 2, 12, [2])])
    size = sum(path.stat().st_size for path in run.folder(site).rglob("*") if path.is_file())
    assert ddpipe_json("runs", "--workspace", site.workspace)["runs"][0]["bytes"] == size
    assert json.loads(remove("y\n").stdout) == {"removed": run.name, "bytes": size}
    assert (state(), run.folder(site).exists()) == ([], False)
