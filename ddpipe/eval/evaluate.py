"""Evaluates a model on tasks.

Every rank scores its share of each task. Rank 0 saves the scores, their means and their standard errors.
"""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import orjson
import torch

from ddpipe.data.progress import Progress, silent
from ddpipe.errors import UserError
from ddpipe.eval import context, generation, loading, passkey, ruler, scoring, texts
from ddpipe.eval.catalog import MEANS, TASKS, weights
from ddpipe.eval.examples import Example
from ddpipe.eval.held_out import held_out_loss, score_texts
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.eval.precision import load_in_best_dtype
from ddpipe.eval.tasks import Evaluation
from ddpipe.ranks.world import ALONE, World
from ddpipe.store.files import FORMAT, Store

log = logging.getLogger(__name__)
Item = TypeVar("Item")

Result = dict[str, Any]

BATCH_TOKENS = {"cpu": 2**10, "cuda": 2**15}
# Examples that are tokenized and sorted by length together. It bounds the memory that a long task takes.
WINDOW = 4096


def evaluate(evaluation: Evaluation, world: World, progress: Progress = silent) -> Result:
    """Writes OUT/examples/TASK.jsonl as each task ends. Finally writes OUT/scores.json, and returns its content."""
    device = world.device
    positions = evaluation.rope_base, evaluation.rope_scaling

    def load(device: torch.device, dtype: torch.dtype) -> LanguageModel:
        return loading.load(evaluation.model, device, dtype, *positions, evaluation.max_length)

    dtype = evaluation.dtype and getattr(torch, evaluation.dtype)
    model, dtype = (load(device, dtype), dtype) if dtype else load_in_best_dtype(load, world)
    model = _with_length(model, evaluation)
    if spec := evaluation.markers:
        model = replace(model, bos_ids=model.bos_ids if spec.bos is None else [spec.bos], ends=[spec.eos])
    batch_tokens = evaluation.batch_tokens or BATCH_TOKENS[device.type]
    out, first = Store(str(evaluation.out.resolve())), world.rank == 0
    if first:
        out.delete("scores.json")  # it must never describe another evaluation's examples

    scores: Result = {"format": FORMAT, "model": evaluation.model, "dtype": str(dtype).removeprefix("torch.")}
    scores |= {"max_length": model.max_length, "rope_base": positions[0], "rope_scaling": positions[1], "tasks": {}}
    papers = {}
    for ready in evaluation.tasks:
        name = ready.task.name
        about: Result = {"shots": ready.shots, "verified": ready.verified}
        try:
            if ready.task.kind == "held-out":
                progress(name, 0, 1)
                scores["held_out"] = _held_out(model, evaluation.text, world, batch_tokens)
                progress(name, 1, 1)
                continue
            if ready.task.kind in ("context-gain", "copy"):
                scores[name] = score_by_length(model, name, evaluation.text, ready.limit, batch_tokens, progress, world)
                continue
            if ready.task.kind == "ruler":
                text, about["run"] = _filler(model, evaluation.text)
                found = score_ruler(model, text, ready.limit, batch_tokens, progress, world)
            elif ready.task.kind == "passkey":
                text, about["run"] = _filler(model, evaluation.text)
                found = score_passkey(model, text, ready.limit, batch_tokens, progress, world)
            else:
                found = score_examples(model, ready.examples(), batch_tokens, name, progress, world)
        except (MemoryError, RuntimeError) as error:
            # On a CPU, torch's allocator raises a plain RuntimeError.
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
            raise UserError(f"{name} does not fit in memory; lower --micro-batch, --max-length or --limit") from None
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
    """Returns each example's result, in the examples' order."""

    def work(some: Sequence[Example]) -> Iterator[tuple[int, Result]]:
        if some[0].answers:
            return generation.answer(model, some, batch_tokens)
        return scoring.score(model, scoring.encode(model, some), batch_tokens)

    found = _distribute(work, examples, name, progress, world)
    return [{"index": one.index, **one.part, **result} for one, result in zip(examples, found, strict=True)]


def score_passkey(
    model: LanguageModel,
    text: Ids,
    limit: int | None,
    batch_tokens: int,
    progress: Progress = silent,
    world: World = ALONE,
) -> list[Result]:
    probes = passkey.probes(model.max_length, limit)
    return _score_probes(
        model, "passkey", probes, partial(passkey.encode, model, text=text), batch_tokens, progress, world
    )


def score_ruler(
    model: LanguageModel,
    text: Ids,
    limit: int | None,
    batch_tokens: int,
    progress: Progress = silent,
    world: World = ALONE,
) -> list[Result]:
    probes = ruler.probes(model.max_length, limit)
    return _score_probes(model, "ruler", probes, partial(ruler.encode, model, text=text), batch_tokens, progress, world)


