"""Which files a source holds, and which of them are not data."""

import glob
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import orjson
from pyarrow import fs

from ddpipe.data.readers import format_of, naming, suffix_of
from ddpipe.data.readers.records import File, Part
from ddpipe.data.readers.streams import open_raw
from ddpipe.data.readers.tokens import LLMC_TYPES, NUMPY_MAGIC
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.store.files import locate

_LITTER = re.compile(
    r"(^|/)(\.|~\$|__MACOSX/|__pycache__/)|(^|/)(_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini)$"
    r"|(~|\.(png|jpe?g|gif|svg|webp|ico|crc|md5|sha\d+|lock|tmp|part|incomplete|ds\.metadata|ds\.loss))$",
    re.IGNORECASE,
)
_DESCRIPTIONS = re.compile(r"(^|/)(dataset_(infos?|dict)|manifest)\.json$")
_NOTES = re.compile(
    r"(^|/)(readme|licen[cs]e|copying|notice|changelog|citation|\w*sums)(?![a-z0-9])[^/]*$", re.IGNORECASE
)
_PROGRAMS = {"py", "ipynb", "sh", "yaml", "yml", "toml", "cfg", "ini"}
_INDEXES = {".bin": [".idx"], ".ds": [".ds.index"], ".npy": [".csv.gz", ".csv"]}


def list_source(source: Source, own: tuple[str, ...] = ()) -> tuple[list[Part], list[str]]:
    """A source's files in order of name, and the names of those left out. `own` are ddpipe's folders."""
    own = tuple(folder for folder in own if not real_address(source.path).startswith(folder))
    files = {file.name: file for file in _find(source.path) if not real_address(file.address).startswith(own)}
    if not files:
        raise UserError(f"source {source.name!r}: there are no files at {source.path}. Check its path.")
    named_outright = [file.address for file in files.values()] == [source.path]
    kept = {n: f for n, f in sorted(files.items()) if not (_LITTER.search(n) or _DESCRIPTIONS.search(n))}
    kept = dict(files) if named_outright else kept
    _drop_dataset_caches(kept)
    parts = _with_indexes(kept)
    data = [part for part in parts if not _is_note(part)]
    # Among text files a README is one more document. Among shards it is a note about them.
    if 0 < len(data) < len(parts) and format_of(max(data, key=lambda part: part.file.size), source) != "text":
        parts = [part for part in parts if not _is_note(part)]
    if not parts:
        raise UserError(f"source {source.name!r}: {source.path} holds no data, only {', '.join(list(files)[:5])}.")
    used = {file.name for part in parts for file in (part.file, *part.sidecars)}
    return _chained(parts), sorted(set(files) - used)


def real_address(address: str) -> str:
    return address if "://" in address else os.path.realpath(address)


def _is_note(part: Part) -> bool:
    name, suffix = part.file.name, suffix_of(part.file.name)
    prose = suffix in ("", "md", "markdown", "rst", "txt", "cff", "html")
    return suffix in _PROGRAMS or (prose and bool(_NOTES.search(name)))


def _find(path: str) -> Iterator[File]:
    if "://" in path:
        return _find_remote(path)
    if Path(path).is_dir():
        return _walk(path, "", frozenset())
    if Path(path).exists():
        return iter([stat_file(path, Path(path).name)])
    root = _root(path)
    matches = sorted(glob.glob(path[len(root) + 1 :], root_dir=root or "/", recursive=True))  # noqa: PTH207
    return (file for name in matches for file in _visit(f"{root}/{name.rstrip('/')}", name.rstrip("/")))


