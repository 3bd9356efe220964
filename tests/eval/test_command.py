import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ddpipe.cli import load_commands
from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.eval.evaluate import evaluate
from ddpipe.eval.tasks import Evaluation, check_tasks
from ddpipe.jobs.evaluation import score_model
from ddpipe.ranks.world import ALONE
from ddpipe.recipe.recipe import EvalSettings
from ddpipe.runs.run import find_run
from ddpipe.runs.weights import export_checkpoint as export
from tests.eval.helpers import mdqa_records, task_file
from tests.helpers import ddpipe, ddpipe_json, write


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def scored(model, site, *tasks, out="out", data=None, limit=None, dtype="float32", **options):
    ready = check_tasks(EvalSettings(tasks=list(map(str, tasks)), data=data, limit=limit), site)
    return evaluate(Evaluation(str(model), ready, site.workspace / out, dtype=dtype, **options), ALONE)


@pytest.fixture
def mdqa(tmp_path):
    for position in (0, 4, 9):
        plain = task_file(tmp_path / "plain", mdqa_records(3, 10, position)).read_bytes()
        write(tmp_path / f"data/nq-open-10_total_documents_gold_at_{position}.jsonl.gz", gzip.compress(plain))
    return tmp_path / "data"


def test_a_users_task_is_scored_and_every_example_saved(checkpoint, quiz, site):
    flags = ["--tasks", quiz, "--shots", 2, "--limit", 20, "--max-length", 80, "--workspace", site.workspace]
    found = ddpipe_json("eval", checkpoint, *flags)
    out, result = Path(found.pop("out")), found["tasks"]["quiz"]
    examples = lines(out / "examples/quiz.jsonl")
    assert json.loads((out / "scores.json").read_text()) == found and out.is_relative_to(site.workspace)
    assert [example["index"] for example in examples] == list(range(20))
    assert result["score"] == pytest.approx(sum(example["correct"] for example in examples) / 20)
    assert 0 < result["truncated"] == sum(example["truncated"] for example in examples) < 20
    assert (result["examples"], result["shots"]) == (20, 2) and result["stderr"] > 0


def test_mdqa_is_scored_by_gold_position(checkpoint, mdqa, site):
    found = scored(checkpoint, site, "mdqa_10", data=str(mdqa), limit=2, max_length=128)["tasks"]["mdqa_10"]
    examples = lines(site.workspace / "out/examples/mdqa_10.jsonl")
    assert (found["examples"], found["truncated"]) == (6, 6) and 0 < found["score"] <= 0.5
    for part, position in zip(found["parts"], (0, 4, 9), strict=True):
        right = [example["correct"] for example in examples if example["gold_position"] == position]
        assert (part["gold_position"], part["score"]) == (position, sum(right) / 2)


@pytest.mark.slow
def test_two_ranks_give_the_results_of_one(checkpoint, quiz, mdqa, site, tmp_path):
    single = task_file(tmp_path / "a, b.jsonl", [{"context": "One for", "continuation": "two ranks"}])
    one = scored(checkpoint, site, quiz, single, "mdqa_10", "passkey", data=str(mdqa), limit=3)
    flags = ["--tasks", f"{quiz},mdqa_10,passkey", "--tasks", single, "--data", mdqa, "--limit", 3]
    flags += ["--dtype=float32"]
    done = ddpipe("eval", checkpoint, *flags, "--out", tmp_path / "two", "--nproc", 2)
    assert done.returncode == 0 and "gold at 9" in done.stdout and "Passkey" in done.stdout, done.stderr
    assert json.loads((tmp_path / "two/scores.json").read_text()) == one
    for name in one["tasks"]:
        ours, theirs = (lines(out / f"examples/{name}.jsonl") for out in (site.workspace / "out", tmp_path / "two"))
        for example, other in zip(ours, theirs, strict=True):
            assert example == {key: pytest.approx(value, abs=1e-4) for key, value in other.items()}


def test_an_export_scores_as_its_checkpoint_without_transformers(checkpoint, quiz, site, tmp_path):
    export(checkpoint, tmp_path / "export")
    for out, model in (("a", checkpoint), ("b", tmp_path / "export")):
        scored(model, site, quiz, out=out)
    for ours, theirs in zip(*(lines(site.workspace / out / "examples/quiz.jsonl") for out in "ab"), strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)


def test_a_users_file_never_counts_in_the_papers_means(checkpoint, quiz, site, tmp_path):
    files = [shutil.copy(quiz, tmp_path / f"{name}.jsonl") for name in ("piqa", "copa", "openbook_qa")]
    assert scored(checkpoint, site, *files, limit=1)["means"] == {}
    assert list(scored(checkpoint, site, "commonsense", data=str(tmp_path), limit=1)["means"]) == ["commonsense"]


