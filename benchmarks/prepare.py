"""Preparation beside datatrove and a bare loop, in tokens per CPU-second.

    python benchmarks/prepare.py CORPUS TOKENIZER.json [--copies 10]

CORPUS holds `*.jsonl.zst` files with a `text` field. The input is that many copies of it; datatrove
gets one. `make test` installs datatrove and tokenizers 0.23 into .venv/peers.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from common import Usage, describe_machine, measure

OLD = {"PYTHONPATH": str(Path(__file__).resolve().parent.parent / ".venv" / "peers")}

ROUNDS = 5
"""Of the bare loop and ddpipe in turn, since a virtual machine's speed drifts."""

BARE_LOOP = """
import io, itertools, pathlib, sys
import orjson, pyarrow, tokenizers
tokenizers.set_max_threads(1)
tokenizer, tokens = tokenizers.Tokenizer.from_file(sys.argv[2]).compile(), 0
for path in pathlib.Path(sys.argv[1]).rglob("*.zst"):
    texts = (orjson.loads(line)["text"] for line in io.BufferedReader(pyarrow.input_stream(path), 2**18))
    while batch := list(itertools.islice(texts, 128)):
        found = tokenizer.encode_batch(batch, add_special_tokens=False, encode_special_tokens=True)
        tokens += sum(len(ids) + 1 for ids in found if len(ids))
print(tokens)
"""

DATATROVE = """
import pathlib, sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
if __name__ == "__main__":
    write = DocumentTokenizer("out", sys.argv[2], eos_token="<|endoftext|>", shuffle_documents=False)
    LocalPipelineExecutor([JsonlReader(sys.argv[1]), write], tasks=2, workers=2, logging_dir="logs").run()
    print(sum(path.stat().st_size for path in pathlib.Path("out").glob("*.ds")) // 2)
"""


def main(corpus: Path, tokenizer: Path, copies: int, scratch: Path) -> None:
    for copy in range(copies):
        shutil.copytree(corpus, scratch / "all" / str(copy), copy_function=shutil.copyfile)
    (scratch / "nearly-empty").mkdir()
    for name in "ab":  # two work units, enough to start Dask
        (scratch / "nearly-empty" / f"{name}.jsonl").write_text(json.dumps({"text": "word", "pad": " " * 6_000_000}))
    (scratch / "peer.py").write_text(DATATROVE)
    print(describe_machine())
    print(f"{'':44}{'tokens':>13}{'CPU s':>8}{'wall s':>8}{'MB':>6}{'M tokens/CPU s':>16}")

    def show(name: str, usage: Usage, tokens: int) -> float:
        rate = tokens / usage.cpu
        print(
            f"{name:44}{tokens:13,}{usage.cpu:8.1f}{usage.wall:8.1f}{usage.megabytes:6.0f}{rate / 1e6:16.2f}",
            flush=True,
        )
        return rate

    def ddpipe(
        name: str, source: str, workspace: str, *flags: str, env: dict[str, str] | None = None
    ) -> tuple[Usage, int]:
        recipe = scratch / "recipe.yaml"
        recipe.write_text(json.dumps({"data": {"tokenizer": str(tokenizer), "sources": [source]}}))
        command = [
            sys.executable,
            "-m",
            "ddpipe",
            "prepare",
            recipe,
            "--workspace",
            scratch / workspace,
            "--workers",
            2,
        ]
        usage = measure(*command, "--json", *flags, env=env)
        tokens = json.loads(usage.output)["tokens"]
        show(name, usage, tokens)
        return usage, tokens

    def peer(name: str, *command: object, env: dict[str, str] | None = None) -> float:
        usage = measure(sys.executable, *command, tokenizer, env=env, cwd=scratch)
        if not (tokens := int(usage.output.split()[-1])):
            sys.exit(f"{name} read nothing")
        return show(name, usage, tokens)

    bare_start = measure(sys.executable, "-c", BARE_LOOP, "nearly-empty", tokenizer, cwd=scratch).cpu
    rounds = []
    for _ in range(ROUNDS):
        shutil.rmtree(scratch / "full", ignore_errors=True)
        bare = peer(f"bare loop, {copies} copies", "-c", BARE_LOOP, "all")
        full, tokens = ddpipe(f"ddpipe, {copies} copies", "all", "full")
        rounds.append(((tokens / bare - bare_start) / full.cpu, full))
    share, full = sorted(rounds)[ROUNDS // 2]
    stored = sum(path.stat().st_size for path in (scratch / "full").rglob("*") if path.is_file())
    ddpipe("  again, with nothing new", "all", "full")
    ddpipe(
        "  again, with other lengths", "all", "full", "--set", "layout.min_length=64", "--set", "layout.max_length=2048"
    )
    one, one_tokens = ddpipe("ddpipe, 1 copy", "all/0", "one")
    start_up, _ = ddpipe("ddpipe, start-up alone", "nearly-empty", "none")
    old, _ = ddpipe("ddpipe on tokenizers 0.23, 1 copy", "all/0", "old", env=OLD)
    datatrove = peer("datatrove (tokenizers 0.23), 1 copy", "peer.py", "all/0", env=OLD)
    print(
        f"\nAgainst datatrove: {tokens / full.cpu / datatrove:.1f}x; on 0.23: {one_tokens / old.cpu / datatrove:.2f}x"
    )
    print(f"Of the bare loop, less its start-up of {bare_start:.1f} s: {share:.1%}")
    print(f"That is the median round, of {min(rounds)[0]:.1%} to {max(rounds)[0]:.1%}")
    print(f"Stored: {stored / tokens:.3f} bytes a token")
    print(f"Start-up aside, 1 copy is {(one.cpu - start_up.cpu) / (full.cpu - start_up.cpu):.1%} of the work")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--copies", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.corpus.resolve(), arguments.tokenizer.resolve(), arguments.copies, Path(folder))
