"""Which files a source holds."""

import errno
import fnmatch
import functools
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from pyarrow import fs

from ddpipe.data.readers.records import File, Part
from ddpipe.data.readers.streams import open_raw
from ddpipe.data.readers.tokens import LLMC_TYPES, NUMPY_MAGIC
from ddpipe.data.strays import LITTER, without_notes, without_working_files
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.store import hub
from ddpipe.store.files import locate

_INDEXES = {".bin": [".idx"], ".ds": [".ds.index"], ".npy": [".csv.gz", ".csv"]}
_NUMBERED = re.compile(r"(.*?)(?:train|val)?_?(\d+)\.(bin|npy)")


def list_source(source: Source, own: tuple[str, ...] = ()) -> tuple[list[Part], list[str]]:
    """A source's files in order of name, and the names of those left out. `own` are ddpipe's folders."""
    path = pinned(source.path)
    own = tuple(folder for folder in own if not real_addresses([source.path])[0].startswith(folder))
    found = list(_find(path))
    resolved = zip(found, real_addresses(file.address for file in found), strict=True)
    files = {file.name: file for file, address in resolved if not address.startswith(own)}
    if not files:
        raise UserError(f"source {source.name!r}: there are no files at {source.path}. Check its path.")
    named_outright = [file.address for file in files.values()] == [path]
    kept = files if named_outright else without_working_files(dict(sorted(files.items())))
    parts = without_notes(_with_indexes(kept), source)
    if not parts:
        raise UserError(f"source {source.name!r}: {source.path} holds no data, only {', '.join(list(files)[:5])}.")
    used = {file.name for part in parts for file in (part.file, *part.sidecars)}
    return _chained(parts), sorted(set(files) - used)


def pinned(address: str) -> str:
    """On the hub, with today's commit in place of a branch."""
    return str(hub.pinned(address)) if address.startswith(hub.SCHEME) else address


def real_addresses(addresses: Iterable[str]) -> list[str]:
    """With their links resolved. A folder may hold millions of files, so each folder is resolved only once."""
    real_folder = functools.cache(lambda folder: os.path.realpath(folder).rstrip("/"))

    def resolve(address: str) -> str:
        if "://" in address:
            return address
        folder, _, name = address.rpartition("/")
        if not folder or name in ("", ".", "..") or os.path.islink(address):  # noqa: PTH114  (a Path costs more)
            return os.path.realpath(address)
        return f"{real_folder(folder)}/{name}"

    return list(map(resolve, addresses))


def _find(path: str) -> Iterator[File]:
    if "://" in path:
        return _find_remote(path)
    if Path(path).is_dir():
        return _walk(path, "", frozenset())
    if Path(path).exists():
        return iter([stat_file(path, Path(path).name)])
    # A folder that exists is meant as it is written, whatever brackets its name has.
    root = str(next(folder for folder in Path(path).absolute().parents if folder.is_dir())).rstrip("/")
    matches = sorted(glob.glob(str(Path(path).absolute())[len(root) + 1 :], root_dir=root or "/", recursive=True))  # noqa: PTH207
    return (file for name in matches for file in _visit(f"{root}/{name.rstrip('/')}", name.rstrip("/")))


def _visit(address: str, name: str, above: frozenset[str] = frozenset()) -> Iterator[File]:
    status = _status(address)
    if not (status and stat.S_ISDIR(status.st_mode)):
        yield _local_file(address, _readable(name), status)
    elif LITTER.search(f"{name}/"):
        yield File(address, f"{name}/", 0, "")
    else:
        yield from _walk(address, f"{name}/", above)


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real not in above:  # a link may lead back up
        above |= {real}
        for entry in os.scandir(folder):
            yield from _visit(entry.path, prefix + entry.name, above)


def stat_file(address: str, name: str) -> File:
    name = _readable(name)
    if address.startswith(hub.SCHEME) and (known := hub.stat(address)):
        return File(address, name, *known)
    if "://" in address:
        system, path = locate(address)
        with system.open_input_file(path) as file:
            about = file.metadata()
            return File(address, name, file.size(), (about.get("ETag") or about["generation"]).decode())
    return _local_file(address, name, _status(Path(address)))


def _readable(name: str) -> str:
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _status(path: str | Path) -> os.stat_result | None:
    """None for a link that leads nowhere."""
    try:
        return os.stat(path)  # noqa: PTH116  (a Path costs more than the system call)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def _local_file(address: str, name: str, status: os.stat_result | None) -> File:
    if status and stat.S_ISREG(status.st_mode):
        # The change time moves even when a copy puts the modification time back.
        return File(address, name, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")
    if LITTER.search(name):
        return File(address, name, 0, "")
    raise UserError(f"{address} is a broken link, or no ordinary file. Mend it or remove it.")


def _is_file(address: str) -> bool:
    if address.startswith(hub.SCHEME):
        return hub.stat(address) is not None
    system, path = locate(address)
    return bool(system.get_file_info(path).is_file)


def _files_under(address: str) -> list[str]:
    if address.startswith(hub.SCHEME):
        return hub.files_under(address)
    system, path = locate(address)
    found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
    return [f"{address.partition('://')[0]}://{info.path}" for info in found if info.is_file]


def _find_remote(address: str) -> Iterator[File]:
    if not re.search(r"[*?]", address) and _is_file(address):
        return iter([stat_file(address, PurePosixPath(address).name)])
    root, found = _matches(address.rstrip("/"), r"\*\*/?|\*|\?")
    if not found and "[" in address:  # as on a disk, brackets are a pattern only if nothing has them in its name
        root, found = _matches(address.rstrip("/"), r"\*\*/?|\*|\?|\[!?[^/][^\]/]*\]")
    with ThreadPoolExecutor(32) as pool:
        return pool.map(lambda own: stat_file(own, own[len(root) + 1 :]), found)


def _matches(path: str, wildcard: str) -> tuple[str, list[str]]:
    """The folder above the first wildcard, and the files that match. fsspec's `glob_translate` refuses `**.jsonl`,
    which recipes in use may have."""
    known, pieces = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}, re.split(f"({wildcard})", path)
    pattern = "".join(
        known.get(piece) or f"({re.escape(piece)}|{fnmatch.translate(piece)[:-2]})" if at % 2 else re.escape(piece)
        for at, piece in enumerate(pieces)
    )
    root = re.split(r"[*?\[]", path)[0].rpartition("/")[0] if pieces[1:] else path
    return root, [own for own in _files_under(root) if re.fullmatch(f"{pattern}(/.*)?", own)]


def _with_indexes(files: dict[str, File]) -> list[Part]:
    """Pair token files with their indexes, also where the source's path names only the first."""
    sidecars: dict[str, File] = {}
    for name, file in files.items():
        suffix = name[name.rfind(".") :]
        for ending in _INDEXES.get(suffix, ()):
            address = file.address.removesuffix(suffix) + ending
            if name not in sidecars and _is_file(address):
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
        numbered = part.file.name.endswith((".bin", ".npy")) and _NUMBERED.fullmatch(part.file.name)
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
