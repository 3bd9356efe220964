"""Inputs of hostile size end soon, with a result or a message. Each command is capped as a small container would cap
it, so a fault here cannot take the machine down."""

import gzip
import json
import os
import resource
import subprocess
import sys
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest

from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_recipe, prepare
from ddpipe.recipe import load_recipe
from ddpipe.runs import metrics
from tests.helpers import ddpipe_json, encoded, jsonl, recipe_for, stored_documents, write

RECIPE = "name: r\ndata: {tokenizer: builtin-4k, sources: [c]}\n"
MEASURED = """
import atexit, sys
from ddpipe.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
main()
"""


@pytest.fixture
def capped(tmp_path, site):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (90, 90))  # against an endless run, not a measure of speed

    def run(command="prepare", recipe=RECIPE):
        recipe = write(tmp_path / "r.yaml", recipe) if isinstance(recipe, str) else recipe
        arguments = [sys.executable, "-c", MEASURED, command, recipe, "--workspace", site.workspace, "--json"]
        env = os.environ | {"DDPIPE_WORKERS": "1"}
        done = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=cap, env=env)
        assert done.returncode in (0, 2) and "Traceback" not in done.stderr, done.stderr[-2000:]
        *said, kilobytes = done.stderr.splitlines()
        return SimpleNamespace(said="\n".join(said), megabytes=int(kilobytes) / 1000, **json.loads(done.stdout or "{}"))

    return run


def test_aliases_that_multiply_are_refused(capped):
    lines = [f"  a0: &a0 [{'1,' * 100_000}]", *(f"  a{n + 1}: &a{n + 1} [*a{n},*a{n},*a{n}]" for n in range(10))]
    done = capped(recipe=RECIPE + "\n".join(["seed:", *lines]))
    assert "aliases written out" in done.said
    assert done.megabytes < 200


@pytest.mark.parametrize(
    "name, start, value, end",
    [
        ("a.jsonl", b'{"text":"hi","x":[', b"[],", b"[]]}"),
        ("a.jsonl", b'{"text":"\\\\","x":[NaN,', b"{},", b"1]}"),
        ("a.json", b'[{"text":"hi","x":[', b"[],", b"[]]}]"),
        ("a.csv", b"text,x\nhi", b",,,", b"\n"),
    ],
    ids=["lines", "lenient", "array", "csv"],
)
def test_a_record_of_countless_values_is_refused(name, start, value, end, capped, tmp_path):
    write(tmp_path / "c" / f"{name}.gz", gzip.compress(start + value * 17_000_000 + end, 1))
    done = capped()
    assert "over the limit of 10,000,000 values" in done.said
    assert done.megabytes < 1000


def test_commas_and_brackets_in_a_text_are_no_values(tmp_path, site, monkeypatch):
    monkeypatch.setattr("ddpipe.data.readers.records.MAX_RECORD_VALUES", 9)
    texts = ['a "quote", [b], {c: d}, \\' * 20_000, "\\" * 7 + '",,,,,,,,,,,,']
    tokenized = prepare(recipe_for(write(tmp_path / "a.jsonl", jsonl(texts))), site).tokenized
    assert stored_documents(site, tokenized.snapshot) == encoded(texts)


def test_millions_of_empty_records_are_counted_in_little_memory(capped, tmp_path):
    write(tmp_path / "c" / "a.jsonl.gz", gzip.compress(jsonl(["text"]) + jsonl([""]) * 1_500_000, 1))
    for _rerun in range(2):
        done = capped()
        assert (done.documents, done.rejected) == (1, {"empty": 1_500_000})
        assert "The first 10,000 of each file and reason are listed" in done.said
        assert done.megabytes < 300


def test_an_endless_tail_of_bad_records_is_given_up(capped, tmp_path):
    write(tmp_path / "c" / "a.jsonl.gz", gzip.compress(jsonl(["text"])) + gzip.compress(b"{}\n" * 10**6) * 330)
    assert "over 1,000,000 unreadable records" in capped().said


def test_preparing_ten_times_the_corpus_takes_no_more_memory(capped, tmp_path):
    peaks = []
    for files in (1, 10):
        for number in range(files):
            texts = (f"{files} {number} {copy} {text}" for copy in range(10) for text in topics.values())
            write(tmp_path / "c" / f"{number}.jsonl", jsonl(texts))
        done = capped()
        peaks.append((done.megabytes, done.tokens))
    (small, few), (large, many) = peaks
    assert many > 9.9 * few
    assert large - small < (many - few) / 1e6  # holding the new tokens would take two bytes each


HUGE = ["1e15", "1e308", "1e-320", "2^61", "9" * 5000, "1" + "0" * 5000 + ".5", "-1", ".nan", "1" + ":0" * 5000 + ".5"]


@pytest.mark.parametrize(
    "setting",
    [
        *(f"schedule.{key}=N" for key in ("steps", "tokens", "tokens_per_step", "cycles", "max_repeats")),
        "schedule.mixture={32: N, 64: N, 128: 1}",
        "schedule.curriculum={32: N, 64: N, 128: 1, 256: 1}",
        "data.sources=[{path: 'C/topics.jsonl', weight: N}, {path: 'C/paragraphs.jsonl', weight: N}]",
        "data.sources=[{path: 'C/topics.jsonl', weight: N}, {path: 'C/paragraphs.jsonl', weight: 1}]",
        *(f"{key}=N" for key in ("seed", "data.eos", "data.holdout", "layout.max_length")),
    ],
    ids=lambda setting: setting[:30],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_number_gives_a_plan_that_adds_up_or_a_short_message(setting, recipe_file, corpus, site):
    for number in [*HUGE, "1e30", "1e-30", "100000000"]:
        try:
            recipe = load_recipe(recipe_file, [setting.replace("N", number).replace("C/", f"{corpus}/")])
            plan = plan_recipe(recipe, site)
        except UserError as error:
            assert len(str(error)) < 2000
        else:
            assert plan.ledger.trained + plan.ledger.repeated + plan.ledger.padding == plan.steps * plan.tokens_per_step


def test_a_long_runs_metrics_are_summed_up_and_drawn_in_little_memory(capped, recipe_file, site):
    steps, folder = 400_000, choose_run(load_recipe(recipe_file), site).folder(site)
    ddpipe_json("train", recipe_file, "--workspace", site.workspace)
    line = next(metrics.read(folder / metrics.METRICS)) | {"step": "STEP"}
    before, after = json.dumps(line).split('"STEP"')
    write(folder / metrics.METRICS, "".join(f"{before}{step}{after}\n" for step in range(steps)))
    summary, dashboard = capped("train", recipe_file), capped("dashboard", recipe_file)
    assert summary.buckets[str(line["length"])]["steps"] == steps
    assert max(summary.megabytes, dashboard.megabytes) < 350  # a dict for each line would add 500
