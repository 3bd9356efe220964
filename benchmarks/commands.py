"""The commands that run no model, on an input of a usual size and on one of ten times that.

    python benchmarks/commands.py CORPUS [--only files|sources|runs]

CORPUS holds `*.jsonl.zst` files with a `text` field. Its text is written again as many small files and as many
weighted sources. The runs are copies of one tiny run, which is trained first and is not timed.
"""

import argparse
import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from common import describe_machine, measure

from ddpipe.jobs.pipeline import choose_run
from ddpipe.recipe import Site, load_recipe, override
from ddpipe.store.files import Store

Commands = Iterator[tuple[str, list[object]]]
"""Each command's label and arguments. A command has run by the time that the next one is asked for."""

FILE_CHARACTERS = 1000
TRAINED_STEPS = 200


def read_texts(corpus: Path) -> list[str]:
    streams = (io.BufferedReader(pa.input_stream(path)) for path in sorted(corpus.rglob("*.zst")))
    return [json.loads(line)["text"] for stream in streams for line in stream]


def write_recipe(folder: Path, sources: list[dict[str, object]]) -> Path:
    recipe = {
        "data": {"tokenizer": "builtin-4k", "holdout": 0.05, "sources": sources},
        "layout": {"min_length": 16, "max_length": 256},
        "schedule": {"tokens_per_step": 256},
        "model": {"preset": "tiny"},
        "train": {"lr_schedule": "wsd", "cooldown": 0},
        "eval": {"held_out_tokens": 2048},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def write_sources(texts: list[str], folder: Path, count: int) -> list[dict[str, object]]:
    """Each source has 40 neighbouring documents, so that the sources differ in their lengths."""
    sources: list[dict[str, object]] = []
    for number in range(count):
        path, first = folder / f"source-{number}.jsonl", number * len(texts) // count
        path.write_text("".join(json.dumps({"text": text[:20_000]}) + "\n" for text in texts[first : first + 40]))
        sources.append({"path": str(path), "weight": path.stat().st_size})
    return sources


def train(recipe: Path) -> str:
    """Gives the run's name."""
    flags = "--set", f"schedule.steps={TRAINED_STEPS}", "--workspace", recipe.with_name("workspace")
    measure(sys.executable, "-m", "ddpipe", "train", recipe, *flags)
    return next(recipe.with_name("workspace").glob("runs/*")).name


def many_files(texts: list[str], folder: Path, count: int) -> Commands:
    whole = "\n\n".join(texts)
    for number in range(count):
        path = folder / "corpus" / f"{number // 1000}" / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"Part {number}\n\n{whole[number * FILE_CHARACTERS : (number + 1) * FILE_CHARACTERS]}")
    recipe = write_recipe(folder, [{"path": str(folder / "corpus")}])
    yield "init", ["init", folder / "corpus"]
    yield "prepare", ["prepare", recipe]
    yield "prepare, with nothing new", ["prepare", recipe]
    yield "plan", ["plan", recipe]
    yield "trace", ["trace", recipe, "--step", 0]


def many_sources(texts: list[str], folder: Path, count: int) -> Commands:
    recipe = write_recipe(folder, write_sources(texts, folder, count))
    yield "prepare", ["prepare", recipe]
    yield "prepare, with nothing new", ["prepare", recipe]
    yield "plan", ["plan", recipe]
    yield "plan, with the equal mixture", ["plan", recipe, "--set", "schedule.mixture=equal"]
    yield "plan a branch", ["plan", recipe, "--set", f"train.branch.run={train(recipe)}"]
    yield "trace", ["trace", recipe, "--step", 0]
    yield "verify", ["verify"]
    yield "gc", ["gc"]


def many_runs(texts: list[str], folder: Path, count: int) -> Commands:
    recipe, site = write_recipe(folder, write_sources(texts, folder, 5)), Site(workspace=folder / "workspace")
    trained = site.workspace / "runs" / train(recipe)
    for seed in range(1, count):
        run = choose_run(override(load_recipe(recipe), {"seed": seed, "schedule.steps": TRAINED_STEPS}), site)
        shutil.copytree(trained, run.folder(site), dirs_exist_ok=True)
        run.finish(Store.of(site))
    yield "runs", ["runs"]
    yield "dashboard", ["dashboard"]
    yield "dashboard, with nothing new", ["dashboard"]
    yield "verify", ["verify"]
    yield "gc", ["gc"]
    yield "remove", ["remove", trained.name, "--yes"]


INPUTS = {"files": (many_files, 10_000), "sources": (many_sources, 50), "runs": (many_runs, 30)}


def main(corpus: Path, inputs: list[str]) -> None:
    texts = read_texts(corpus)
    print(describe_machine())
    print(f"{'':48}{'CPU s':>8}{'wall s':>8}")
    for name in inputs:
        commands, usual = INPUTS[name]
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as scratch:
                for label, arguments in commands(texts, Path(scratch), count):
                    usage = measure(sys.executable, "-m", "ddpipe", *arguments, "--workspace", f"{scratch}/workspace")
                    title = f"{count:,} {name}: {label}"
                    print(f"{title:48}{usage.cpu:8.1f}{usage.wall:8.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", choices=INPUTS)
    options = parser.parse_args()
    main(options.corpus, [options.only] if options.only else list(INPUTS))
