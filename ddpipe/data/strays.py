"""The files in a source that are not data: litter, other tools' working files, and notes among shards."""

import re
from pathlib import PurePosixPath

import orjson

from ddpipe.data.readers import SHARD_SUFFIXES, WEB_PAGE, naming, open_part, suffix_of
from ddpipe.data.readers.records import File, Part
from ddpipe.data.readers.streams import HEAD, open_raw
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source

LITTER = re.compile(
    r"(^|/)(\.|~\$|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found)/)|(^|/)(Thumbs\.db|desktop\.ini)$"
    # Spark and Hadoop: uncommitted attempts, and markers.
    r"|(^|/)(_temporary|_spark_metadata|__magic[^/]*)/|(^|/)_(SUCCESS|(common_)?metadata|(started|committed)_\w+)$"
    r"|(~|_\$folder\$|\.(png|jpe?g|gif|svg|webp|ico|crc|md5|sha\d+|lock|ds\.metadata|ds\.loss|(jsonl|[ct]sv)\.meta))$"
    # Unfinished downloads and writes.
    r"|\.(tmp|part|partial|crdownload|aria2|gstmp|_COPYING_)$|\.incomplete/?$",
    re.IGNORECASE,
)
_DESCRIPTIONS = re.compile(r"(^|/)(dataset_(infos?|dict)|manifest)\.json$")
_MAPPED = re.compile(r"(^|/)cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow$")
_HUB_CACHE = re.compile(r"(.*/(?:datasets|models)--[^/]+)/(?:snapshots/([^/]+)/)?")
_TABLE_LOG = re.compile(r"(^|/)(_delta_log|\.hoodie)/")
_NOTE_NAMES = r"(^|/)(readme|licen[cs]e|copying|notice|changelog|citation|\w*sums)"
_NOTES = re.compile(rf"{_NOTE_NAMES}(?![a-z0-9])[^/]*$", re.IGNORECASE)
_PLAIN_NOTES = re.compile(rf"{_NOTE_NAMES}(\.\w+)?$", re.IGNORECASE)
_PROGRAMS = {"py", "ipynb", "sh", "yaml", "yml", "toml", "cfg", "ini"}
_OF_A_DOWNLOAD = re.compile(r"(^|/)(wget-log(\.\d+)?|nohup\.out|robots\.txt|([\w.-]*[_.-])?urls?(\.txt)?)$")
_LOGS = re.compile(r"\.(log|out|err)(\.\d+)?$")


def without_working_files(files: dict[str, File]) -> dict[str, File]:
    if log := next((file for name, file in files.items() if _TABLE_LOG.search(name)), None):
        raise UserError(
            f"{log.address} belongs to a Delta or Hudi table, whose folder also keeps replaced and deleted rows. "
            "Write the table out as plain Parquet."
        )
    kept = {name: file for name, file in files.items() if not (LITTER.search(name) or _describes(file))}
    _drop_dataset_caches(kept)
    # These are copies beside the data, but a path that names nothing else means them.
    kept = {name: file for name, file in kept.items() if not _MAPPED.search(name)} or kept
    return _one_revision(kept)


def _describes(file: File) -> bool:
    """Mosaic streaming and litdata list their shards in an index.json."""
    if _is_called("index.json", file.name):
        return bool(re.match(rb'\s*\{\s*"(shards|chunks)"', _content(file, 100)))
    return bool(_DESCRIPTIONS.search(file.name))


def _is_called(base_name: str, name: str) -> bool:
    return name.rpartition("/")[2] == base_name


def _content(file: File, most: int) -> bytes:
    with naming(file), open_raw(file.address) as stream:
        return stream.read(most)


def _drop_dataset_caches(files: dict[str, File]) -> None:
    """A `save_to_disk` folder lists its data in state.json. Its other Arrow files are cached copies."""
    for name in [name for name in files if _is_called("state.json", name)]:
        folder = name.removesuffix("state.json")
        if b'"_data_files"' not in (state := _content(files[name], 2**26)):
            continue
        with naming(files[name]):
            listed = {folder + item["filename"] for item in orjson.loads(state)["_data_files"]}
        if missing := sorted(listed - set(files)):
            raise UserError(f"{files[name].address} lists {missing[0]}, which is not there. Copy it again.")
        for other in [other for other in files if other.startswith(folder) and "/" not in other[len(folder) :]]:
            if other not in listed:
                del files[other]


