"""`ddpipe init`: a quick look at a corpus, and a recipe for it. Only here do settings follow the corpus and the
machine.
"""

import itertools
import logging
import math
import re
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import yaml
from pydantic import ValidationError

from ddpipe.data.doubts import about_names, about_texts, held_back_splits, inspect
from ddpipe.data.listing import list_source, pinned
from ddpipe.data.readers import TOKEN_FORMATS, format_of, open_part, read
from ddpipe.data.readers.csv import check_header
from ddpipe.data.readers.records import File, NoSuchFieldError, Part
from ddpipe.data.readers.streams import HEAD, is_plain, open_raw
from ddpipe.data.tokenizer import find_tokenizer
from ddpipe.errors import UserError
from ddpipe.model.config import PRESETS, ModelConfig
from ddpipe.ranks.launch import gpu_memory
from ddpipe.recipe import Site
from ddpipe.recipe.data import HUB_TOKENIZER, Data, Source, name_for
from ddpipe.recipe.training import ModelSettings
from ddpipe.recipe.values import absolute, explain
from ddpipe.runs.models import pretrained_config, with_positions
from ddpipe.store import hub
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 2**23
_SAMPLE_FILES = 200
_COMPRESSION = 3
_MOST_SOURCES = 64
_LIKELY_FIELDS = ("text", "content", "contents", "raw_content", "body", "document", "passage", "article", "code")


@dataclass(frozen=True)
class Survey:
    source: Source
    lengths: list[int]
    """Of the documents sampled, in characters."""
    scale: float
    """The whole source over the sample."""
    token_bytes: int
    """The size of the source's token files."""


def survey(path: str, own: tuple[str, ...], text_field: str | None) -> list[Survey]:
    path = path.rstrip("/") if "://" in path else str(absolute(path))
    surveys, names, addresses = [], set(), []
    whole = Source(path=pinned(path))
    every_part, _ = list_source(whole, own)
    for source in _sources(whole.path, [part.file for part in every_part], own):
        if path.startswith(hub.SCHEME):  # as the user wrote it, so that a later run sees the dataset grow
            source = source.model_copy(update={"path": hub.Address.of(source.path).written_as(path)})
        name = next(n for n in (source.name, *(f"{source.name}-{i}" for i in range(2, 99))) if n not in names)
        names.add(name)
        parts = every_part if source.path == whole.path else list_source(source, own)[0]
        source = _with_field(source.model_copy(update={"name": name}), parts, text_field)
        surveys.append(_sample(source, parts))
        addresses.append([part.file.address for part in parts])
    for warning in about_names(addresses):
        log.warning(warning)
    return surveys


def _sources(path: str, files: list[File], own: tuple[str, ...]) -> list[Source]:
    """A source for each subfolder, unless data lies beside them too. Of splits, only the one to train on."""
    folders: dict[str, list[str]] = {}
    for file in files:
        folders.setdefault(file.address.removesuffix(file.name) + file.name.split("/")[0], []).append(file.address)
    tests = held_back_splits([[file.address for file in files], *folders.values()])
    if any("/" not in file.name for file in files) or "*" in path or not 1 < len(folders) <= _MOST_SOURCES:
        folders = {path: [file.address for file in files]}
    sources, skipped = [], []
    for folder, addresses in sorted(folders.items()):
        wanted = set(addresses) - tests
        narrowed = folder if len(wanted) == len(addresses) else _pattern(folder, wanted, own) if wanted else None
        if narrowed or not wanted:
            skipped += sorted(set(addresses) - wanted)
        if wanted:
            sources.append(Source(path=narrowed or folder, name=name_for(folder)))
    if skipped:
        more = f" and {len(skipped) - 3:,} more" * (len(skipped) > 3)
        log.warning(f"Left out, as test or validation data: {', '.join(skipped[:3])}{more}")
    return sources


def _pattern(path: str, wanted: set[str], own: tuple[str, ...]) -> str | None:
    """One that gives just these files of a train split."""
    above, _, last = path.rpartition("/")
    folder, end = (above, last.rpartition("*")[2]) if "*" in last else (path, "")
    words = ["train", *re.findall("train", min(wanted)[len(folder) :], re.IGNORECASE)]
    for depth, word in itertools.product(("", "**/"), dict.fromkeys(words)):
        for name in (f"{word}*", f"*{word}*", f"*[-_.]{word}*"):
            with suppress(UserError):
                parts, _ = list_source(Source(path=(pattern := f"{folder}/{depth}{name}{end}")), own)
                if {part.file.address for part in parts} == wanted:
                    return pattern
    return None


def _lengths(part: Part, source: Source) -> Generator[int, None, None]:
    with closing(read(part, source, None)) as records:
        yield from (len(record) for _, record in records if isinstance(record, str))


