"""`ddpipe.Pipeline` against the commands."""

import json
import logging
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace

import orjson
import pytest
from safetensors import safe_open

import ddpipe
from ddpipe import console
from ddpipe.jobs.pipeline import choose_run
from ddpipe.runs.verdicts import Verdict
from ddpipe.store.files import Store
from tests.helpers import ddpipe_json, jsonl, recipe_for, write


def as_json(result):
    return json.loads(orjson.dumps(result._asdict(), default=str, option=orjson.OPT_NON_STR_KEYS))


def assert_same(result, printed, *differing):
    """A field that the JSON leaves out is None."""
    ours = as_json(result)
    assert ours | dict.fromkeys(differing) == dict.fromkeys(ours) | printed | dict.fromkeys(differing)


def test_preparing_and_planning_give_the_commands_json_and_display_their_reports(recipe_file, site):
    job, flags = ddpipe.Pipeline(recipe_file, site.workspace), (recipe_file, "--workspace", site.workspace)
    prepared, planned = job.prepare(), job.plan(gpus=2, gpu="a100")
    assert_same(prepared, ddpipe_json("prepare", *flags), "units")
    assert_same(planned, ddpipe_json("plan", *flags, "--gpus", 2, "--gpu", "a100"))
    assert (planned.steps, planned.ledger["read"], planned.estimate["gpus"]) == (12, prepared.tokens, 2)
    for result in (prepared, planned):
        assert result._repr_html_() in result.report.read_text()
        assert pickle.loads(pickle.dumps(result)) == result


def test_mistakes_are_refused_before_any_work(recipe_file, site, monkeypatch):
    job = ddpipe.Pipeline(recipe_file, site.workspace, store=site.workspace / "store")
    for call, message in [
        (lambda: ddpipe.Pipeline(recipe_file, procs=2), "procs"),
        (lambda: job.plan(gpus=0), r"plan\(\): gpus"),
        (lambda: job.evaluate([]), "tasks is empty"),
        (lambda: job.export("out", dtype="int4"), "bfloat16"),
        (job.evaluate, r"has no run .* Call train\(\) first"),
    ]:
        with pytest.raises(ddpipe.UserError, match=message):
            call()
    run = choose_run(job.recipe, job.site)
    with pytest.raises(ddpipe.UserError, match=f"{run.name}, is unfinished"):
        job.export("out")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ddpipe.UserError, match="a script that runs once"):
        job.export("out")


def test_a_logger_at_warning_hides_the_progress(recipe_file, site, capsys):
    job = ddpipe.Pipeline(recipe_file, site.workspace)
    job.prepare()
    assert "tokenize: " in capsys.readouterr().err
    logging.getLogger("ddpipe").setLevel(logging.WARNING)
    job.prepare()
    assert capsys.readouterr().err == ""


def test_the_last_accepted_model_is_used_after_a_rejection(tmp_path, corpus, site, monkeypatch, caplog):
    job = ddpipe.Pipeline(recipe_for(shutil.copytree(corpus, tmp_path / "corpus")), site.workspace)

    def finished_run():
        (run := choose_run(job.recipe, site)).finished = True
        run.save(Store.of(site))
        return run

    good = finished_run()
    write(tmp_path / "corpus" / "junk.jsonl", jsonl(["#$% " * 500]))
    bad = finished_run()
    Verdict(reason="It is worse.", max_regression=0.1).save(Store.of(site), bad)
    monkeypatch.setattr("ddpipe.api.pipeline.export_run", lambda model, *_: model)
    assert (job.export("out"), job.export("out", model=bad.name)) == (good.name, bad.name)
    assert f"{bad.name}, is rejected" in caplog.text


def test_a_notebook_gets_few_updates_and_the_last_state_as_text(monkeypatch):
    shown = []
    handle = SimpleNamespace(display=shown.append, update=shown.append)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(HTML=str, DisplayHandle=lambda: handle))
    monkeypatch.setattr(console.err, "is_jupyter", True)
    with console.progress() as update:
        for done in range(1000):
            update("<b>quiz", done, 2000)
    assert len(shown) < 100 and "999 of 2,000" in shown[-1] and "&lt;b&gt;quiz" in shown[-1]


SCRIPT = """
import asyncio, pickle, sys
import ddpipe

assert not {"numpy", "pydantic", "rich"} & set(sys.modules)
with open("starts.txt", "a") as file:
    print("started", file=file)
from ddpipe.jobs import cluster

cluster.Cluster._wanted = lambda *_: True  # so that this small corpus goes to Dask


async def cell():  # a notebook's cells run inside an event loop
    job = ddpipe.Pipeline("recipe.yaml", "workspace", workers=1, nproc=2)
    trained, scores = job.train(), job.evaluate(["held_out", "quiz.jsonl"])
    assert "Held-out loss" in trained._repr_html_() and "quiz" in scores._repr_html_()
    return trained, scores, job.export("model", dtype="bfloat16")


with open("results.pickle", "wb") as file:
    pickle.dump(asyncio.run(cell()), file)
assert {"distributed", "torch", "prefect", "mlflow"} & set(sys.modules) == {"distributed"}
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once_from_corpus_to_export(recipe_file, site, tmp_path):
    quiz = write(tmp_path / "quiz.jsonl", json.dumps({"context": "The for", "continuation": "statement"}))
    done = subprocess.run(
        [sys.executable, write(tmp_path / "script.py", SCRIPT)], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert (tmp_path / "starts.txt").read_text() == "started\n"
    assert "train: 12 of 12" in done.stderr and "Using the checkpoint" in done.stderr

    trained, scores, exported = pickle.loads((tmp_path / "results.pickle").read_bytes())
    flags = "--workspace", site.workspace
    assert_same(trained, ddpipe_json("train", recipe_file, *flags))
    assert_same(scores, ddpipe_json("eval", trained.run, "--tasks", f"held_out,{quiz}", "--nproc", 2, *flags), "out")
    assert scores.held_out["loss"] == pytest.approx(trained.held_out_loss, rel=1e-2)
    with safe_open(exported.path / "model.safetensors", "pt") as weights:
        assert weights.get_slice("model.norm.weight").get_dtype() == "BF16"
