"""Recognizes a source repository, and picks its documents.

A repository's JSON and CSV files are settings and fixtures beside the code. In a dataset it is the other way round: a
few scripts lie beside the shards. Names cannot tell the two apart, so some of the files of records are opened.
"""

import codecs
import re
from collections.abc import Iterable
from typing import Literal

from ddpipe.data.readers import first_records, open_part
from ddpipe.data.readers.formats import TOKEN_FORMATS
from ddpipe.data.readers.records import Part
from ddpipe.data.readers.streams import HEAD_BYTES
from ddpipe.data.text_fields import conversation_field, has_usual_name, is_prose, texts_by_field
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.recipe.suffixes import CODE_SUFFIXES, MARKUP_SUFFIXES, SHARD_SUFFIXES, suffix_of

MANIFEST = re.compile(
    r"(package|composer|deno)\.json|(pyproject|Cargo)\.toml|setup\.py|go\.mod|pom\.xml|build\.gradle(\.kts)?"
    r"|CMakeLists\.txt|Gemfile|[^/]*\.(sln|csproj|cabal|gemspec)"
)
"""The file that says how a project is built."""
_GENERATED = re.compile(
    r"(^|/)(node_modules|site-packages)/|(^|/)(go\.sum|npm-shrinkwrap\.json)$|[-.]lock\.(json|yaml)$"
    r"|\.(min\.(js|css)|(js|css)\.map|ipynb|lockb|lockfile)$"
)
_FEW_SCRIPTS, _MOST_OPENED = 3, 10_000

_Content = Literal["text", "readable records", "other documents", "other"]
"""Readable records have the source's text field, or need none. Other documents have their text in another field."""
_DOCUMENTS = "readable records", "other documents"


def repository_files(parts: list[Part], source: Source) -> list[Part] | None:
    """Returns the files to read, or None if the source is no repository."""
    names_fields = source.text_fields != ["text"] or set(source.fields) - {"path", "folder"}
    if names_fields or source.format != "auto" or source.separator:
        return None
    parts = [part for part in parts if not _GENERATED.search(part.file.name)]
    code = {part for part in parts if suffix_of(part.file.name) in CODE_SUFFIXES}
    manifests = {part for part in parts if MANIFEST.fullmatch(part.file.name)}
    if not (code or manifests):
        return None
    others = [part for part in parts if part not in code and part not in manifests]
    known: dict[str, _Content] = {}

    def content(part: Part) -> _Content:
        name, suffix = part.file.name, suffix_of(part.file.name)
        if part in code or suffix in MARKUP_SUFFIXES or (suffix == "txt" and len(others) > _MOST_OPENED):
            return "text"
        if (series := re.sub(r"\d+", "0", name)) not in known:  # numbered files are alike, and may be millions
            known[series] = _content_of(part, source)
        return known[series]

    largest = {*_largest(others), *_largest(list(filter(_is_shard, others)))}
    has_documents, programs = any(content(part) in _DOCUMENTS for part in largest), len(code - manifests)
    if programs <= (0 if manifests else _FEW_SCRIPTS):  # perhaps only a dataset's scripts, or those of an archive
        if has_documents or _size(part for part in largest if content(part) == "other") > 2**20:
            return None
    elif has_documents and not manifests and _size(others) > max(2**20, 100 * _size(code)):
        return None

    # Records that outweigh the code are no mere fixtures. Those without the text field are still left out, unless the
    # source is a collection of folders in which they have their own. Reading them then asks for the field.
    kept, code_folders = {part for part in parts if content(part) == "text"}, set(map(_top_folder, code))
    is_collection = not manifests and "" not in code_folders
    records = [
        part
        for part in others
        if content(part) == "readable records"
        or (is_collection and content(part) in _DOCUMENTS and _top_folder(part) not in {"", *code_folders})
    ]
    kept.update(records if _size(records) > _size(code) else ())
    return [part for part in parts if part in kept]


def _content_of(part: Part, source: Source) -> _Content:
    suffix = suffix_of(part.file.name)
    try:
        with open_part(part, source) as (kind, stream):
            if kind == "text" and not _is_shard(part):
                codecs.getincrementaldecoder("utf-8")().decode(stream.peek(HEAD_BYTES))
                return "text"
        if kind == "wet" or kind in TOKEN_FORMATS:  # any bytes would pass for ids that have no index
            return "readable records" if kind == "wet" or part.sidecars else "other documents"
        records = first_records(part, source)
    except (UserError, UnicodeError):  # a damaged shard must still be reported, but settings often have comments
        is_packed = suffix in ("zip", "tar", "tgz")
        return "other documents" if is_packed or (_is_shard(part) and suffix != "json") else "other"
    texts = texts_by_field(records)
    if "text" in texts and (suffix not in ("json", "csv", "tsv") or is_prose(texts["text"])):
        return "readable records"
    # One object of settings may have a description too.
    many = (values for name, values in texts.items() if len(values) > 1 or suffix != "json" or has_usual_name(name))
    has_prose = any(map(is_prose, many))
    return "other documents" if has_prose or conversation_field(records) else "other"


def _is_shard(part: Part) -> bool:
    return suffix_of(part.file.name) in SHARD_SUFFIXES


def _largest(parts: list[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: -part.file.size)[:5]


def _size(parts: Iterable[Part]) -> int:
    return sum(part.file.size for part in parts)


def _top_folder(part: Part) -> str:
    folder, _, rest = part.file.name.partition("/")
    return folder if rest else ""
