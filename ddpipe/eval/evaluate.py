"""Scoring a model on tasks. Every rank takes its share of each task, and rank 0 saves the results."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import orjson
import torch

from ddpipe.errors import UserError
from ddpipe.eval import generation, loading, passkey, results, scoring
from ddpipe.eval.catalog import TASKS
from ddpipe.eval.examples import Example
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.eval.ranks import gathered, rank_and_count
from ddpipe.eval.run_text import RunText, held_out_loss
from ddpipe.eval.tasks import ReadyTask
from ddpipe.progress import Progress, silent
from ddpipe.storage import FORMAT, Store

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = dict[str, Any]

BATCH_TOKENS = {"cpu": 2**10, "cuda": 2**15}
# Examples that are tokenized and sorted by length together. It bounds the memory that a long task takes.
WINDOW = 4096


@dataclass(frozen=True)
class Evaluation:
    model: str
    tasks: list[ReadyTask]
    out: Path
    text: RunText | None = None
    dtype: str | None = None
    max_length: int | None = None
    rope_base: float | None = None
    batch_tokens: int | None = None


def evaluate(evaluation: Evaluation, device: torch.device, progress: Progress = silent) -> Result:
    """Write OUT/examples/TASK.jsonl as each task ends, and last OUT/scores.json, which is returned."""
    dtype = evaluation.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    model = loading.load(evaluation.model, device, getattr(torch, dtype), evaluation.rope_base)
    model = _with_length(model, evaluation)
    batch_tokens = evaluation.batch_tokens or BATCH_TOKENS[device.type]
    out, first = Store(str(evaluation.out.resolve())), rank_and_count()[0] == 0
    if first:
        out.delete("scores.json")  # it must never describe another evaluation's examples

    scores: Result = {"format": FORMAT, "model": evaluation.model, "dtype": dtype}
    scores |= {"max_length": model.max_length, "rope_base": evaluation.rope_base, "tasks": {}}
    papers = {}
    for ready in evaluation.tasks:
        name = ready.task.name
        about: Result = {"shots": ready.shots, "verified": ready.verified}
        try:
            if ready.task.kind == "held-out":
                scores["held_out"] = _held_out(model, evaluation.text)
                continue
            if ready.task.kind == "passkey":
                text, about["run"] = _filler(model, evaluation.text)
                found = score_passkey(model, text, ready.limit, batch_tokens, progress)
            else:
                found = score_examples(model, ready.examples(), batch_tokens, name, progress)
        except torch.OutOfMemoryError:
            raise UserError(f"{name} does not fit in memory; lower --micro-batch or --max-length") from None
        scores["tasks"][name] = results.summary(found) | about
        if ready.task == TASKS.get(name):
            papers[name] = found
        if first:
            out.write(f"examples/{name}.jsonl", b"".join(orjson.dumps(result) + b"\n" for result in found))
    scores["means"] = results.means(papers)
    if first:
        out.write("scores.json", orjson.dumps(scores, option=orjson.OPT_INDENT_2))
    return scores


def score_examples(
    model: LanguageModel, examples: Sequence[Example], batch_tokens: int, name: str = "", progress: Progress = silent
) -> list[Result]:
    """Each example's result, in their order."""

    def work(some: Sequence[Example]) -> Iterator[tuple[int, Result]]:
        if some[0].answers:
            return generation.answer(model, some, batch_tokens)
        return scoring.score(model, scoring.encode(model, some), batch_tokens)

    found = _shared_out(work, examples, name, progress)
    return [{"index": one.index, **one.part, **result} for one, result in zip(examples, found, strict=True)]


def score_passkey(
    model: LanguageModel, text: Ids, limit: int | None, batch_tokens: int, progress: Progress = silent
) -> list[Result]:
    def work(some: Sequence[passkey.Probe]) -> Iterator[tuple[int, Result]]:
        return scoring.score(model, [passkey.encode(model, probe, text) for probe in some], batch_tokens)

    probes = passkey.probes(model.max_length, limit)
    found = _shared_out(work, probes, "passkey", progress)
    return [
        {"index": index, "length": probe.length, "depth": probe.depth, **result}
        for index, (probe, result) in enumerate(zip(probes, found, strict=True))
    ]


def _shared_out(
    work: Callable[[Sequence[Item]], Iterator[tuple[int, Result]]], items: Sequence[Item], name: str, progress: Progress
) -> list[Result]:
    rank, ranks = rank_and_count()
    own = range(rank, len(items), ranks)
    found = []
    for start in range(0, len(own), WINDOW):
        window = own[start : start + WINDOW]
        for place, result in work([items[number] for number in window]):
            found.append((window[place], result))
            if not rank:  # its share of the work stands for the whole
                progress(name, len(found) * len(items) // len(own), len(items))
    return [result for _, result in sorted(gathered(found), key=lambda pair: pair[0])]


def _with_length(model: LanguageModel, evaluation: Evaluation) -> LanguageModel:
    length = evaluation.max_length or model.max_length
    if length > model.max_length and not evaluation.rope_base:
        raise UserError(
            f"--max-length {length} is beyond the {model.max_length} tokens of {evaluation.model}. "
            "To stretch a model with rotary positions, give --rope-base too."
        )
    return replace(model, max_length=length)


def _held_out(model: LanguageModel, text: RunText | None) -> Result:
    if not text:
        raise UserError("held_out needs a run's documents: give --run NAME, or other tasks with --tasks")
    if record := held_out_loss(model, text.documents(model)):
        return record | {"run": text.run.name}
    raise UserError(f"the run {text.run.name} holds out no document; raise data.holdout in its recipe")


def _filler(model: LanguageModel, text: RunText | None) -> tuple[Ids, str | None]:
    """The text to hide a passkey in, and the run that it is from."""
    if text and (documents := text.documents(model)):
        gap = model.encode_continuations(["\n\n"])[0]
        pieces = [piece for document in documents for piece in (document.tokens[:-1], gap)]
        return np.concatenate(pieces, dtype=np.int32, casting="unsafe"), text.run.name
    if not rank_and_count()[0]:
        log.warning("With no held-out text (--run NAME), the passkey lies in a few repeated sentences")
    return model.encode_continuations([f" {passkey.PLAIN_TEXT}"])[0], None
