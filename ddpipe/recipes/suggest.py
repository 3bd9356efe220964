"""`ddpipe init`: the only place where settings follow the corpus and the machine."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
import orjson
from pydantic import ValidationError

from ddpipe.data.arrow import Array
from ddpipe.errors import UserError
from ddpipe.model.config import PRESETS, ModelConfig
from ddpipe.ranks.launch import gpu_memory
from ddpipe.recipe import Site
from ddpipe.recipe.data import HUB_TOKENIZER, name_for
from ddpipe.recipe.values import absolute, explain
from ddpipe.recipes.survey import Survey, survey
from ddpipe.storage import Store

log = logging.getLogger(__name__)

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


def suggest_recipe(path: str, site: Site, tokenizer: str | None, text_field: str | None) -> str:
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
    environment.filters["quoted"] = lambda text: orjson.dumps(text).decode()  # JSON is YAML
    return environment.from_string(Path(__file__).with_name("init.yaml.jinja").read_text()).render(
        name=name_for(path if "://" in path else str(absolute(path))),
        sources=[own.source for own in surveys],
        tokenizer=str(absolute(tokenizer)) if Path(tokenizer).exists() else tokenizer,
        imported=imported,
        machine=f"{len(gpus)} GPU{'s' * (len(gpus) > 1)}" if gpus else "a machine with no GPU",
        tokens=f"{float(f'{lengths @ counts:.2g}'):,.0f}",
        **choose(lengths, counts, gpus)._asdict(),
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
    return Choice(
        preset=preset,
        min_length=shortest,
        max_length=longest,
        tokens_per_step=step,
        steps=_CPU_TOKENS // step if not gpus and tokens > 3 * _CPU_TOKENS else None,
        holdout=float(f"{min(0.1, max(0.005, 200 / counts.sum())):.1g}"),
    )
