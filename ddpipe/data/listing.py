"""Lists a source's files, on a disk, in a bucket or on the hub."""

import errno
import functools
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pyarrow import fs

from ddpipe.data.cards import CARD, select_files
from ddpipe.data.globs import glob_regex
from ddpipe.data.ignored_files import ALWAYS_IGNORED, without_side_files, without_working_files
from ddpipe.data.readers.records import File, Part
from ddpipe.data.readers.streams import open_raw
from ddpipe.data.readers.tokens import LLMC_TYPES, NUMPY_MAGIC
from ddpipe.data.repositories import repository_files
from ddpipe.data.splits import unasked_test_files
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.store import hub
from ddpipe.store.files import locate

_INDEX_SUFFIXES = {".bin": [".idx"], ".ds": [".ds.index"], ".npy": [".csv.gz", ".csv"]}
_MOST_CARDS, _CARD_LEVELS = 1000, 4
_NUMBERED_TOKEN_FILE = re.compile(r"(.*?)(?:train|val)?_?(\d+)\.(bin|npy)")


class Listing(NamedTuple):
    parts: list[Part]
    """The data files, in order of name."""
    ignored: list[str]
    test_files: list[str]
    """The names of those that are left out as a test or validation split."""
    unlisted: list[str]
    """The names of those that a dataset card leaves out of the configuration that is read."""


def list_source(source: Source, excluded: tuple[str, ...] = (), test_splits: bool = True) -> Listing:
    """`excluded` are the folders that ddpipe writes to. They are skipped, unless the source itself lies in one.

    Of a dataset with a card, only the default configuration is listed. Without `test_splits`, a test or validation
    split that lies beside a train split is left out.
    """
    path = pin_revision(source.path)
    excluded = tuple(folder for folder in excluded if not real_addresses([source.path])[0].startswith(folder))
    found = list(_find(path))
    resolved = zip(found, real_addresses(file.address for file in found), strict=True)
    files = {file.name: file for file, address in resolved if not address.startswith(excluded)}
    if not files:
        raise UserError(f"source {source.name!r}: there are no files at {source.path}. Check its path.")
    is_single_file = [file.address for file in files.values()] == [path]
    kept = files if is_single_file else without_working_files(dict(sorted(files.items())))
    is_pattern = bool(re.search(r"[*?]", path))
    by_card = select_files(kept, [] if is_single_file else _cards(kept), is_pattern, test_splits)
    left_out = by_card.test | by_card.unlisted
    parts = [part for part in _with_indexes(kept) if part.file.name not in left_out]
    if by_card.train:
        parts = [part for part in parts if part.file.name.rpartition("/")[2] != CARD] or parts
    parts = (not is_single_file and repository_files(parts, source)) or without_side_files(parts, source)
    if not parts:
        raise UserError(f"source {source.name!r}: {source.path} holds no data, only {', '.join(list(files)[:5])}.")
    used = {file.name for part in parts for file in (part.file, *part.sidecars)}
    tests = set() if test_splits else unasked_test_files(source.path, (part.file.name for part in parts))
    tests = tests - by_card.train | by_card.test
    parts = _link_numbered_files([part for part in parts if part.file.name not in tests])
    return Listing(parts, sorted(set(files) - used - left_out), sorted(tests), sorted(by_card.unlisted - used))


def pin_revision(address: str) -> str:
    """Replaces the branch in a hub address by its current commit. Other addresses are unchanged."""
    return str(hub.pin_revision(address)) if address.startswith(hub.SCHEME) else address


def real_addresses(addresses: Iterable[str]) -> list[str]:
    """Resolves symbolic links. A folder may hold millions of files, so each folder is resolved only once."""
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
    # The folders that exist are taken literally, even with brackets in their names. Only the rest is a pattern.
    root = str(next(folder for folder in Path(path).absolute().parents if folder.is_dir())).rstrip("/")
    matches = sorted(glob.glob(str(Path(path).absolute())[len(root) + 1 :], root_dir=root or "/", recursive=True))  # noqa: PTH207
    return (file for name in matches for file in _visit(f"{root}/{name.rstrip('/')}", name.rstrip("/")))