def _with_field(source: Source, parts: list[Part], given: str | None) -> Source:
    source = source.model_copy(update={"text_field": given or "text"})
    largest = max(parts, key=lambda part: part.file.size)
    try:
        with closing(_lengths(largest, source)) as lengths:
            next(lengths, None)
    except NoSuchFieldError as error:
        if given:
            raise
        field = _guess(source, largest, error)
        with open_part(largest, source) as (kind, stream):
            if kind == "csv":
                check_header(stream.peek(HEAD), field, largest.file)
        return source.model_copy(update={"text_field": field})
    return source


def _guess(source: Source, part: Part, error: NoSuchFieldError) -> str:
    """The field with the most text, with a bias toward the usual names."""

    def amount(field: str) -> int:
        try:
            with closing(read(part, source.model_copy(update={"text_field": field}), None)) as records:
                size = sum(len(record) for _, record in itertools.islice(records, 100) if isinstance(record, str))
        except UserError:
            return 0
        return size * (4 if field.split(".")[-1].lower() in _LIKELY_FIELDS else 1)

    amounts = {field: amount(field) for field in error.found[:100]}
    if not any(amounts.values()):
        raise error
    return max(amounts, key=lambda field: amounts[field])


def _sample(source: Source, parts: list[Part]) -> Survey:
    total = sum(part.file.size for part in parts)
    chosen = parts[:: -(-len(parts) // _SAMPLE_FILES)]
    if format_of(max(parts, key=lambda part: part.file.size), source) in TOKEN_FORMATS:
        return Survey(source, [], 0, total)
    for warning in about_texts({p.file.address: doubt for p in chosen if (doubt := inspect(p, source, None))}):
        log.warning(warning)
    lengths: list[int] = []
    stored = 0.0  # the bytes on disk that the sample came from
    for part in chosen:
        characters = 0
        with closing(_lengths(part, source)) as found:
            for length in found:
                lengths.append(length)
                characters += length
                if characters > _SAMPLE_CHARACTERS / len(chosen) and part.file.size > _SAMPLE_CHARACTERS / len(chosen):
                    stored += min(part.file.size, characters / _expansion(part))
                    break
            else:
                stored += part.file.size
    return Survey(source, lengths, total / max(stored, 1), 0)


def _expansion(part: Part) -> float:
    with open_raw(part.file.address) as stream:
        head = stream.peek(HEAD)
    return 1.7 if head.startswith(b"PAR1") else 0.9 if is_plain(head) else _COMPRESSION


_CPU_TOKENS = 2**21  # a few minutes of the tiny model
_TOKENS_PER_PARAMETER = 20
_BYTES_PER_PARAMETER = 32  # weights, gradients and AdamW's moments take 16; activations need the rest


class Choice(NamedTuple):
    preset: str
    min_length: int
    max_length: int
    tokens_per_step: int
    steps: int | None
    holdout: float
    mixture: dict[int, int] | None = None


def suggest_recipe(
    path: str, site: Site, tokenizer: str | None, text_field: str | None, model: str | None = None
) -> str:
    """For a new model, or to extend the context of `model`."""
    model = model and (str(absolute(model)) if Path(model).exists() else model)
    config, tokenizer = model and pretrained_config(model), tokenizer or model
    try:
        surveys = survey(path, Store.of(site).own_folders(site), text_field)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    gpus, imported = gpu_memory(), any(own.token_bytes for own in surveys)
    if imported and not tokenizer:
        log.warning("Token files do not name their tokenizer. Set data.tokenizer to the one that wrote them.")
    tokenizer = tokenizer or (HUB_TOKENIZER if gpus or imported else "builtin-4k")
    lengths, counts = _documents(surveys, 2.6 if tokenizer == "builtin-4k" else 4.3)
    if not len(lengths):
        raise UserError(f"{path} holds no text. Check the path, or give --text-field.")
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda text: yaml.safe_dump(
        text, default_style='"', allow_unicode=True, width=math.inf
    ).strip()
    chosen: dict[str, Any] = choose(lengths, counts, gpus)._asdict()
    if config:
        spec = find_tokenizer(Data(tokenizer=tokenizer, sources=[surveys[0].source]))[0]
        chosen |= extension(config, lengths, counts, gpus) | {
            "model": model,
            "marked": spec.start != spec.eos,
            "old": config,
        }
    return environment.from_string(Path(__file__).with_name("init.yaml.jinja").read_text()).render(
        name=name_for(path if "://" in path else str(absolute(path))),
        sources=[own.source for own in surveys],
        tokenizer=str(absolute(tokenizer)) if Path(tokenizer).exists() else tokenizer,
        imported=imported,
        machine=f"{len(gpus)} GPU{'s' * (len(gpus) > 1)}" if gpus else "a machine with no GPU",
        tokens=f"{float(f'{lengths @ counts:.2g}'):,.0f}",
        **chosen,
    )


def _documents(surveys: list[Survey], characters_per_token: float) -> tuple[Array, Array]:
    """Estimated lengths in tokens, and how many documents each stands for."""
    pairs = [(length / characters_per_token + 1, own.scale) for own in surveys for length in own.lengths]
    for own in surveys:
        if own.token_bytes:  # taken to be as long as web pages, and to have wide ids
            pairs += [(2.0**bit, own.token_bytes / 4 / 8 / 2**bit) for bit in range(6, 14)]
    lengths, counts = np.array(pairs).reshape(-1, 2).T
    return lengths, counts


def _power_below(value: float) -> int:
    return 1 << max(0, math.floor(math.log2(max(value, 1))))


def choose(lengths: Array, counts: Array, gpus: list[int]) -> Choice:
    order = np.argsort(lengths)
    running = np.cumsum((lengths * counts)[order])
    tokens = float(running[-1])

    def length_at(share: float) -> float:
        """Documents shorter than this hold that share of the tokens."""
        return float(lengths[order][np.searchsorted(running, share * tokens)])

    preset = "tiny"
    for name in list(PRESETS)[1:] if gpus else ():
        parameters = ModelConfig.preset(name, 50_277, 8192).parameters
        fed = tokens >= (_TOKENS_PER_PARAMETER * parameters if name != "160m" else 10**7)
        preset = name if fed and _BYTES_PER_PARAMETER * parameters <= sum(gpus) else preset
    step = min(_power_below(tokens / 1000), 2**19) if gpus else min(_power_below(tokens / 100), 4096)
    longest = max(8, min(8192 if gpus else 2048, _power_below(length_at(0.8)), _power_below(tokens / 50)))
    # A document loses half of min_length on average, which should be a small part of it.
    shortest = min(256, max(1, longest // 8), _power_below(tokens / counts.sum() / 4))
    step = max(step, longest * (_power_below(len(gpus)) if tokens > 10**7 else 1))
    steps = _CPU_TOKENS // step if not gpus and tokens > 3 * _CPU_TOKENS else None
    mixture = _mostly_short(lengths, counts, longest, steps * step) if steps else None
    return Choice(
        preset=preset,
        mixture=mixture,
        min_length=min(mixture or [shortest]),
        max_length=longest,
        tokens_per_step=step,
        steps=steps,
        holdout=float(f"{min(0.1, max(0.005, 200 / counts.sum())):.1g}"),
    )


def _mostly_short(lengths: Array, counts: Array, longest: int, budget: int) -> dict[int, int] | None:
    """The mixture that won at equal time (benchmarks/layouts.py), if the documents' ends can surely supply it."""
    mixture = {longest >> bit: 1 + (bit > 1) for bit in reversed(range(6)) if longest >> bit}
    sizes = lengths.astype(np.int64)
    supply = {length: counts @ (sizes & (-length if length == longest else length)) for length in mixture}
    return (
        mixture if all(supply[n] > 1.4 * budget * own / sum(mixture.values()) for n, own in mixture.items()) else None
    )


_LONG_DOCUMENTS = 20
_EXTENSION_TOKENS = {"cpu": 2**18, "gpu": 2**30}


def extension(config: ModelConfig, lengths: Array, counts: Array, gpus: list[int]) -> dict[str, Any]:
    """Up to 16 times the model's context, or 4 times on a CPU, as far as the corpus supplies it."""
    old = _power_below(config.max_length)
    with_positions(config, ModelSettings(), 2 * max(old, config.window or 0))  # refuses a sliding window
    wanted = [old << bit for bit in range(1, 5 if gpus else 3)]
    supplied = [length for length in wanted if counts[lengths > 1.1 * length].sum() >= _LONG_DOCUMENTS]
    if not supplied:
        raise UserError(
            f"the model has a context of {config.max_length:,} tokens, and this corpus has fewer than "
            f"{_LONG_DOCUMENTS} documents of {2 * old:,}, the next length. Add longer ones, such as books or code."
        )
    longest, short = supplied[-1], [max(1, old // 4), max(1, old // 2), old]
    # Two fifths of the tokens stay within the old context, as in ProLong (arXiv 2410.02660).
    mixture = dict.fromkeys(short, 2 * len(supplied) + 2) | dict.fromkeys(supplied, 9) | {longest: 18}
    # With `spread`, the long documents give every bucket an equal share.
    long = lengths > 1.1 * longest
    tokens = (lengths * counts)[long].sum() / len(mixture) * sum(mixture.values()) / max(mixture.values())
    budget = min(tokens, _EXTENSION_TOKENS["gpu" if gpus else "cpu"])
    step = max(longest, min(_power_below(budget / 500), 2**21))
    return {
        "min_length": short[0],
        "max_length": longest,
        "tokens_per_step": step,
        "steps": int(budget // step) if tokens > 3 * budget else None,
        "mixture": mixture,
        "brief": not gpus,
        "rope_base": int(float(f"{config.base_for(longest):.2g}")),
        "holdout": float(f"{min(0.15, max(0.005, _LONG_DOCUMENTS / counts[long].sum())):.2g}"),
    }
