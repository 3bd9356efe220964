"""The demo's corpus: text that every machine has, from the Python that is running."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import orjson

from ddpipe.recipe import Recipe, Site, load_recipe
from ddpipe.store.files import replacing

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings", "pydoc_data", "lib2to3"}


def demo_texts() -> dict[str, list[str]]:
    return {"library": list(_modules()), "help": [topics[name] for name in sorted(topics)]}


def _modules() -> Iterator[str]:
    for entry in sorted(Path(sysconfig.get_path("stdlib")).iterdir()):
        if entry.name not in _NOT_LIBRARY and not entry.name.startswith(("_sysconfig", "config-")):
            for file in sorted(entry.rglob("*.py")) if entry.is_dir() else [entry]:
                if file.suffix == ".py" and not _NOT_LIBRARY & set(file.relative_to(entry.parent).parts):
                    yield file.read_text("utf-8", "replace")


def demo_recipe(site: Site) -> Recipe:
    """Write the corpus and its recipe into the workspace, where the user can take them further."""
    folder = site.workspace / "demo"
    files = {"recipe.yaml": Path(__file__).with_name("demo.yaml").read_bytes()}
    for name, texts in demo_texts().items():
        files[f"{name}.jsonl"] = b"".join(orjson.dumps({"text": text}) + b"\n" for text in texts if text.strip())
    for name, data in files.items():
        if not (folder / name).is_file() or (folder / name).read_bytes() != data:
            with replacing(folder / name) as scratch:
                scratch.write_bytes(data)
    return load_recipe(folder / "recipe.yaml")
