"""What filtering, joining, deduplicating and decontaminating cost and find, and how alike ICLM's neighbours are.

    python benchmarks/selecting.py speed|matches|neighbours CORPUS TOKENIZER.json TASK_FOLDER

CORPUS holds `*.jsonl.zst` files with a `text` field, and TASK_FOLDER the files of the 14 regular tasks.
"""

import argparse
import io
import itertools
import json
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from common import describe_machine, measure

from ddpipe.eval.tasks import decontamination_tasks
from ddpipe.jobs.pipeline import plan_recipe, prepare
from ddpipe.recipe import Site, override, parse_recipe
from ddpipe.schedule.rows import trace_step
from ddpipe.store.files import Store


def texts_of(path: Path) -> Iterator[str]:
    return (orjson.loads(line)["text"] for line in io.BufferedReader(pa.input_stream(path), 2**18))


def save(path: Path, records: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.output_stream(path) as stream:
        stream.write(b"".join(orjson.dumps(record) + b"\n" for record in records))


def write_copies(files: list[Path], scratch: Path) -> None:
    """The filter keeps every record, and a group's ten records lie anywhere in a copy: the dearest cases."""
    rng = random.Random(0)
    for number, path in enumerate(files):
        texts = list(texts_of(path))
        for copy in range(10):
            fields = ({"text": text, "language": "en", "thread": f"{copy}-{rng.randrange(2300)}"} for text in texts)
            save(scratch / "all" / str(copy) / f"{number}.jsonl.zst", fields)


def speed(files: list[Path], recipe: dict[str, Any], scratch: Path) -> None:
    with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts at that of its parent
        apart.submit(write_copies, files, scratch).result()
    settings = {
        "plain": [],
        "where": ["data.sources.0.where={language: en}"],
        "deduplicate": ["data.deduplicate=true"],
        "group_by": ["data.sources.0.group_by=thread"],
        "decontaminate": ["data.decontaminate=[regular]"],
    }
    print(f"{describe_machine()}\n{'':14} CPU s, all and a tenth; against plain; largest process in MB, likewise")
    plain = 0.0
    for name, sets in settings.items():
        usages = []
        for source in ("all", "all/0"):
            (file := scratch / "recipe.yaml").write_text(
                json.dumps(recipe | {"data": recipe["data"] | {"sources": [source]}})
            )
            with tempfile.TemporaryDirectory() as workspace:
                flags = "--workspace", workspace, "--workers", 2, *(f"--set={setting}" for setting in sets)
                usages.append(measure(sys.executable, "-m", "ddpipe", "prepare", file, *flags))
        (whole, tenth), plain = usages, plain or usages[0].cpu
        figures = (
            f"{whole.cpu:6.1f}{tenth.cpu:6.1f}{whole.cpu / plain:7.2f}{whole.megabytes:6.0f}{tenth.megabytes:6.0f}"
        )
        print(f"{name:14}{figures}", flush=True)


FORMS = {
    "as it is": lambda question, answer: question + answer,
    "in capitals": lambda question, answer: (question + answer).upper(),
    "with no punctuation": lambda question, answer: re.sub(r"[^\w\s]", "", question + answer),
    "spaced anew": lambda question, answer: re.sub(r"\s*\b\s*", " \n ", question + answer),
    "labelled anew": lambda question, answer: f"Q. {question.replace('Question:', '')}\nThe answer is{answer}",
}


def matches(files: list[Path], values: dict[str, Any], scratch: Path) -> None:
    rng, site, texts = random.Random(0), Site(workspace=scratch / "w"), list(texts_of(files[0]))
    recipe = override(parse_recipe(values), {"data.decontaminate": ["regular"]})
    found = prepare(recipe, site)
    print(f"In the corpus: {found.contamination.documents} of {found.tokenized.snapshot.documents:,} documents")
    print(found.contamination.tasks)
    for match in found.contamination.matches:
        print(" ", match)
    solved = {ready.task.name: ready.solved() for ready in decontamination_tasks(recipe, site)}
    print(
        "Not looked for:", {task: f"{n - sought} of {n}" for task, (sought, n) in found.contamination.examples.items()}
    )
    cases = [(task, form, pair) for task, pairs in solved.items() for pair in rng.sample(pairs, 100) for form in FORMS]
    around = [rng.choice(texts)[: rng.randrange(2000)] for _ in cases]
    planted = (f"{text}\n{FORMS[form](*pair[:2])}\n{text}" for text, (_, form, pair) in zip(around, cases, strict=True))
    save(path := scratch / "planted.jsonl", ({"text": text} for text in planted))
    found = prepare(override(recipe, {"data.sources": [{"path": str(path)}]}), site).contamination
    missed = list(
        itertools.compress(cases, ~found.in_shard(0).read(Store.of(site), np.zeros(len(cases), np.uint64))[0])
    )
    print(
        f"Missed {len(missed)} of {len(cases):,}:",
        Counter(case[0] for case in missed),
        Counter(case[1] for case in missed),
    )


def neighbours(files: list[Path], values: dict[str, Any], scratch: Path) -> None:
    """By a measure that the embedding does not use: the rare words that two whole documents share."""
    site, root = Site(workspace=scratch / "w"), Path(values["data"]["sources"][0]["path"])
    words = {
        (str(path.relative_to(root)), number): set(re.findall(r"\w+", text.lower()))
        for path in files
        for number, text in enumerate(texts_of(path), 1)
    }
    common = {word for word, n in Counter(itertools.chain(*words.values())).items() if n > len(words) / 100}
    for kind in ("concat", "iclm"):
        plan = plan_recipe(override(parse_recipe(values), {"layout.kind": kind, "schedule.steps": 4}), site)
        spans = [span for step in range(plan.steps) for span in trace_step(plan, site, step)]
        pairs = [
            [words[span.file, span.record] - common for span in two]
            for two in itertools.pairwise(spans)
            if two[0].row == two[1].row
        ]
        shared = np.array([len(a & b) / max(1, len(a | b)) for a, b in pairs])
        error, dropped = shared.std() / len(shared) ** 0.5, plan.ledger.excluded["duplicate"] / plan.ledger.read
        print(f"{kind}: {len(shared)} pairs share {shared.mean():.2%} ± {error:.2%}; {dropped:.2%} of tokens dropped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "matches", "neighbours"])
    for name in ("corpus", "tokenizer", "tasks"):
        parser.add_argument(name, type=lambda path: str(Path(path).resolve()))
    given = parser.parse_args()
    recipe = {
        "data": {"tokenizer": given.tokenizer, "sources": [{"path": given.corpus}]},
        "eval": {"data": given.tasks},
    }
    with tempfile.TemporaryDirectory() as folder:
        globals()[given.part](sorted(Path(given.corpus).rglob("*.jsonl.zst")), recipe, Path(folder))