def _one_revision(files: dict[str, File]) -> dict[str, File]:
    """The hub's cache has each file under blobs/, and again under every revision in snapshots/."""
    cached = {name: found for name, file in files.items() if (found := _HUB_CACHE.match(file.address))}
    by_address, dropped = {file.address: file for file in files.values()}, set()
    for cache in {found[1] for found in cached.values() if found[2]}:
        own = {name: found[2] for name, found in cached.items() if found[1] == cache}
        with_shards = {revision for name, revision in own.items() if revision and suffix_of(name) in SHARD_SUFFIXES}
        revisions, main = with_shards or set(filter(None, own.values())), by_address.get(f"{cache}/refs/main")
        chosen = (revisions & {_content(main, 100).decode("latin-1").strip()} if main else None) or revisions
        if len(chosen) > 1:
            raise UserError(f"{cache} holds several revisions, so its data would repeat. Name one under snapshots/.")
        dropped |= {name for name, revision in own.items() if revision not in chosen}
    return {name: file for name, file in files.items() if name not in dropped}


def without_notes(parts: list[Part], source: Source) -> list[Part]:
    """Among text files a README is one more document. Among shards it is a note about them, and so are logs, and any
    plain text in or above their folders, unless that is the bulk of the source."""
    if source.format == "lines" or source.separator:
        notes = (_PLAIN_NOTES, _OF_A_DOWNLOAD)
        return [part for part in parts if not any(own.search(part.file.name) for own in notes)] or parts
    data = [part for part in parts if not _is_note(part.file.name)]
    if not data or source.format == "text":
        return parts
    kind = _Sniffer(source).kind
    logs = dict.fromkeys(part for part in data if _is_log(part.file.name))
    if source.format != "auto":  # the recipe says how to read the rest
        return [part for part in data if part not in logs or kind(part) == "shard"] or data

    # A corpus of text may have millions of files, so its largest few speak for it.
    named = [part for part in data if suffix_of(part.file.name) in SHARD_SUFFIXES]
    largest = sorted([part for part in data if part not in logs] or data, key=lambda part: -part.file.size)[:5]
    mostly_text = kind(largest[0]) != "shard"
    if all(kind(part) != "shard" for part in [*named, *largest, *list(logs)[:5]]) or (
        mostly_text and len(data) > 1000 + 2 * len(named)
    ):
        return parts
    shards = [part for part in data if kind(part) == "shard"]
    above = {folder for part in shards for folder in PurePosixPath(part.file.name).parents}
    beside = [part for part in data if PurePosixPath(part.file.name).parent in above and part not in logs]
    texts, pages = ([part for part in beside if kind(part) == own] for own in ("text", "page"))
    if _prevail(texts + pages * (len(pages) > 9), shards):  # a few pages are errors, and many are a crawl
        return parts if mostly_text else data
    strays = {*texts, *pages, *(part for part in logs if kind(part) == "text")}
    return [part for part in data if part not in strays] if strays or not mostly_text else parts


class _Sniffer:
    def __init__(self, source: Source) -> None:
        self.source, self.known = source.model_copy(update={"format": "auto"}), dict[str, str]()

    def kind(self, part: Part) -> str:
        """Of a series of large files, one is opened."""
        name, size = part.file.name, part.file.size
        if suffix_of(name) in SHARD_SUFFIXES or part.sidecars or not size:
            return "shard" if size else "empty"
        series = re.sub(r"\d+", "0", name) if size > 2**20 else name
        if series not in self.known:
            with open_part(part, self.source) as (found, stream):
                page = WEB_PAGE.match(stream.peek(HEAD))
            self.known[series] = "shard" if found != "text" else "page" if page else found
        return self.known[series]


def _prevail(texts: list[Part], shards: list[Part]) -> bool:
    size = sum(part.file.size for part in texts)
    return size > sum(part.file.size for part in shards) and (len(texts) > len(shards) or size > 10**5)


def _is_note(name: str) -> bool:
    suffix = suffix_of(name)
    prose = suffix in ("", "md", "markdown", "rst", "txt", "cff", "html")
    return suffix in _PROGRAMS or (prose and bool(_NOTES.search(name)))


def _is_log(name: str) -> bool:
    return bool(_LOGS.search(name) or _OF_A_DOWNLOAD.search(name))


def is_stray(name: str) -> bool:
    """Whether its name alone says that it is no document."""
    return _is_note(name) or _is_log(name) or bool(LITTER.search(name) or _HUB_CACHE.match(f"/{name}"))
