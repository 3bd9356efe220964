"""Scoring a model on tasks. Every rank takes its share of each task, and rank 0 saves the scores, their means and
their standard errors.
"""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import orjson
import torch

from ddpipe.data.progress import Progress, silent
from ddpipe.errors import UserError
from ddpipe.eval import generation, loading, passkey, scoring
from ddpipe.eval.catalog import MEANS, TASKS, weights
from ddpipe.eval.examples import Example
from ddpipe.eval.held_out import held_out_loss, score_texts, texts_for
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.eval.tasks import Evaluation
from ddpipe.ranks.world import ALONE, World
from ddpipe.runs.run import StoredRun
from ddpipe.store.files import FORMAT, Store

log = logging.getLogger(__name__)
Item = TypeVar("Item")

Result = dict[str, Any]

BATCH_TOKENS = {"cpu": 2**10, "cuda": 2**15}
# Examples that are tokenized and sorted by length together. It bounds the memory that a long task takes.
WINDOW = 4096


def evaluate(evaluation: Evaluation, world: World, progress: Progress = silent) -> Result:
    """Write OUT/examples/TASK.jsonl as each task ends, and last OUT/scores.json, which is returned."""
    device = world.device
    dtype = evaluation.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    model = loading.load(evaluation.model, device, getattr(torch, dtype), evaluation.rope_base)
    model = _with_length(model, evaluation)
    batch_tokens = evaluation.batch_tokens or BATCH_TOKENS[device.type]
    out, first = Store(str(evaluation.out.resolve())), world.rank == 0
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
                scores["held_out"] = _held_out(model, evaluation.text, world, batch_tokens)
                continue
            if ready.task.kind == "passkey":
                text, about["run"] = _filler(model, evaluation.text)
                found = score_passkey(model, text, ready.limit, batch_tokens, progress, world)
            else:
                found = score_examples(model, ready.examples(), batch_tokens, name, progress, world)
        except torch.OutOfMemoryError:
            raise UserError(f"{name} does not fit in memory; lower --micro-batch or --max-length") from None
        scores["tasks"][name] = summary(found) | about
        if ready.task == TASKS.get(name):
            papers[name] = found
        if first:
            out.write(f"examples/{name}.jsonl", b"".join(orjson.dumps(result) + b"\n" for result in found))
    scores["means"] = means(papers)
    if first:
        out.write("scores.json", orjson.dumps(scores, option=orjson.OPT_INDENT_2))
    return scores


def score_examples(
    model: LanguageModel,
    examples: Sequence[Example],
    batch_tokens: int,
    name: str = "",
    progress: Progress = silent,
    world: World = ALONE,
) -> list[Result]:
    """Each example's result, in their order."""

    def work(some: Sequence[Example]) -> Iterator[tuple[int, Result]]:
        if some[0].answers:
            return generation.answer(model, some, batch_tokens)
        return scoring.score(model, scoring.encode(model, some), batch_tokens)

    found = _shared_out(work, examples, name, progress, world)
    return [{"index": one.index, **one.part, **result} for one, result in zip(examples, found, strict=True)]


def score_passkey(
    model: LanguageModel,
    text: Ids,
    limit: int | None,
    batch_tokens: int,
    progress: Progress = silent,
    world: World = ALONE,
) -> list[Result]:
    def work(some: Sequence[passkey.Probe]) -> Iterator[tuple[int, Result]]:
        return scoring.score(model, [passkey.encode(model, probe, text) for probe in some], batch_tokens)

    probes = passkey.probes(model.max_length, limit)
    found = _shared_out(work, probes, "passkey", progress, world)
    return [
        {"index": index, "length": probe.length, "depth": probe.depth, **result}
        for index, (probe, result) in enumerate(zip(probes, found, strict=True))
    ]


