"""What near-deduplication finds and costs, and how repetitive a corpus's sources are.

    python benchmarks/cleaning.py pairs|datatrove|scale|cluster|repetition CORPUS TOKENIZER.json

CORPUS holds `*.jsonl.zst` files with a `text` field, in a folder for each source. Each stage is timed in a process of
its own, after its imports, on a corpus that is tokenized already.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from common import describe_machine, measure
from selecting import save, texts_of

from ddpipe.data.repetition import RepetitionMeasure
from ddpipe.data.tokenizer import Tokenizer
from ddpipe.jobs.pipeline import pipeline
from ddpipe.recipe import Site, parse_recipe

PEERS = Path(__file__).parent.parent / ".venv" / "peers"
DATATROVE = """
import sys, time, xxhash
from datatrove.pipeline import dedup
from datatrove.pipeline.readers import JsonlReader
from datatrove.utils.word_tokenizers import WordTokenizer

class Spaces(WordTokenizer):  # far quicker than its default, spaCy
    word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

xxhash.xxh64_intdigest = lambda text, of_bytes=xxhash.xxh64_intdigest: of_bytes(text.encode())  # it takes no str now
documents, out, started = list(JsonlReader(sys.argv[1]).run()), sys.argv[2], time.process_time()
dedup.MinhashDedupSignature(f"{out}/signatures", language=Spaces()).run(documents)
for bucket in range(14):
    dedup.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets").run(None, bucket, 14)
dedup.MinhashDedupCluster(f"{out}/buckets", f"{out}/clusters").run()
kept = list(dedup.MinhashDedupFilter(f"{out}/clusters").run(documents))
print(time.process_time() - started, len(documents) - len(kept))
"""


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        return apart.submit(work, *arguments).result()


def peak_megabytes() -> float:
    """Unlike `getrusage`, it does not start at the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def stage(folder: Path, tokenizer: str, search: bool) -> tuple[float, float, int, int, list[bool]]:
    """CPU seconds, peak megabytes, the corpus's tokens, the documents dropped, and which those are."""
    data = {"tokenizer": tokenizer, "sources": [{"path": str(folder)}], "holdout": 0, "deduplicate": "near"}
    recipe = parse_recipe({"data": data})
    with pipeline(Site(workspace=folder.with_suffix(".workspace")), spawn=False) as stages:
        snapshot, started = stages.tokenize(recipe).snapshot, time.process_time()
        found = stages.exclusions(recipe, snapshot) if search else []
        seconds, megabytes = time.process_time() - started, peak_megabytes()
        dropped = [
            np.any([each.in_shard(at).read(stages.store, np.zeros(shard.documents, np.uint64))[0] for each in found], 0)
            for at, shard in enumerate(snapshot.shards)
        ]
    return seconds, megabytes, snapshot.tokens, sum(each.documents for each in found), np.hstack(dropped).tolist()


def deduplicate(folder: Path, tokenizer: str) -> list[bool]:
    in_new_process(stage, folder, tokenizer, False)
    seconds, megabytes, tokens, count, dropped = in_new_process(stage, folder, tokenizer, True)
    sizes = f"{len(dropped):,} documents, {tokens:,} tokens"
    print(f"ddpipe: {sizes}, {count:,} dropped, {seconds:.2f} CPU s, {megabytes:.0f} MB", flush=True)
    return dropped


