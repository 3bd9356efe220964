"""Decides which of a source's files are not data.

There are two passes. `without_working_files` drops what systems and tools leave in a folder, which is never data.
`without_side_files` drops READMEs, scripts, logs and loose texts, which are data only if the corpus is plain text.
"""

import re
from pathlib import PurePosixPath
from typing import Literal

import orjson

from ddpipe.data.readers import naming_errors, open_part
from ddpipe.data.readers.formats import WEB_PAGE
from ddpipe.data.readers.records import File, Part
from ddpipe.data.readers.streams import HEAD_BYTES, open_raw
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.recipe.suffixes import SHARD_SUFFIXES, suffix_of

ALWAYS_IGNORED = re.compile(
    # Hidden files, and those of operating systems and editors.
    r"(^|/)(\.|~\$|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found)/)|(^|/)(Thumbs\.db|desktop\.ini)$"
    # Spark's and Hadoop's uncommitted attempts and marker files.
    r"|(^|/)(_temporary|_spark_metadata|__magic[^/]*)/|(^|/)_(SUCCESS|(common_)?metadata|(started|committed)_\w+)$"
    # Backups, images, checksums, locks and shards' metadata.
    r"|(~|_\$folder\$|\.(png|jpe?g|gif|svg|webp|ico|crc|md5|sha\d+|lock|ds\.metadata|ds\.loss|(jsonl|[ct]sv)\.meta))$"
    # Unfinished downloads and writes.
    r"|\.(tmp|part|partial|crdownload|aria2|gstmp|_COPYING_)$|\.incomplete/?$",
    re.IGNORECASE,
)
_DATASET_METADATA = re.compile(r"(^|/)(dataset_(infos?|dict)|manifest)\.json$")
_DATASETS_MAP_CACHE = re.compile(r"(^|/)cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow$")
_HUB_CACHE = re.compile(r"(?P<repository>.*/(?:datasets|models)--[^/]+)/(?:snapshots/(?P<revision>[^/]+)/)?")
_TRANSACTION_LOG = re.compile(r"(^|/)(_delta_log|\.hoodie)/")

_README_STEMS = r"(^|/)(readme|licen[cs]e|copying|notice|changelog|citation|\w*sums)"
_README = re.compile(rf"{_README_STEMS}(\.\w+)?$", re.IGNORECASE)
_README_LIKE = re.compile(rf"{_README_STEMS}(?![a-z0-9])[^/]*$", re.IGNORECASE)  # also README_zh.md, LICENSE-MIT
_README_SUFFIXES = {"", "md", "markdown", "rst", "txt", "cff", "html"}
_SCRIPT_SUFFIXES = {"py", "ipynb", "sh", "yaml", "yml", "toml", "cfg", "ini"}
_DOWNLOAD_LEFTOVER = re.compile(r"(^|/)(wget-log(\.\d+)?|nohup\.out|robots\.txt|([\w.-]*[_.-])?urls?(\.txt)?)$")
_LOG = re.compile(r"\.(log|out|err)(\.\d+)?$")


def without_working_files(files: dict[str, File]) -> dict[str, File]:
    """Drops system files, unfinished writes, metadata and cached copies. `files` are keyed by name."""
    if log := next((file for name, file in files.items() if _TRANSACTION_LOG.search(name)), None):
        raise UserError(
            f"{log.address} belongs to a Delta or Hudi table, whose folder also keeps replaced and deleted rows. "
            "Write the table out as plain Parquet."
        )
    kept = {name: file for name, file in files.items() if not (ALWAYS_IGNORED.search(name) or _is_metadata(file))}
    _drop_unlisted_in_saved_datasets(kept)
    # `Dataset.map` leaves these copies beside the data. If the path matches nothing else, they are the data.
    kept = {name: file for name, file in kept.items() if not _DATASETS_MAP_CACHE.search(name)} or kept
    return _with_one_hub_revision(kept)


def _is_metadata(file: File) -> bool:
    if _has_base_name(file.name, "index.json"):  # where Mosaic streaming and litdata list their shards
        return bool(re.match(rb'\s*\{\s*"(shards|chunks)"', _read_start(file, 100)))
    return bool(_DATASET_METADATA.search(file.name))


def _has_base_name(name: str, base_name: str) -> bool:
    return name.rpartition("/")[2] == base_name


def _read_start(file: File, size: int) -> bytes:
    with naming_errors(file), open_raw(file.address) as stream:
        return stream.read(size)


def _drop_unlisted_in_saved_datasets(files: dict[str, File]) -> None:
    """A `save_to_disk` folder lists its data in state.json. Its other Arrow files are cached copies."""
    for name in [name for name in files if _has_base_name(name, "state.json")]:
        folder = name.removesuffix("state.json")
        if b'"_data_files"' not in (state := _read_start(files[name], 2**26)):
            continue
        with naming_errors(files[name]):
            listed = {folder + item["filename"] for item in orjson.loads(state)["_data_files"]}
        if missing := sorted(listed - set(files)):
            raise UserError(f"{files[name].address} lists {missing[0]}, which is not there. Copy the folder again.")
        for other in [other for other in files if other.startswith(folder) and "/" not in other[len(folder) :]]:
            if other not in listed:
                del files[other]