def _root(pattern: str) -> str:
    """The folder above the first wildcard."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _visit(address: str, name: str, above: frozenset[str] = frozenset()) -> Iterator[File]:
    if not Path(address).is_dir():
        yield stat_file(address, name)
    elif _LITTER.search(f"{name}/"):
        yield File(address, f"{name}/", 0, "")
    else:
        yield from _walk(address, f"{name}/", above)


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real not in above:  # a link may lead back up
        for entry in os.scandir(folder):
            yield from _visit(entry.path, prefix + entry.name, above | {real})


def stat_file(address: str, name: str) -> File:
    name = os.fsencode(name).decode(errors="backslashreplace")
    if "://" in address:
        system, path = locate(address)
        with system.open_input_file(path) as file:
            return File(address, name, file.size(), file.metadata()["ETag"].decode())
    if not Path(address).is_file():
        if _LITTER.search(name):
            return File(address, name, 0, "")
        raise UserError(f"{address} is a broken link, or no ordinary file. Mend it or remove it.")
    stat = Path(address).stat()
    # The change time moves even when a copy puts the modification time back.
    return File(address, name, stat.st_size, f"{stat.st_mtime_ns}-{stat.st_ctime_ns}")


def _find_remote(address: str) -> Iterator[File]:
    system, path = locate(address)
    wild = bool(re.search(r"[*?]", path))
    if not wild and system.get_file_info(path).is_file:
        return iter([stat_file(address, PurePosixPath(path).name)])
    root = _root(path) if wild else path
    # fsspec's `glob_translate` refuses `**.jsonl`, which recipes in use may have.
    pieces = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pattern = "".join(pieces.get(piece) or re.escape(piece) for piece in re.split(r"(\*\*/?|\*|\?)", path))
    found = system.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
    paths = [info.path for info in found if info.is_file and re.fullmatch(f"{pattern}(/.*)?", info.path)]
    with ThreadPoolExecutor(32) as pool:
        return pool.map(lambda path: stat_file(f"s3://{path}", path[len(root) + 1 :]), paths)


def _drop_dataset_caches(files: dict[str, File]) -> None:
    """A `save_to_disk` folder lists its data in state.json. Its other Arrow files are cached copies."""
    for name in [name for name in files if PurePosixPath(name).name == "state.json"]:
        folder = name.removesuffix("state.json")
        with naming(files[name]), open_raw(files[name].address) as stream:
            state = stream.read(2**26)
            if b'"_data_files"' not in state:
                continue
            listed = {folder + item["filename"] for item in orjson.loads(state)["_data_files"]}
        if missing := sorted(listed - set(files)):
            raise UserError(f"{files[name].address} lists {missing[0]}, which is not there. Copy it again.")
        for other in [other for other in files if other.startswith(folder) and "/" not in other[len(folder) :]]:
            if other not in listed:
                del files[other]


def _with_indexes(files: dict[str, File]) -> list[Part]:
    """Pair token files with their indexes, also where the source's path names only the first."""
    sidecars: dict[str, File] = {}
    for name, file in files.items():
        suffix = name[name.rfind(".") :]
        for ending in _INDEXES.get(suffix, ()):
            address = file.address.removesuffix(suffix) + ending
            system, path = locate(address)
            if name not in sidecars and system.get_file_info(path).is_file:
                sidecars[name] = stat_file(address, name.removesuffix(suffix) + ending)
    taken = {file.name for file in sidecars.values()}
    return [
        Part(file, sidecars=(sidecars[name],) if name in sidecars else ())
        for name, file in files.items()
        if name not in taken
    ]


def _chained(parts: list[Part]) -> list[Part]:
    """llm.c and build-nanogpt cut one stream into numbered files, the first of which they call `val`."""
    series: dict[str, dict[int, int]] = {}
    for at, part in enumerate(parts):
        numbered = re.fullmatch(r"(.*?)(?:train|val)?_?(\d+)\.(bin|npy)", part.file.name)
        if numbered and not part.sidecars and _has_header(part):
            numbers = series.setdefault(numbered[1], {})
            if int(numbered[2]) in numbers:  # train and val are numbered apart, so they are two streams
                continue
            numbers[int(numbered[2])] = at
    for numbers in series.values():
        for number, at in numbers.items():
            following = (parts[numbers[number + 1]].file,) if number + 1 in numbers else ()
            parts[at] = Part(parts[at].file, sidecars=following, follows=number - 1 in numbers)
    return parts


def _has_header(part: Part) -> bool:
    with open_raw(part.file.address) as stream:
        head = stream.read(6)
    return head == NUMPY_MAGIC or head[:4] in LLMC_TYPES
