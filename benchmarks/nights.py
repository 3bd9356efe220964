"""Measures what `on_new_data: continue` stores over many nights. Nothing is trained, and `gc` never runs.

    python benchmarks/nights.py [--nights 30 300] [--group-by] [--append]

Each night adds 40 records of 50 numbers, a copy of an old record and an empty one. Its run is planned and marked as
finished, so the sizes leave out checkpoints and metrics, which are the same every night.
"""

import argparse
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ddpipe.jobs.pipeline import choose_run
from ddpipe.recipe import Site, parse_recipe
from ddpipe.store.files import Store

RECORDS, WORDS = 40, 50


def records(night: int) -> str:
    rows = [
        {"text": " ".join(str(10**6 + WORDS * record + word) for word in range(WORDS)), "thread": record // 2}
        for record in range(night * RECORDS, (night + 1) * RECORDS)
    ]
    rows += [{"text": "The same every night.", "thread": -1 - night}, {"text": "", "thread": 0}]
    return "".join(json.dumps(row) + "\n" for row in rows)


def nights(folder: Path, counts: list[int], group_by: bool, append: bool) -> Iterator[tuple[int, Counter[str]]]:
    """After each of so many nights: the bytes in each folder of the store."""
    corpus, site = folder / "corpus", Site(workspace=folder / "workspace")
    source = {"path": str(corpus), "group_by": "thread" if group_by else None}
    recipe = parse_recipe(
        {
            "data": {"tokenizer": "builtin-4k", "sources": [source]},
            "layout": {"min_length": 16, "max_length": 64},
            "schedule": {"tokens_per_step": 256},
            "model": {"preset": "tiny"},
            "operations": {"on_new_data": "continue", "max_regression": None},
        }
    )
    corpus.mkdir()
    for night in range(max(counts)):
        with (corpus / f"{0 if append else night:04d}.jsonl").open("a") as file:
            file.write(records(night))
        run = choose_run(recipe, site)
        assert not run.finished and bool(run.continues) == bool(night)
        run.finish(store := Store.of(site))
        if night + 1 in counts:
            folders = (path.name for path in site.workspace.iterdir() if path.is_dir() and path.name != "tokenizers")
            yield night + 1, Counter({name: sum(store.sizes(name).values()) for name in folders})


def main(counts: list[int], group_by: bool, append: bool) -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        for count, sizes in nights(Path(folder), counts, group_by, append):
            parts = ", ".join(f"{name} {size // count:,}" for name, size in (+sizes).most_common())
            print(f"{count} nights: {sizes.total():,} bytes, {sizes.total() // count:,} a night ({parts})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nights", type=int, nargs="+", default=[30, 300], help="report after so many nights")
    parser.add_argument("--group-by", action="store_true", help="join each two records into a document")
    parser.add_argument("--append", action="store_true", help="append to one file, in place of a new file each night")
    arguments = parser.parse_args()
    main(arguments.nights, arguments.group_by, arguments.append)
