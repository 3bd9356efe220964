"""`ddpipe init`: samples a corpus and writes a recipe for it."""

import logging
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import yaml
from pydantic import TypeAdapter, ValidationError

from ddpipe.data.progress import Progress, silent
from ddpipe.data.tokenizer import Tokenizer, TokenizerSpec, find_tokenizer
from ddpipe.errors import UserError, printable
from ddpipe.jobs.cleaning import MAX_REPETITION, suggest_cleaning
from ddpipe.jobs.corpus_estimate import Documents
from ddpipe.jobs.sampling import corpus_address, sample_corpus
from ddpipe.jobs.sizing import Budget, Machine, Suggestion, for_new_model, for_pretrained_model
from ddpipe.model.config import ModelConfig
from ddpipe.model.context_length import base_for, context_length, scaling_for
from ddpipe.model.transformers_lm.config import need_transformers
from ddpipe.ranks.launch import gpu_memory
from ddpipe.recipe import Site
from ddpipe.recipe.data import HUB_TOKENIZER, Data, Source, name_for, short_name_for
from ddpipe.recipe.files import recipe_of
from ddpipe.recipe.values import Count, Length, absolute, explain
from ddpipe.report.numbers import duration, short
from ddpipe.runs.models import pretrained_config
from ddpipe.runs.tokenizers import chat_template_of
from ddpipe.store.files import Store
from ddpipe.train.gpus import GPUS, gpu_named
from ddpipe.train.launch import time_steps

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN, _HUB_VOCABULARY = 4.3, 50_277
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(s|m|min|h|d)")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_LONGROPE = {"rope_type": "longrope", "attention_factor": 1.02}
"""The attention factor applies to short texts too. Its default, 1.09 for Pythia-70m, costs them 0.02 nats."""
_CALIBRATIONS, _SPEED_TOLERANCE = 3, 1.6


class Wishes(NamedTuple):
    """The flags that size the recipe."""

    budget: str | None = None
    gpus: int | None = None
    gpu: str | None = None
    length: str | None = None


def parse_budget(text: str | None) -> Budget:
    """A small `m` is minutes, and a capital one millions of tokens."""
    if text is None:
        return Budget()
    if (time := _DURATION.fullmatch(text.strip())) and float(time[1]):
        return Budget(seconds=float(time[1]) * _SECONDS[time[2]])
    with suppress(ValidationError):
        if (tokens := TypeAdapter(Count).validate_python(text)) >= 1000:
            return Budget(tokens=tokens)
    raise UserError(
        f"--budget {text[:40]}: give a training time, such as 90s, 30m or 12h, or a count of at least 1,000 tokens, "
        "such as 50M or 10B"
    )


def _parse_length(text: str | None) -> int | None:
    try:
        return None if text is None else TypeAdapter(Length).validate_python(text)
    except ValidationError as error:
        raise UserError(f"--length: {explain(error)}") from None


def _machine(wishes: Wishes) -> Machine:
    """This machine's GPUs are estimated as H100s with their own memory, until their steps have been timed."""
    if wishes.gpus or wishes.gpu:
        return Machine(wishes.gpus or 1, gpu_named(wishes.gpu or "h100"))
    sizes = gpu_memory()
    return Machine(len(sizes), GPUS["h100"]._replace(name="GPU", memory=min(sizes)) if sizes else None)


def suggest_recipe(
    path: str,
    site: Site,
    tokenizer: str | None,
    text_field: str | list[str] | None,
    model: str | None = None,
    wishes: Wishes = Wishes(),  # noqa: B008
    progress: Progress = silent,
) -> str:
    """Returns a recipe as YAML. It trains a new model, or extends or adapts the pretrained `model`."""
    budget, length, machine = parse_budget(wishes.budget), _parse_length(wishes.length), _machine(wishes)
    model = model and (str(absolute(model)) if Path(model).exists() else model)
    pretrained, tokenizer = pretrained_config(model) if model else None, tokenizer or model
    if pretrained and pretrained.transformers:
        need_transformers(str(model))  # for its size
    try:
        samples = sample_corpus(path, Store.of(site).own_folders(site), text_field)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    has_token_files = any(sample.token_bytes for sample in samples)
    if has_token_files and not tokenizer:
        log.warning("Token files do not name their tokenizer. Set data.tokenizer to the one that wrote them.")
    if any(sample.source.messages_field for sample in samples):
        if tokenizer:
            chat_template_of(tokenizer, site)
        else:
            log.warning("Conversations need a chat template. Set data.tokenizer to one that has it, or give --from.")
    tokenizer = tokenizer or (HUB_TOKENIZER if machine.gpu or has_token_files else "builtin-4k")
    spec, count_tokens = _token_counter(tokenizer, samples[0].source, download=bool(model))
    if not len((documents := Documents.of(samples, count_tokens)).lengths):
        raise UserError(f"{path} holds no text. Check the path, or give --text-field.")

    def suggest(machine: Machine) -> Suggestion:
        if pretrained:
            return for_pretrained_model(documents, pretrained, machine, budget, length)
        return for_new_model(documents, spec.vocab_size if spec else _HUB_VOCABULARY, machine, budget, length)

    def render(choice: Suggestion) -> str:
        rope = _new_rope(pretrained, choice.span, bool(choice.distill)) if pretrained else None
        return _template().render(
            name=_recipe_name(path, model, choice.span if rope else None),
            sources=[sample.source for sample in samples],
            folder=len(samples) > 1 and corpus_address(path),
            tokenizer=str(absolute(tokenizer)) if Path(tokenizer).exists() else tokenizer,
            has_token_files=has_token_files,
            has_bos=bool(pretrained and spec and spec.start != spec.eos),
            model=model,
            context=pretrained and context_length(pretrained),
            rope=rope,
            machine=machine,
            mixture=dict(zip(choice.lengths, choice.shares, strict=True)),
            corpus_tokens=documents.tokens,
            choice=choice,
            cleaning=cleaning,
            max_repetition=MAX_REPETITION,
        )

    excerpts = [excerpt for sample in samples for excerpt in sample.excerpts]
    characters_per_token = sum(map(len, excerpts)) / max(1, count_tokens(excerpts))
    cleaning = suggest_cleaning(samples, suggest(machine).lengths[-1] * characters_per_token)
    documents = Documents.of(cleaning.samples, count_tokens)
    if budget.seconds and not (wishes.gpus or wishes.gpu):
        choice, machine = _calibrated(suggest, render, machine, budget.seconds, site, progress)
    else:
        choice = suggest(machine)
    _report(choice, machine, budget)
    return render(choice)