def _shared_out(
    work: Callable[[Sequence[Item]], Iterator[tuple[int, Result]]],
    items: Sequence[Item],
    name: str,
    progress: Progress,
    world: World,
) -> list[Result]:
    own = range(world.rank, len(items), world.size)
    found = []
    for start in range(0, len(own), WINDOW):
        window = own[start : start + WINDOW]
        for index, result in work([items[number] for number in window]):
            found.append((window[index], result))
            progress(name, len(found) * len(items) // len(own), len(items))  # rank 0's share stands for the whole
    return [result for _, result in sorted(itertools.chain(*world.gather(found)), key=lambda pair: pair[0])]


def _with_length(model: LanguageModel, evaluation: Evaluation) -> LanguageModel:
    length = evaluation.max_length or model.max_length
    if length > model.max_length and not evaluation.rope_base:
        raise UserError(
            f"--max-length {length} is beyond the {model.max_length} tokens of {evaluation.model}. "
            "To stretch a model with rotary positions, give --rope-base too."
        )
    return replace(model, max_length=length)


def _held_out(model: LanguageModel, text: StoredRun | None, world: World, piece: int) -> Result:
    if not text:
        raise UserError("held_out needs a run's documents: give --run NAME, or other tasks with --tasks")
    if record := score_texts(texts_for(model, text), lambda documents: held_out_loss(model, documents, world, piece)):
        return record | {"run": text.run.name}
    raise UserError(f"the run {text.run.name} holds out no document; raise data.holdout in its recipe")


def _filler(model: LanguageModel, text: StoredRun | None) -> tuple[Ids, str | None]:
    """The text to hide a passkey in, and the run that it is from."""
    if text and (documents := texts_for(model, text).held_out):
        gap = model.encode_continuations(["\n\n"])[0]
        pieces = [piece for document in documents for piece in (document.tokens[:-1], gap)]
        return np.concatenate(pieces, dtype=np.int32, casting="unsafe"), text.run.name
    log.warning("With no held-out text (--run NAME), the passkey lies in a few repeated sentences")
    return model.encode_continuations([f" {passkey.PLAIN_TEXT}"])[0], None


Results = Sequence[Mapping[str, Any]]
PART_KEYS = ("gold_position", "length", "depth")


def summary(results: Results) -> dict[str, Any]:
    """A task's score, with that of each of its parts if it has any."""
    parts = defaultdict(list)
    for result in results:
        parts[tuple((key, result[key]) for key in PART_KEYS if key in result)].append(result)
    if () in parts:
        return _figures(results)
    return _figures(results) | {"parts": [dict(part) | _figures(some) for part, some in parts.items()]}


def means(results: Mapping[str, Results]) -> dict[str, dict[str, float]]:
    """Those of the paper's means whose tasks were all scored."""
    return {
        name: _mean([(weight, results[task], _family(task)) for task, weight in weights(name).items()])
        for name in MEANS
        if weights(name).keys() <= results.keys()
    }


def _family(task: str) -> str:
    """MDQA's tasks ask the same questions, so they err together."""
    return "mdqa" if TASKS[task].kind == "mdqa" else task


def _figures(results: Results) -> dict[str, Any]:
    truncated = sum(result["truncated"] for result in results)
    return _mean([(1.0, results, "")]) | {"examples": len(results), "truncated": truncated}


def _mean(tasks: Sequence[tuple[float, Results, str]]) -> dict[str, float]:
    """A weighted mean of scores. Questions, not examples, count as independent draws.

    That matters where a question is asked at several gold positions. Elsewhere the error of one task
    is the usual sqrt(p (1 - p) / (n - 1)).
    """
    total = 0.0
    deviations: dict[tuple[str, int], float] = defaultdict(float)
    for weight, results, family in tasks:
        score = sum(result["correct"] for result in results) / len(results)
        total += weight * score
        questions = len({result["index"] for result in results})
        scale = weight / len(results) * math.sqrt(questions / max(1, questions - 1))
        for result in results:
            deviations[family, result["index"]] += scale * (result["correct"] - score)
    return {"score": min(total, 1.0), "stderr": math.hypot(*deviations.values())}
