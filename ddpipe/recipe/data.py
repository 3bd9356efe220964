"""The recipe's `data` section: which files to read, and with which tokenizer."""

import math
import re
from collections import Counter
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from ddpipe.recipe.ids import make_id
from ddpipe.recipe.suffixes import COMPRESSION_SUFFIX, MARKUP_SUFFIXES, SHARD_SUFFIXES, suffix_of
from ddpipe.recipe.values import Name, Positive, Settings, parse_count

HUB_TOKENIZER = "EleutherAI/pythia-70m"
_FORMAT_SUFFIXES = {"txt", "text", *SHARD_SUFFIXES, *MARKUP_SUFFIXES}

Format = Literal[
    "auto", "jsonl", "json", "parquet", "arrow", "csv", "tsv", "wet", "text", "lines",
    "megatron", "datatrove", "dolma", "llmc", "nanogpt",
]  # fmt: skip


def name_for(path: str) -> str:
    """A source's default name: the last part of its path that has no wildcard, without the suffixes that name a
    format. `web.v1/` and `web.v1.jsonl.gz` are both `web.v1`."""
    stem = COMPRESSION_SUFFIX.sub("", _last_part(path))
    return _as_name(stem.rpartition(".")[0] if suffix_of(stem) in _FORMAT_SUFFIXES else stem)


def short_name_for(path: str) -> str:
    """Up to its first dot. That was a source's default name in earlier releases."""
    return _as_name(_last_part(path).split(".")[0])


def _last_part(path: str) -> str:
    parts = [part for part in PurePosixPath(path).parts if not re.search(r"[*?]", part)]
    last = parts[-1].lstrip(".") if parts else ""
    return last.partition("@")[0] if path.startswith("hf://") else last


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("_.+-")[:80] or "corpus"


class Source(Settings):
    """A part of the corpus."""

    path: str = Field(min_length=1)
    """A file, folder or glob. It may also be an s3://, gs:// or hf://datasets/ address."""
    name: Name = ""
    """The source's name in reports. Default: taken from the path."""
    text_field: str | list[str] = "text"
    """The field or column that holds the text, or a list of them to join with a blank line. `meta.body` reaches into
    nested records, and `2` is the second column of a CSV with no header."""
    messages_field: str | None = Field(None, min_length=1, exclude_if=lambda name: name is None)  # or ids would change
    """Reads each record as a conversation, and trains only on the assistant's turns. This is the field with its OpenAI
    or ShareGPT messages, or with its Alpaca instruction."""
    format: Format = "auto"
    """The files' format. `auto` detects it from their content."""
    separator: str | None = Field(None, min_length=1, max_length=1000)
    """For the `text` format: the string between documents. Default: each file is one document."""
    where: dict[str, Any] = Field({})
    """Keep only records whose fields all match, such as `{meta.kind: [a, b], score: {min: 3}, url: {not: c}}`."""
    group_by: str | None = Field(None, min_length=1)
    """Records that have the same value in this field are joined into one document, with a blank line between them. Text
    files have the fields `folder` and `path`."""
    order_by: str | None = Field(None, min_length=1)
    """The field that orders the records of a group. Default: their order in the files."""
    weight: Positive | None = None
    """The source's relative share of the trained tokens, with the prompts and padding of conversations. Give it on
    all sources or on none."""

    @model_validator(mode="before")
    @classmethod
    def _default_name(cls, values: Any) -> Any:
        if isinstance(values, dict) and not values.get("name") and isinstance(values.get("path"), str):
            return values | {"name": name_for(values["path"])}
        return values

    @field_validator("path")
    @classmethod
    def _no_secret(cls, path: str) -> str:
        return without_credentials(path)

    @field_validator("text_field")
    @classmethod
    def _distinct_fields(cls, names: str | list[str]) -> str | list[str]:
        if isinstance(names, list) and not 0 < len(names) == len(set(names)):
            raise ValueError("give one or more fields, each of them once")
        return names[0] if isinstance(names, list) and len(names) == 1 else names

    @field_validator("where")
    @classmethod
    def _conditions(cls, where: dict[str, Any]) -> dict[str, Any]:
        where = {field: _with_numbers(wanted) for field, wanted in where.items()}
        for field, wanted in where.items():
            if not _is_condition(wanted):
                raise ValueError(
                    f"{field}: {wanted!r:.80} is not a condition. Give a value, a list of values, a range such as "
                    "{min: 3, max: 5}, or {not: VALUES}. A nested field is written meta.kind"
                )
        return where

    @model_validator(mode="after")
    def _separates_text(self) -> Self:
        if self.separator and self.format not in ("auto", "text"):
            raise ValueError(f"a separator is for `format: text`, not {self.format}")
        if self.order_by and not self.group_by:
            raise ValueError("order_by orders the records of a group, so it needs group_by")
        if self.messages_field and (self.group_by or self.separator or self.text_field != "text"):
            raise ValueError("messages_field reads whole conversations, so remove text_field, group_by and separator")
        return self

    @property
    def other_default_name(self) -> str | None:
        """`web` for the source `web.v1` at a path of that name, and the reverse. Either has been its default."""
        names = {name_for(self.path), short_name_for(self.path)}
        return min(names - {self.name}, default=None) if self.name in names else None

    @property
    def reading(self) -> tuple[str, ...]:
        """The settings that decide how its files are read. They go into work units' ids. A setting that is not given is
        left out, so that adding one to ddpipe tokenizes no corpus again."""
        selection = [self.where, self.group_by, self.order_by]
        # Earlier releases compared dates as texts and large numbers as floats. What they stored for a source that may
        # have either is not reused.
        if self.group_by or any(re.search(r"[\d{]", repr(wanted)) for wanted in self.where.values()):
            selection.append("exact")
        by_fields = make_id(*selection) if self.where or self.group_by else None
        text_field = self.text_field if isinstance(self.text_field, str) else make_id(self.text_field)
        messages = self.messages_field and make_id("messages", self.messages_field)
        return text_field, self.format, *filter(None, [self.separator, by_fields, messages])

    def without_negations(self) -> Self:
        """The same source, with every `not` taken out of `where`."""
        where = {
            field: {key: end for key, end in wanted.items() if key != "not"} if isinstance(wanted, dict) else wanted
            for field, wanted in self.where.items()
        }
        return self.model_copy(update={"where": {field: wanted for field, wanted in where.items() if wanted != {}}})

    @property
    def text_fields(self) -> list[str]:
        return [self.messages_field or self.text_field] if isinstance(self.text_field, str) else self.text_field

    @property
    def fields(self) -> list[str]:
        """The fields that a record may lack, but that some record must have. A single text field is not among them."""
        joined = self.text_field if isinstance(self.text_field, list) else []
        return list(dict.fromkeys([*self.where, *filter(None, [self.group_by, self.order_by]), *joined]))