def test_mistakes_are_named(checkpoint, quiz, site, tmp_path):
    with pytest.raises(UserError, match="beyond the 512 tokens"):
        scored(checkpoint, site, quiz, max_length=1024)
    assert scored(checkpoint, site, quiz, max_length=1024, rope_base=2e5)["max_length"] == 1024
    with pytest.raises(UserError, match="is not a folder"):
        scored(tmp_path / "none", site, quiz)
    write(tmp_path / "other/config.json", '{"model_type": "gpt2"}')
    with pytest.raises(UserError, match=r"its `transformers` extra"):
        scored(tmp_path / "other", site, quiz)
    with pytest.raises(UserError, match="has no run 'x'"):
        find_run(str(checkpoint), "x", site)


def test_a_checkpoint_finds_its_runs_held_out_text(recipe_file, site, tmp_path):
    settings = "--set=schedule.steps=4", "--set=train.precision=fp32"  # which its scores then keep to
    done = ddpipe(
        "train", recipe_file, *settings, "--set=eval.tasks=[passkey]", "--workspace", site.workspace, "--json"
    )
    trained = json.loads(done.stdout)
    assert f"ddpipe eval {trained['run']} --tasks passkey" in " ".join(done.stderr.split())
    run, checkpoint = Path(trained["run_dir"]), Path(trained["checkpoint"])
    last = lines(run / "held_out.jsonl")[-1]
    found = ddpipe_json("eval", checkpoint, "--tasks", "held_out,passkey", "--workspace", tmp_path / "other")
    assert found["tasks"]["passkey"]["run"] == run.name and found["tasks"]["passkey"]["examples"] == 100
    export(checkpoint, tmp_path / "export")
    outside = scored(tmp_path / "export", site, "held_out", text=find_run("", run.name, site))
    for key in ("loss", "bits_per_byte", "tokens"):
        assert [found["held_out"][key], outside["held_out"][key]] == pytest.approx([last[key]] * 2)


@pytest.mark.slow
def test_a_mistake_on_the_ranks_is_one_message(checkpoint, quiz, tmp_path):
    damaged = Path(shutil.copytree(checkpoint, tmp_path / "damaged"))
    write(next(damaged.glob("weights*")), b"lost")
    done = ddpipe("eval", damaged, "--tasks", quiz, "--nproc", 2, "--workspace", tmp_path)
    assert done.returncode == 2 and "missing or damaged" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_under_torchrun_one_rank_prints_the_held_out_loss_of_all(recipe_file, site):
    trained = ddpipe_json("train", recipe_file, "--set", "schedule.steps=4", "--workspace", site.workspace)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "ddpipe", "eval"]
    command += [trained["checkpoint"], "--workspace", site.workspace, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    found, last = json.loads(done.stdout)["held_out"], lines(Path(trained["run_dir"]) / "held_out.jsonl")[-1]
    assert found["by_position"] == [pytest.approx(span) for span in last["by_position"]]


def test_an_error_on_a_rank_arrives_whole_whatever_it_says(quiz, site, tmp_path):
    model = write(tmp_path / "Error: lost/config.json", "[]").parent
    with pytest.raises(UserError) as raised:
        score_model(str(model), EvalSettings(tasks=[str(quiz)]), site, tmp_path / "out", None, silent)
    assert str(raised.value).startswith(f"{model}/config.json is damaged")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--rope-base inf", "--rope-base"),
        ("--rope-base nan", "--rope-base"),
        (f"--limit {10**30}", "--limit"),
        (f"--shots {10**30}", "--shots"),
        (f"--rope-base 10000 --max-length {10**12}", "--max-length"),
        (f"--tasks ruler --max-length 512 --limit {10**12}", "up to 10,000"),
        (f"--tasks passkey --nproc {10**9}", "--nproc"),
        (f"--rope-scaling {'[' * 5000}", "--rope-scaling"),
        (f"--rope-scaling {{rope_type:\tlinear,factor:\t{10**400}}}", "--rope-scaling"),
    ],
    ids=lambda value: value[:30],
)
def test_an_extreme_flag_is_one_message(flags, cause, checkpoint, site):
    arguments = ["eval", str(checkpoint), "--workspace", str(site.workspace)]
    done = CliRunner().invoke(load_commands(), [*arguments, *(flag.replace("\t", " ") for flag in flags.split(" "))])
    assert done.exit_code == 2 and cause in done.output
