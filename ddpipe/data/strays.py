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
_NOTES = re.compile(
    r"(^|/)(readme|licen[cs]e|copying|notice|changelog|citation|\w*sums|wget-log|robots|[\w.-]*urls?)(?![a-z0-9])[^/]*$",
    re.IGNORECASE,
)
_PROGRAMS = {"py", "ipynb", "sh", "yaml", "yml", "toml", "cfg", "ini"}
_LOGS = {"log", "out", "err"}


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
    return _one_revision(kept) or kept


def _describes(file: File) -> bool:
    """Mosaic streaming and litdata list their shards in an index.json."""
    if PurePosixPath(file.name).name == "index.json":
        return bool(re.match(rb'\s*\{\s*"(shards|chunks)"', _content(file, 100)))
    return bool(_DESCRIPTIONS.search(file.name))


def _content(file: File, most: int) -> bytes:
    with naming(file), open_raw(file.address) as stream:
        return stream.read(most)


def _drop_dataset_caches(files: dict[str, File]) -> None:
    """A `save_to_disk` folder lists its data in state.json. Its other Arrow files are cached copies."""
    for name in [name for name in files if PurePosixPath(name).name == "state.json"]:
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
    by_address, chosen = {file.address: file for file in files.values()}, {}
    for cache in {found[1] for found in cached.values()}:
        revisions = {found[2] for found in cached.values() if found[1] == cache and found[2]}
        main = by_address.get(f"{cache}/refs/main")
        chosen[cache] = (revisions & {_content(main, 100).decode("latin-1").strip()} if main else None) or revisions
        if len(chosen[cache]) > 1:
            raise UserError(f"{cache} holds several revisions, so its data would repeat. Name one under snapshots/.")
    return {n: file for n, file in files.items() if n not in cached or cached[n][2] in chosen[cached[n][1]]}


def without_notes(parts: list[Part], source: Source) -> list[Part]:
    """Among text files a README is one more document. Among shards it is a note about them, and so is any plain
    text in or above their folders, unless it outnumbers and outweighs them."""
    data = [part for part in parts if not _is_note(part.file.name)]
    if not data:
        return parts
    if source.format != "auto" or source.separator:  # the recipe says how to read the rest
        return parts if source.format == "text" and not source.separator else data
    sniffed: dict[str, str] = {}

    def kind(part: Part) -> str:
        """Of a series of large files, one is opened."""
        name, size = part.file.name, part.file.size
        if suffix_of(name) in SHARD_SUFFIXES or part.sidecars or not size:
            return "shard" if size else "empty"
        series = re.sub(r"\d+", "0", name) if size > 2**20 else name
        if series not in sniffed:
            with open_part(part, source) as (found, stream):
                sniffed[series] = "shard" if found != "text" else "page" if WEB_PAGE.match(stream.peek(HEAD)) else found
        return sniffed[series]

    # A corpus of text may have millions of files, so its largest few speak for it.
    named = [part for part in data if suffix_of(part.file.name) in SHARD_SUFFIXES]
    largest = sorted(data, key=lambda part: -part.file.size)[:5]
    if not any(kind(part) == "shard" for part in named + largest):
        return parts
    if kind(largest[0]) == "text" and len(data) > 1000 + 2 * len(named):
        return parts
    shards = [part for part in data if kind(part) == "shard"]
    above = {folder for part in shards for folder in PurePosixPath(part.file.name).parents}
    beside = [part for part in data if PurePosixPath(part.file.name).parent in above]
    texts = [part for part in beside if kind(part) == "text"]
    strays = set() if _prevail(texts, shards) else {*texts, *(part for part in beside if kind(part) == "page")}
    return [part for part in data if part not in strays] if strays or kind(largest[0]) == "shard" else parts


def _prevail(texts: list[Part], shards: list[Part]) -> bool:
    return len(texts) > len(shards) and sum(p.file.size for p in texts) > sum(p.file.size for p in shards)


def _is_note(name: str) -> bool:
    suffix = suffix_of(re.sub(r"\.\d+$", "", name))
    prose = suffix in ("", "md", "markdown", "rst", "txt", "cff", "html")
    return suffix in _PROGRAMS | _LOGS or (prose and bool(_NOTES.search(name)))