def _with_one_hub_revision(files: dict[str, File]) -> dict[str, File]:
    """The Hugging Face cache holds each file under blobs/, and again under every revision in snapshots/.

    This keeps the revision that refs/main names, or else the only one that has data.
    """
    cached = {name: match for name, file in files.items() if (match := _HUB_CACHE.match(file.address))}
    by_address, dropped = {file.address: file for file in files.values()}, set()
    for repository in {match["repository"] for match in cached.values() if match["revision"]}:
        revisions = {name: match["revision"] for name, match in cached.items() if match["repository"] == repository}
        with_shards = {revisions[name] for name in revisions if suffix_of(name) in SHARD_SUFFIXES}
        chosen = (with_shards - {None}) or (set(revisions.values()) - {None})
        if ref := by_address.get(f"{repository}/refs/main"):
            chosen = chosen & {_read_start(ref, 100).decode("latin-1").strip()} or chosen
        if len(chosen) > 1:
            raise UserError(
                f"{repository} holds several revisions, so its data would be read several times. "
                "Set the source's path to one of the folders under snapshots/."
            )
        dropped |= {name for name, revision in revisions.items() if revision not in chosen}
    return {name: file for name, file in files.items() if name not in dropped}


def without_side_files(parts: list[Part], source: Source) -> list[Part]:
    """Drops the files that accompany shards. In a corpus of plain text, a README is one more document."""
    if source.format == "lines" or source.separator:
        patterns = (_README, _DOWNLOAD_LEFTOVER)
        return [part for part in parts if not any(pattern.search(part.file.name) for pattern in patterns)] or parts
    candidates = [part for part in parts if not _is_readme_or_script(part.file.name)]
    if not candidates or source.format == "text":
        return parts
    classify = _Classifier(source).classify
    logs = dict.fromkeys(part for part in candidates if _is_log(part.file.name))  # as an ordered set
    if source.format != "auto":  # every other file is read in the recipe's format
        return [part for part in candidates if part not in logs or classify(part) == "shard"] or candidates

    # A corpus of plain text may have millions of files. Recognize it from a few, without opening the rest.
    by_suffix = [part for part in candidates if suffix_of(part.file.name) in SHARD_SUFFIXES]
    not_logs = [part for part in candidates if part not in logs] or candidates
    largest = sorted(not_logs, key=lambda part: -part.file.size)[:5]
    mostly_text = classify(largest[0]) != "shard"
    no_shards = all(classify(part) != "shard" for part in [*by_suffix, *largest, *list(logs)[:5]])
    if no_shards or (mostly_text and len(candidates) > 1000 + 2 * len(by_suffix)):
        return parts

    # Loose texts are those in or above a folder of shards. Texts in any other folder are always data.
    shards = [part for part in candidates if classify(part) == "shard"]
    folders = {folder for part in shards for folder in PurePosixPath(part.file.name).parents}
    loose = [part for part in candidates if PurePosixPath(part.file.name).parent in folders and part not in logs]
    texts, pages = ([part for part in loose if classify(part) == kind] for kind in ("text", "web page"))
    crawl = pages if len(pages) >= 10 else []  # fewer are probably saved error pages
    if _outweigh(texts + crawl, shards):
        return parts if mostly_text else candidates
    ignored = {*texts, *pages, *(part for part in logs if classify(part) == "text")}
    return [part for part in candidates if part not in ignored] if ignored or not mostly_text else parts


_Content = Literal["shard", "text", "web page", "empty"]


class _Classifier:
    """Says what a file holds. Of large files whose names differ only in their digits, it opens just one."""

    def __init__(self, source: Source) -> None:
        self._source = source.model_copy(update={"format": "auto"})
        self._cache: dict[str, _Content] = {}

    def classify(self, part: Part) -> _Content:
        name, size = part.file.name, part.file.size
        if not size:
            return "empty"
        if suffix_of(name) in SHARD_SUFFIXES or part.sidecars:
            return "shard"
        series = re.sub(r"\d+", "0", name) if size > 2**20 else name
        if series not in self._cache:
            with open_part(part, self._source) as (kind, stream):
                is_page = WEB_PAGE.match(stream.peek(HEAD_BYTES))
            self._cache[series] = "shard" if kind != "text" else "web page" if is_page else "text"
        return self._cache[series]


def _outweigh(texts: list[Part], shards: list[Part]) -> bool:
    """Whether the texts are larger than the shards, and also too many or too large to be notes about them."""
    size = sum(part.file.size for part in texts)
    return size > sum(part.file.size for part in shards) and (len(texts) > len(shards) or size > 10**5)


def _is_readme_or_script(name: str) -> bool:
    suffix = suffix_of(name)
    return suffix in _SCRIPT_SUFFIXES or (suffix in _README_SUFFIXES and bool(_README_LIKE.search(name)))


def _is_log(name: str) -> bool:
    return bool(_LOG.search(name) or _DOWNLOAD_LEFTOVER.search(name))


def is_ignored_by_name(name: str) -> bool:
    """Whether the name alone explains why a file was ignored."""
    is_working_file = ALWAYS_IGNORED.search(name) or _HUB_CACHE.match(f"/{name}")
    return bool(is_working_file) or _is_readme_or_script(name) or _is_log(name)
