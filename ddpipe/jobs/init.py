"""`ddpipe init`: samples a corpus and writes a recipe for it.

This is the only place where settings depend on the corpus or the machine.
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

from ddpipe.data.input_warnings import check_file_start, file_name_warnings, find_test_splits, many_documents_warnings
from ddpipe.data.listing import list_source, pin_revision
from ddpipe.data.readers import format_of, open_part, read
from ddpipe.data.readers.csv import check_header
from ddpipe.data.readers.formats import TOKEN_FORMATS
from ddpipe.data.readers.records import File, NoSuchFieldError, Part
from ddpipe.data.readers.streams import HEAD_BYTES, is_splittable, open_raw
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
_COMPRESSION_RATIO = 3
_MAX_SOURCES = 64
_LIKELY_FIELDS = ("text", "content", "contents", "raw_content", "body", "document", "passage", "article", "code")


@dataclass(frozen=True)
class Sample:
    """What a sample of one source showed."""

    source: Source
    lengths: list[int]
    """The sampled documents' lengths, in characters."""
    scale: float
    """The size of the whole source, divided by that of the sample."""
    token_bytes: int
    """The size of the source's token files."""


def sample_corpus(path: str, excluded: tuple[str, ...], text_field: str | None) -> list[Sample]:
    """Divides a corpus into sources, and samples each. `excluded` are the folders that ddpipe writes to."""
    path = path.rstrip("/") if "://" in path else str(absolute(path))
    samples, names, addresses = [], set(), []
    whole = Source(path=pin_revision(path))
    every_part, _ = list_source(whole, excluded)
    for source in _split_into_sources(whole.path, [part.file for part in every_part], excluded):
        if path.startswith(hub.SCHEME):  # keep the user's revision, so that later runs see new commits
            source = source.model_copy(update={"path": hub.Address.of(source.path).written_as(path)})
        name = next(n for n in (source.name, *(f"{source.name}-{i}" for i in range(2, 99))) if n not in names)
        names.add(name)
        parts = every_part if source.path == whole.path else list_source(source, excluded)[0]
        source = _with_text_field(source.model_copy(update={"name": name}), parts, text_field)
        samples.append(_sample_source(source, parts))
        addresses.append([part.file.address for part in parts])
    for warning in file_name_warnings(addresses):
        log.warning(warning)
    return samples


def _split_into_sources(path: str, files: list[File], excluded: tuple[str, ...]) -> list[Source]:
    """Makes a source of each subfolder, or one source if files lie beside them. Test splits are left out."""
    folders: dict[str, list[str]] = {}
    for file in files:
        folders.setdefault(file.address.removesuffix(file.name) + file.name.split("/")[0], []).append(file.address)
    tests = find_test_splits([[file.address for file in files], *folders.values()])
    if any("/" not in file.name for file in files) or "*" in path or not 1 < len(folders) <= _MAX_SOURCES:
        folders = {path: [file.address for file in files]}
    sources, skipped = [], []
    for folder, addresses in sorted(folders.items()):
        wanted = set(addresses) - tests
        unwanted = sorted(set(addresses) - wanted)
        # If no glob matches just the train split, the whole folder is read, and `file_name_warnings` warns of that.
        narrowed = _train_glob(folder, wanted, excluded) if wanted and unwanted else None
        if narrowed or not wanted:
            skipped += unwanted
        if wanted:
            sources.append(Source(path=narrowed or folder, name=name_for(folder)))
    if skipped:
        more = f" and {len(skipped) - 3:,} more" * (len(skipped) > 3)
        log.warning(f"Left out, as test or validation data: {', '.join(skipped[:3])}{more}")
    return sources


def _train_glob(path: str, wanted: set[str], excluded: tuple[str, ...]) -> str | None:
    """Finds a glob that matches exactly the `wanted` files of a train split."""
    above, _, last = path.rpartition("/")
    folder, end = (above, last.rpartition("*")[2]) if "*" in last else (path, "")
    words = ["train", *re.findall("train", min(wanted)[len(folder) :], re.IGNORECASE)]
    for depth, word in itertools.product(("", "**/"), dict.fromkeys(words)):
        for name in (f"{word}*", f"*{word}*", f"*[-_.]{word}*"):
            with suppress(UserError):
                parts, _ = list_source(Source(path=(pattern := f"{folder}/{depth}{name}{end}")), excluded)
                if {part.file.address for part in parts} == wanted:
                    return pattern
    return None


def _lengths(part: Part, source: Source) -> Generator[int, None, None]:
    with closing(read(part, source, None)) as records:
        yield from (len(record) for _, record in records if isinstance(record, str))