def _visit(address: str, name: str, ancestors: frozenset[str] = frozenset()) -> Iterator[File]:
    status = _status(address)
    if not (status and stat.S_ISDIR(status.st_mode)):
        yield _local_file(address, _valid_unicode(name), status)
    elif ALWAYS_IGNORED.search(f"{name}/"):
        yield File(address, f"{name}/", 0, "")  # reported as one ignored entry, without being walked
    else:
        yield from _walk(address, f"{name}/", ancestors)


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real not in ancestors:  # a link may lead back up
        ancestors |= {real}
        for entry in os.scandir(folder):
            yield from _visit(entry.path, prefix + entry.name, ancestors)


def stat_file(address: str, name: str) -> File:
    name = _valid_unicode(name)
    if address.startswith(hub.SCHEME) and (known := hub.stat(address)):
        return File(address, name, *known)
    if "://" in address:
        system, path = locate(address)
        with system.open_input_file(path) as file:
            about = file.metadata()
            return File(address, name, file.size(), (about.get("ETag") or about["generation"]).decode())
    return _local_file(address, name, _status(Path(address)))


def _valid_unicode(name: str) -> str:
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _status(path: str | Path) -> os.stat_result | None:
    """Returns None for a broken link."""
    try:
        return os.stat(path)  # noqa: PTH116  (a Path costs more than the system call)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def _local_file(address: str, name: str, status: os.stat_result | None) -> File:
    if status and stat.S_ISREG(status.st_mode):
        # ctime changes even when a copy restores the old mtime.
        return File(address, name, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")
    if ALWAYS_IGNORED.search(name):
        return File(address, name, 0, "")
    raise UserError(f"{address} is a broken link, or not a regular file. Fix it or remove it.")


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
    root, found = _glob_remote(address.rstrip("/"), brackets=False)
    if not found and "[" in address:  # as on a disk, brackets are a pattern only if nothing has them in its name
        root, found = _glob_remote(address.rstrip("/"), brackets=True)
    with ThreadPoolExecutor(32) as pool:
        return pool.map(lambda match: stat_file(match, match[len(root) + 1 :]), found)


def _glob_remote(path: str, brackets: bool) -> tuple[str, list[str]]:
    """Returns the folder above the first wildcard, and the files that match."""
    pattern = glob_regex(path, brackets)
    root = re.split(r"[*?\[]", path)[0].rpartition("/")[0] if pattern != re.escape(path) else path
    return root, [address for address in _files_under(root) if re.fullmatch(f"{pattern}(/.*)?", address)]


def _cards(files: dict[str, File]) -> list[File]:
    """The READMEs among the files, and the nearest above them, since a path may name a part of a dataset."""
    cards = [file for name, file in files.items() if name.rpartition("/")[2] == CARD]
    if len(cards) > _MOST_CARDS:  # a corpus of repositories
        cards = [card for card in cards if card.name == CARD]
    first = next(iter(files.values()), None)
    if not first or CARD in files or ("://" in first.address and not first.immutable):
        return cards
    if first.immutable:
        above = [str(hub.Address.of(first.address)._replace(path=CARD))]
    else:
        folders = Path(first.address).parents[first.name.count("/") :][:_CARD_LEVELS]
        above = [str(folder / CARD) for folder in folders if os.access(folder / CARD, os.R_OK)]
    return cards + [stat_file(address, CARD) for address in above if _is_file(address)][:1]


def _with_indexes(files: dict[str, File]) -> list[Part]:
    """Pairs each token file with its index, even if the source's path matches only the token file."""
    sidecars: dict[str, File] = {}
    for name, file in files.items():
        suffix = name[name.rfind(".") :]
        for ending in _INDEX_SUFFIXES.get(suffix, ()):
            address = file.address.removesuffix(suffix) + ending
            if name not in sidecars and _is_file(address):
                sidecars[name] = stat_file(address, name.removesuffix(suffix) + ending)
    taken = {file.name for file in sidecars.values()}
    return [
        Part(file, sidecars=(sidecars[name],) if name in sidecars else ())
        for name, file in files.items()
        if name not in taken
    ]


def _link_numbered_files(parts: list[Part]) -> list[Part]:
    """Links each file to the next where llm.c or build-nanogpt cut one token stream into numbered files.

    Those tools name the stream's first file `val`, and the others `train`.
    """
    series: dict[str, dict[int, int]] = {}
    for at, part in enumerate(parts):
        numbered = part.file.name.endswith((".bin", ".npy")) and _NUMBERED_TOKEN_FILE.fullmatch(part.file.name)
        if numbered and not part.sidecars and _has_header(part):
            numbers = series.setdefault(numbered[1], {})
            if int(numbered[2]) in numbers:  # train and val are numbered separately, so they are two streams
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
