"""Try ddpipe on a node with no network: check it, then train, stop, resume, score and export on a corpus.

    python3 run.py CORPUS [--tokenizer tokenizer.json] [--set model.preset=160m]

It installs the wheels beside it into the output folder, and leaves the node's own Python as it is.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

STOPPED = 143


def start(*arguments: object, stdout: int | None = subprocess.PIPE) -> subprocess.Popen[str]:
    words = [str(word) for word in arguments]
    print(f"\n$ ddpipe {shlex.join(words)}", file=sys.stderr, flush=True)
    return subprocess.Popen([sys.executable, "-P", "-m", "ddpipe", *words], stdout=stdout, text=True)


def ddpipe(*arguments: object) -> str:
    process = start(*arguments)
    printed = process.communicate()[0]
    if process.returncode:
        sys.exit(process.returncode)
    return printed


def install(folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-index", "--no-deps"]
    wheels = sorted(Path(__file__).with_name("wheels").glob("*.whl"))
    subprocess.run([*pip, "--root-user-action=ignore", "--upgrade", "--target", folder, *wheels], check=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def train_in_two_goes(recipe: list[object], workspace: Path, stop_at: int) -> dict[str, object]:
    """SIGTERM ends the first, as a scheduler would. A run that an earlier try finished is left as it is."""
    earlier = {path: path.stat().st_mtime_ns for path in workspace.glob("runs/*/metrics.jsonl")}

    def far_enough() -> bool:
        written = (
            path for path in workspace.glob("runs/*/metrics.jsonl") if path.stat().st_mtime_ns != earlier.get(path)
        )
        return any(path.read_bytes().count(b"\n") >= stop_at for path in written)

    first = start("train", *recipe, stdout=subprocess.DEVNULL)
    while first.poll() is None and not far_enough():
        time.sleep(0.02)
    first.terminate()
    if first.wait() not in (0, STOPPED):
        sys.exit(first.returncode)
    trained = json.loads(ddpipe("train", *recipe, "--json"))
    return trained | {"trainer": json.loads(Path(trained["run_dir"], "trainer.json").read_text())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a file or a folder")
    parser.add_argument("--out", type=Path, default=Path("ddpipe-trial"), help="default: %(default)s")
    parser.add_argument("--tokenizer", default="builtin-4k", help="a tokenizer.json; default: %(default)s")
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    parser.add_argument("--set", action="append", default=[], metavar="KEY.PATH=VALUE", help="change init's recipe")
    parser.add_argument("--no-check", action="store_true", help="leave out `ddpipe check`")
    given = parser.parse_args()
    if sys.version_info[:2] != (3, 12):
        parser.error(f"the wheels are for Python 3.12, and this is {sys.version.split()[0]}")
    out = given.out.resolve()
    os.environ |= {"DDPIPE_WORKSPACE": str(out / "workspace"), "HF_HUB_OFFLINE": "1"}
    install(out / "site")

    # What may be refused comes before the minutes of the check.
    (out / "recipe.yaml").write_text(ddpipe("init", given.corpus, "--tokenizer", given.tokenizer))
    changes = [f"schedule.steps={given.steps}", "schedule.max_repeats=10", "eval.held_out_tokens=100K", *given.set]
    recipe = [out / "recipe.yaml", *(f"--set={change}" for change in changes)]
    ddpipe("plan", *recipe, "--json")

    results: dict[str, object] = {}

    def keep(name: str, result: dict[str, object]) -> dict[str, object]:
        results[name] = result
        (out / "results.json").write_text(json.dumps(results, indent=2))
        return result

    failed = False
    if not given.no_check:  # whatever it finds, the rest is still worth trying
        check = start("check", "--json")
        keep("check", json.loads(check.communicate()[0] or "{}"))
        failed = check.returncode != 0
    trained = keep("train", train_in_two_goes(recipe, out / "workspace", max(1, given.steps // 4)))
    checkpoint = trained["checkpoint"]
    keep("eval", json.loads(ddpipe("eval", checkpoint, "--tasks=held_out,passkey", "--limit=20", "--json")))
    keep("export", json.loads(ddpipe("export", checkpoint, out / "export", "--json")))

    print(f"\nTrained {trained['steps']} steps to a held-out loss of {trained['held_out_loss']}.")
    print(f"Results: {out / 'results.json'}")
    sys.exit("`ddpipe check` failed; its lines are above." if failed else 0)


if __name__ == "__main__":
    main()