def _with_text_field(source: Source, parts: list[Part], given: str | None) -> Source:
    """Sets the source's text field: the given one, else `text` if the largest file has it, else a guess."""
    source = source.model_copy(update={"text_field": given or "text"})
    largest = max(parts, key=lambda part: part.file.size)
    try:
        with closing(_lengths(largest, source)) as lengths:
            next(lengths, None)
    except NoSuchFieldError as error:
        if given:
            raise
        field = _guess_text_field(source, largest, error)
        with open_part(largest, source) as (kind, stream):
            if kind == "csv":
                check_header(stream.peek(HEAD_BYTES), field, largest.file)
        return source.model_copy(update={"text_field": field})
    return source


def _guess_text_field(source: Source, part: Part, error: NoSuchFieldError) -> str:
    """Picks the field with the most text, with a bias toward the usual names."""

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


def _sample_source(source: Source, parts: list[Part]) -> Sample:
    total = sum(part.file.size for part in parts)
    chosen = parts[:: -(-len(parts) // _SAMPLE_FILES)]
    if format_of(max(parts, key=lambda part: part.file.size), source) in TOKEN_FORMATS:
        return Sample(source, [], 0, total)
    for warning in many_documents_warnings(
        {part.file.address: cause for part in chosen if (cause := check_file_start(part, source, None))}
    ):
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
                    stored += min(part.file.size, characters / _characters_per_byte(part))
                    break
            else:
                stored += part.file.size
    return Sample(source, lengths, total / max(stored, 1), 0)


def _characters_per_byte(part: Part) -> float:
    """Roughly how many characters of text a byte of this file holds."""
    with open_raw(part.file.address) as stream:
        head = stream.peek(HEAD_BYTES)
    return 1.7 if head.startswith(b"PAR1") else 0.9 if is_splittable(head) else _COMPRESSION_RATIO


_CPU_TOKENS = 2**21  # a few minutes of the tiny model
_TOKENS_PER_PARAMETER = 20
_BYTES_PER_PARAMETER = 32  # weights, gradients and AdamW's moments take 16; activations need the rest


class Suggestion(NamedTuple):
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
    """Returns a recipe as YAML. It trains a new model, or extends the context of the pretrained `model`."""
    model = model and (str(absolute(model)) if Path(model).exists() else model)
    config, tokenizer = model and pretrained_config(model), tokenizer or model
    try:
        samples = sample_corpus(path, Store.of(site).own_folders(site), text_field)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    gpus, has_token_files = gpu_memory(), any(sample.token_bytes for sample in samples)
    if has_token_files and not tokenizer:
        log.warning("Token files do not name their tokenizer. Set data.tokenizer to the one that wrote them.")
    tokenizer = tokenizer or (HUB_TOKENIZER if gpus or has_token_files else "builtin-4k")
    lengths, counts = _estimate_lengths(samples, 2.6 if tokenizer == "builtin-4k" else 4.3)
    if not len(lengths):
        raise UserError(f"{path} holds no text. Check the path, or give --text-field.")
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda text: yaml.safe_dump(
        text, default_style='"', allow_unicode=True, width=math.inf
    ).strip()
    chosen: dict[str, Any] = choose_settings(lengths, counts, gpus)._asdict()
    if config:
        spec = find_tokenizer(Data(tokenizer=tokenizer, sources=[samples[0].source]))[0]
        chosen |= choose_extension(config, lengths, counts, gpus) | {
            "model": model,
            "has_bos": spec.start != spec.eos,
            "pretrained": config,
        }
    return environment.from_string(Path(__file__).with_name("init.yaml.jinja").read_text()).render(
        name=name_for(path if "://" in path else str(absolute(path))),
        sources=[sample.source for sample in samples],
        tokenizer=str(absolute(tokenizer)) if Path(tokenizer).exists() else tokenizer,
        has_token_files=has_token_files,
        machine=f"{len(gpus)} GPU{'s' * (len(gpus) > 1)}" if gpus else "a machine with no GPU",
        tokens=f"{float(f'{lengths @ counts:.2g}'):,.0f}",
        **chosen,
    )


def _estimate_lengths(samples: list[Sample], characters_per_token: float) -> tuple[Array, Array]:
    """Returns the sampled documents' estimated lengths in tokens, and how many documents each represents."""
    pairs = [(length / characters_per_token + 1, sample.scale) for sample in samples for length in sample.lengths]
    for sample in samples:
        if sample.token_bytes:  # token files are not sampled: assume 4-byte ids, and the lengths of web pages
            pairs += [(2.0**bit, sample.token_bytes / 4 / 8 / 2**bit) for bit in range(6, 14)]
    lengths, counts = np.array(pairs).reshape(-1, 2).T
    return lengths, counts


def _floor_power_of_two(value: float) -> int:
    return 1 << max(0, math.floor(math.log2(max(value, 1))))


def choose_settings(lengths: Array, counts: Array, gpus: list[int]) -> Suggestion:
    """Chooses the model size, sequence lengths and batch size. `gpus` has each GPU's memory in bytes."""
    order = np.argsort(lengths)
    running = np.cumsum((lengths * counts)[order])
    tokens = float(running[-1])

    def length_at(share: float) -> float:
        """The length below which documents hold this share of the tokens."""
        return float(lengths[order][np.searchsorted(running, share * tokens)])

    preset = "tiny"
    for name in list(PRESETS)[1:] if gpus else ():
        parameters = ModelConfig.preset(name, 50_277, 8192).parameters
        enough_data = tokens >= (_TOKENS_PER_PARAMETER * parameters if name != "160m" else 10**7)
        preset = name if enough_data and _BYTES_PER_PARAMETER * parameters <= sum(gpus) else preset
    step = min(_floor_power_of_two(tokens / 1000), 2**19) if gpus else min(_floor_power_of_two(tokens / 100), 4096)
    longest = max(8, min(8192 if gpus else 2048, _floor_power_of_two(length_at(0.8)), _floor_power_of_two(tokens / 50)))
    # A document loses half of min_length on average, which should be a small part of it.
    shortest = min(256, max(1, longest // 8), _floor_power_of_two(tokens / counts.sum() / 4))
    step = max(step, longest * (_floor_power_of_two(len(gpus)) if tokens > 10**7 else 1))
    steps = _CPU_TOKENS // step if not gpus and tokens > 3 * _CPU_TOKENS else None
    mixture = _short_row_mixture(lengths, counts, longest, steps * step) if steps else None
    return Suggestion(
        preset=preset,
        mixture=mixture,
        min_length=min(mixture or [shortest]),
        max_length=longest,
        tokens_per_step=step,
        steps=steps,
        holdout=float(f"{min(0.1, max(0.005, 200 / counts.sum())):.1g}"),
    )


def _short_row_mixture(lengths: Array, counts: Array, longest: int, budget: int) -> dict[int, int] | None:
    """The mixture that did best at equal time in benchmarks/layouts.py, if every bucket has tokens to spare."""
    mixture = {longest >> bit: 1 + (bit > 1) for bit in reversed(range(6)) if longest >> bit}
    sizes = lengths.astype(np.int64)
    supply = {length: counts @ (sizes & (-length if length == longest else length)) for length in mixture}
    total = sum(mixture.values())
    supplied = all(supply[length] > 1.4 * budget * weight / total for length, weight in mixture.items())
    return mixture if supplied else None


_MIN_LONG_DOCUMENTS = 20
_EXTENSION_TOKENS = {"cpu": 2**18, "gpu": 2**30}


def choose_extension(config: ModelConfig, lengths: Array, counts: Array, gpus: list[int]) -> dict[str, Any]:
    """Chooses settings that extend the context up to 16 times (4 on a CPU), if enough documents are that long."""
    old = _floor_power_of_two(config.max_length)
    with_positions(config, ModelSettings(), 2 * max(old, config.window or 0))  # refuses a sliding window
    wanted = [old << bit for bit in range(1, 5 if gpus else 3)]
    supplied = [length for length in wanted if counts[lengths > 1.1 * length].sum() >= _MIN_LONG_DOCUMENTS]
    if not supplied:
        raise UserError(
            f"the model has a context of {config.max_length:,} tokens, and this corpus has fewer than "
            f"{_MIN_LONG_DOCUMENTS} documents of {2 * old:,} tokens, the next length. "
            "Add longer documents, such as books or code."
        )
    longest, short = supplied[-1], [max(1, old // 4), max(1, old // 2), old]
    # Two fifths of the tokens stay within the old context, as in ProLong (arXiv 2410.02660).
    mixture = dict.fromkeys(short, 2 * len(supplied) + 2) | dict.fromkeys(supplied, 9) | {longest: 18}
    # With `spread`, the long documents give every bucket an equal share.
    long = lengths > 1.1 * longest
    tokens = (lengths * counts)[long].sum() / len(mixture) * sum(mixture.values()) / max(mixture.values())
    budget = min(tokens, _EXTENSION_TOKENS["gpu" if gpus else "cpu"])
    step = max(longest, min(_floor_power_of_two(budget / 500), 2**21))
    return {
        "min_length": short[0],
        "max_length": longest,
        "tokens_per_step": step,
        "steps": int(budget // step) if tokens > 3 * budget else None,
        "mixture": mixture,
        "small_budget": not gpus,
        "rope_base": int(float(f"{config.base_for(longest):.2g}")),
        "holdout": float(f"{min(0.15, max(0.005, _MIN_LONG_DOCUMENTS / counts[long].sum())):.2g}"),
    }