def _score_probes(
    model: LanguageModel,
    name: str,
    probes: Sequence[Any],
    encode: Callable[[Any], scoring.Encoded],
    batch_tokens: int,
    progress: Progress,
    world: World,
) -> list[Result]:
    def work(some: Sequence[Any]) -> Iterator[tuple[int, Result]]:
        encoded = list(map(encode, some))
        for index, result in scoring.score(model, encoded, batch_tokens):
            yield index, result | {"log_probability": -result["loss"] * len(encoded[index].pairs[0][1])}

    found = _distribute(work, probes, name, progress, world)
    return [{"index": index, **probes[index]._asdict(), **result} for index, result in enumerate(found)]


def score_by_length(
    model: LanguageModel,
    name: str,
    text: texts.Text | None,
    limit: int | None,
    batch_tokens: int,
    progress: Progress = silent,
    world: World = ALONE,
) -> Result:
    """Scores the task `context_gain` or `copy`."""
    if not text:
        raise UserError(f"{name} needs documents: give --text PATH, or --run NAME")
    documents = texts.longest(model, text, limit or context.DOCUMENTS)
    cases = (context.same_endings if name == "context_gain" else context.copies)(model, documents)
    rows = [row for at_length in cases.values() for row in at_length]
    found = _distribute(lambda some: scoring.score(model, some, batch_tokens), rows, name, progress, world)
    return context.summary(list(cases), np.reshape([result["loss"] for result in found], (len(cases), -1)))


def _distribute(
    work: Callable[[Sequence[Item]], Iterator[tuple[int, Result]]],
    items: Sequence[Item],
    name: str,
    progress: Progress,
    world: World,
) -> list[Result]:
    """Divides the items among the ranks, and returns all the results in order on every rank."""
    assigned = range(world.rank, len(items), world.size)
    found = []
    for start in range(0, len(assigned), WINDOW):
        window = assigned[start : start + WINDOW]
        for index, result in work([items[number] for number in window]):
            found.append((window[index], result))
            progress(name, len(found) * len(items) // len(assigned), len(items))  # extrapolated from rank 0's share
    return [result for _, result in sorted(itertools.chain(*world.all_gather(found)), key=lambda pair: pair[0])]


def _with_length(model: LanguageModel, evaluation: Evaluation) -> LanguageModel:
    length = evaluation.max_length or model.max_length
    if length > model.max_length and not evaluation.rope_base and evaluation.rope_scaling is None:
        raise UserError(
            f"--max-length {length} is beyond the {model.max_length} tokens of {evaluation.model}. "
            "To extend a model that uses RoPE, also give --rope-base or --rope-scaling."
        )
    return replace(model, max_length=length)


def _held_out(model: LanguageModel, text: texts.Text | None, world: World, max_local_length: int) -> Result:
    if not text:
        raise UserError("held_out needs documents: give --text PATH or --run NAME, or other tasks with --tasks")
    score = partial(held_out_loss, model, world=world, max_local_length=max_local_length)
    if record := score_texts(texts.sample(model, text), score):
        return record | {"run": texts.run_name(text)}
    raise UserError(f"the run {texts.run_name(text)} holds out no document; raise data.holdout in its recipe")


def _filler(model: LanguageModel, text: texts.Text | None) -> tuple[Ids, str | None]:
    """The haystack text to hide needles in, and the run that it is from."""
    if text and (documents := texts.sample(model, text).held_out):
        gap = model.encode_continuations(["\n\n"])[0]
        pieces = [piece for document in documents for piece in (document.tokens[:-1], gap)]
        return np.concatenate(pieces, dtype=np.int32, casting="unsafe"), texts.run_name(text)
    log.warning("There is no text (--text PATH or --run NAME), so the needles are hidden in a few repeated sentences.")
    return model.encode_continuations([f" {passkey.PLAIN_TEXT}"])[0], None


Results = Sequence[Mapping[str, Any]]
PART_KEYS = ("gold_position", "task", "length", "depth")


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
    """Tasks of one family have correlated errors. MDQA's tasks are one, since they ask the same questions."""
    return "mdqa" if TASKS[task].kind == "mdqa" else task


def _figures(results: Results) -> dict[str, Any]:
    truncated = sum(result["truncated"] for result in results)
    figures = _mean([(1.0, results, "")]) | {"examples": len(results), "truncated": truncated}
    if "log_probability" in results[0]:
        mean, error = context.mean_and_error(np.array([result["log_probability"] for result in results]))
        figures |= {"log_probability": mean, "log_probability_stderr": error}
    return figures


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