def _with_numbers(wanted: Any) -> Any:
    """Parses a range's ends. An integer beyond 64 bits becomes a string, since ids and stored records hold no such."""
    if isinstance(wanted, dict):
        return {key: _with_numbers(value if key == "not" else _as_number(value)) for key, value in wanted.items()}
    if isinstance(wanted, list):
        return list(map(_with_numbers, wanted))
    return str(wanted) if isinstance(wanted, int) and abs(wanted) >= 2**63 else wanted


def _as_number(end: Any) -> Any:
    """YAML leaves 1e3, 1k and 1_000 as strings. Quoted bare digits stay a string, such as a year to compare with
    dates."""
    if isinstance(end, str) and re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+|[_^]\d[\d_]*|[a-zA-Z])", end):
        for parse in (parse_count, float):
            with suppress(ValueError):
                return parse(end)
    return end


def _is_condition(wanted: Any) -> bool:
    def plain(value: Any) -> bool:
        return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)

    if not isinstance(wanted, dict):
        return bool(wanted) and all(map(plain, wanted)) if isinstance(wanted, list) else plain(wanted)
    if "not" in wanted:
        rest = {key: value for key, value in wanted.items() if key != "not"}
        return _is_condition(wanted["not"]) and (not rest or _is_condition(rest))
    ends = [wanted[end] for end in ("min", "max") if type(wanted.get(end)) in (int, float, str) and plain(wanted[end])]
    if not 0 < len(ends) == len(wanted):
        return False
    if any(isinstance(end, str) and re.search(r"\d", end) for end in ends):  # a date or a long number
        return True
    return isinstance(ends[0], str) == isinstance(ends[-1], str) and ends[0] <= ends[-1]


def without_credentials(address: str) -> str:
    if re.match(r"\w+://[^/]*[@:]", address):
        raise ValueError(
            "an address is s3://BUCKET/PREFIX; credentials and the endpoint come from "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"
        )
    return address


class Data(Settings):
    """The corpus and its tokenizer."""

    tokenizer: str = HUB_TOKENIZER
    """A Hugging Face hub name, a tokenizer.json or its folder, or `builtin-4k`."""
    eos: int | str | None = None
    """The EOS token, which ends each document, or its id. Default: the tokenizer's own, but not a chat stop token."""
    bos: int | str | None = None
    """The BOS token, which starts each document, or its id. Default: the one that the tokenizer adds, if any."""
    sources: list[Source] = Field(min_length=1)
    """The parts of the corpus."""
    folder: str | None = Field(None, min_length=1)
    """The folder that the sources are meant to cover. Data in it that no source reads causes a warning."""
    holdout: float = Field(0.005, ge=0, lt=1)
    """The fraction of documents that are held out of training, for scoring."""
    max_bad_fraction: float = Field(0.001, ge=0, le=1)
    """The fraction of records that may be unreadable. Above it, preparation fails."""
    deduplicate: bool | Literal["near"] = True
    """Keep only one copy of identical documents, across all sources. `near` also drops near-duplicates."""
    max_repetition: float | None = Field(None, gt=0, le=1)
    """Drop the documents in which over this share of the tokens repeats earlier text, such as 0.5."""
    decontaminate: list[str] = Field([])
    """Leave out the documents that contain an example of these tasks. They are named as in `eval.tasks`."""

    @field_validator("folder")
    @classmethod
    def _no_secret(cls, folder: str | None) -> str | None:
        return folder and without_credentials(folder)

    @field_validator("deduplicate", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        with suppress(ValidationError):
            return validate(value)
        raise ValueError(f"give true, false or near, not {value!r:.40}")

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        names = Counter(source.name for source in self.sources)
        if twice := sorted(name for name, count in names.items() if count > 1):
            raise ValueError(f"two sources are named {twice[0]!r}; give each its own `name`")
        unweighted = [source.name for source in self.sources if source.weight is None]
        if 0 < len(unweighted) < len(names):
            raise ValueError(f"give a weight on all sources or on none; {', '.join(unweighted)} lack one")
        return self

    @property
    def has_conversations(self) -> bool:
        return any(source.messages_field for source in self.sources)

    @property
    def weights(self) -> dict[str, float] | None:
        return {source.name: source.weight for source in self.sources if source.weight} or None