def _recipe_name(corpus: str, model: str | None, new_context: int | None) -> str:
    """Such as `books`, `books-pythia-70m` or `books-pythia-70m-8192`. A model is judged against the last one of its
    name, so one that is trained anew, adapted or extended needs a name of its own."""
    name = short_name_for(corpus_address(corpus))
    if not model:
        return name
    return f"{name[:30]}-{name_for(model)[:40]}" + f"-{new_context}" * bool(new_context)


def _new_rope(model: ModelConfig, length: int, distills: bool) -> dict[str, Any] | None:
    """The two ways to cover `length`, if the model's context is shorter."""
    if length <= context_length(model) or not model.rope_base:
        return None
    values = scaling_for(model, length) | (_LONGROPE if distills and not model.rope_scaling else {})
    scaling = yaml.safe_dump(values, default_flow_style=True, sort_keys=False, width=math.inf)
    return {"base": base_for(model, length), "scaling": scaling.strip()}


def _calibrated(
    suggest: Callable[[Machine], Suggestion],
    render: Callable[[Suggestion], str],
    machine: Machine,
    seconds: float,
    site: Site,
    progress: Progress,
) -> tuple[Suggestion, Machine]:
    """Times the suggestion's own steps. It is made again if the machine's speed is far from what it assumed."""
    choice = suggest(machine)
    for attempt in range(1, _CALIBRATIONS + 1):
        log.info(f"Timing steps of a model of {choice.model.parameters:,} parameters, to meet the budget.")
        work, assumed = choice.work, machine.speed
        timed = time_steps(recipe_of(yaml.safe_load(render(choice))), work, site, progress)
        measured = sum(steps * timed["seconds"][length] for length, steps in work.steps.items())
        machine = replace(machine, speed=assumed * machine.seconds(work) / measured)
        choice, other = choice.for_seconds(seconds, machine), suggest(machine)
        far_off = max(machine.speed / assumed, assumed / machine.speed) > _SPEED_TOLERANCE
        # A run that has become longer or shorter may no longer be compiled as the timed one was.
        compiling = {one.repays_compiling(timed["precision"], timed["ranks"]) for one in (work, choice.work)}
        resized = other.model != choice.model or other.tokens_per_step != choice.tokens_per_step
        if (other.lengths, other.natural) != (choice.lengths, choice.natural) or (far_off and resized):
            choice = other
        elif machine.gpu or len(compiling) == 1 or attempt == _CALIBRATIONS:
            break
    return choice, machine


def _report(choice: Suggestion, machine: Machine, budget: Budget) -> None:
    time = duration(machine.seconds(choice.work))
    if choice.tokens >= choice.supply and (budget.seconds or (budget.tokens or 0) > choice.supply):
        log.warning(
            f"The corpus is too small for this budget: it gives about {short(choice.supply)} tokens"
            + f", which take about {time}" * bool(budget.seconds)
            + ". The recipe trains on them once. Add text, or set schedule.max_repeats."
        )
    elif machine.gpu or budget.seconds:
        adapted = " with LoRA" * bool(choice.lora_rank)
        size = f"{short(choice.model.parameters)} parameters{adapted} on {short(choice.tokens)} tokens"
        log.info(f"The recipe trains {size}, in an estimated {time}. Compiling, saving and scoring are not counted.")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["quoted"] = lambda text: printable(
        yaml.safe_dump(text, default_style='"', default_flow_style=True, allow_unicode=True, width=math.inf).strip()
    )
    environment.filters["rounded"] = lambda number: int(float(f"{number:.2g}"))
    return environment.from_string(Path(__file__).with_name("init.yaml.jinja").read_text())


def _token_counter(
    tokenizer: str, source: Source, download: bool
) -> tuple[TokenizerSpec | None, Callable[[list[str]], float]]:
    """Without `download`, an average stands in for a tokenizer on the hub, so that `init` needs no network."""
    if not (download or tokenizer == "builtin-4k" or Path(tokenizer).exists()):
        return None, lambda texts: sum(len(text.encode(errors="replace")) for text in texts) / _BYTES_PER_TOKEN
    spec, data = find_tokenizer(Data(tokenizer=tokenizer, sources=[source]))
    encode = Tokenizer(data).encode
    return spec, lambda texts: sum(map(len, encode([text.encode(errors="replace").decode() for text in texts])))
