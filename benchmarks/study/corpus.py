"""Writes the study's corpus: the PEPs, and the Python files of the standard library, SymPy and SciPy as installed.

    python benchmarks/study/corpus.py PEPS CORPUS

PEPS is a folder or a file of the PEPs' text. A tenth of the documents, by their hash, go to CORPUS/test.
"""

import argparse
import json
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddpipe.eval.texts import read_texts
from ddpipe.recipe.data import Source
from ddpipe.recipe.ids import make_key


def python_files() -> Iterator[str]:
    library, packages = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    paths = [path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts]
    for path in paths + [path for name in ("sympy", "scipy") for path in sorted((packages / name).rglob("*.py"))]:
        yield path.read_text(errors="replace")


def write(corpus: Path, name: str, texts: Iterable[str]) -> None:
    parts: dict[str, list[str]] = {f"train/{name}": [], "test": []}
    for text in filter(str.strip, texts):
        parts[f"train/{name}" if make_key("test", text) % 10 else "test"].append(json.dumps({"text": text}) + "\n")
    for folder, lines in parts.items():
        (corpus / folder).mkdir(parents=True, exist_ok=True)
        (corpus / folder / f"{name}.jsonl").write_text("".join(lines))
        print(f"{folder}: {len(lines):,} documents of {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peps")
    parser.add_argument("corpus", type=Path)
    arguments = parser.parse_args()
    write(arguments.corpus, "peps", read_texts(Source(path=arguments.peps)))
    write(arguments.corpus, "code", python_files())