def edited(text: str, other: str, rng: random.Random) -> str:
    """With scattered typing errors, a part cut off, a passage replaced, or another text in front."""
    size = int(len(text) * rng.uniform(0, 0.45))
    start, filler = rng.randrange(len(text) - size), (other * 2)[:size]
    characters = list(text)
    for at in rng.sample(range(len(text)), size // 25):
        characters[at] = rng.choice(text)
    cut = text[: len(text) - size]
    return rng.choice(["".join(characters), cut, text[:start] + filler + text[start + size :], filler + text])


def pairs(files: list[Path], tokenizer: str, scratch: Path) -> None:
    rng, encode = random.Random(1), Tokenizer(Path(tokenizer).read_bytes()).encode
    texts = sorted({text[:20_000] for path in files for text in texts_of(path) if len(text) > 200})
    rng.shuffle(texts)
    # A document that the corpus itself nearly repeats would be dropped whatever its edit.
    save(scratch / "originals" / "a.jsonl", ({"text": text} for text in texts))
    texts = [text for text, gone in zip(texts, deduplicate(scratch / "originals", tokenizer), strict=True) if not gone]
    planted = [(text, edited(text, other, rng)) for text, other in zip(texts[:8000], texts[8000:16000], strict=True)]
    save(scratch / "planted" / "a.jsonl", ({"text": text} for pair in planted for text in pair))
    dropped = np.reshape(deduplicate(scratch / "planted", tokenizer), (-1, 2)).any(1)

    def jaccard(pair: tuple[str, str]) -> float:
        ours, theirs = (set(zip(*(ids[at:].tolist() for at in range(5)), strict=False)) for ids in encode(pair))
        return len(ours & theirs) / len(ours | theirs)

    exact = np.array(list(map(jaccard, planted)))
    for low, high in (0, 0.6), (0.6, 0.7), (0.7, 0.8), (0.8, 0.85), (0.85, 0.9), (0.9, 1), (0.85, 1):
        found = dropped[(low <= exact) & (exact < high)]
        print(f"Jaccard {low} to {high}: {found.sum():,} of {len(found):,} pairs lose a document, {found.mean():.1%}")


def datatrove(files: list[Path], tokenizer: str, scratch: Path) -> None:
    texts = [text for path in files for text in texts_of(path) if text][::2]
    save(scratch / "half" / "a.jsonl", ({"text": text} for text in texts))
    deduplicate(scratch / "half", tokenizer)
    command = sys.executable, "-c", DATATROVE, scratch / "half", scratch / "theirs"
    seconds, count = measure(*command, env={"PYTHONPATH": os.fspath(PEERS)}).output.split()
    print(f"datatrove: {count} dropped, {float(seconds):.2f} CPU s")


def scale(files: list[Path], tokenizer: str, scratch: Path) -> None:
    """Each copy has the words in another order, except in a tenth of the documents, which become near-copies."""

    def copy_of(path: Path, copy: int) -> Iterator[dict[str, str]]:
        rng = random.Random(copy)
        for number, text in enumerate(texts_of(path)):
            words = text.split(" ")
            if (number + copy) % 10:
                shift = np.random.default_rng(rng.getrandbits(32)).permutation(len(words))
                yield {"text": " ".join(np.array(words, object)[shift]) + str(copy)}
            else:
                yield from ({"text": text + ending} for ending in (f" {copy}", f" Mirror {copy}"))

    for copies in (1, 10):
        for copy in range(copies):
            for number, path in enumerate(files):
                save(scratch / str(copies) / f"{copy}-{number}.jsonl", copy_of(path, copy))
        deduplicate(scratch / str(copies), tokenizer)


def cluster(files: list[Path], tokenizer: str, scratch: Path) -> None:
    text = next(text for text in texts_of(files[-1]) if len(text) > 600)[:600]
    for count in (10**5, 10**6):
        save(scratch / str(count) / "a.jsonl", ({"text": f"{text} {number}"} for number in range(count)))
        deduplicate(scratch / str(count), tokenizer)


def repetition(files: list[Path], tokenizer: str, scratch: Path) -> None:
    """Also measures the modules of this Python's standard library."""
    loaded = Tokenizer(Path(tokenizer).read_bytes())
    shares, sources = RepetitionMeasure(loaded, loaded.vocab_size), dict[str, list[str]]()
    for path in files:
        sources.setdefault(path.parent.name, []).extend(filter(None, texts_of(path)))
    code = sorted(Path(json.__file__).parent.parent.glob("*.py"))
    sources["Python modules"] = list(filter(None, (path.read_text() for path in code)))
    for name, texts in sources.items():
        lengths = np.array(list(map(len, encoded := loaded.encode(texts))))
        found = shares(np.concatenate(encoded), lengths)
        median, high = np.percentile(found, [50, 99])
        print(
            f"{name}: median {median:.2f}, 99th percentile {high:.2f}, {(found > 0.5).sum()} of {len(texts):,} over 0.5"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["pairs", "datatrove", "scale", "cluster", "repetition"])
    for name in ("corpus", "tokenizer"):
        parser.add_argument(name, type=lambda path: str(Path(path).resolve()))
    given = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        globals()[given.part](sorted(Path(given.corpus).rglob("*.jsonl.zst")), given.tokenizer, Path(folder))
