"""Two measures of long context, in which the scored tokens stay the same and only the context before them changes.

A loss by position cannot isolate the context, since late positions are other tokens, from other documents.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddpipe.errors import UserError
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.eval.scoring import Encoded

log = logging.getLogger(__name__)

DOCUMENTS, ENDING, PASSAGE = 32, 256, 64
UNSEEN = 0
"""The distance that stands for a passage with no earlier copy."""

Cases = dict[int, list[Encoded]]
"""For each length, a row for each document. Gains are measured against the first length."""


def doublings(first: int, last: int) -> list[int]:
    return [*(1 << bit for bit in range(last.bit_length()) if first <= 1 << bit < last), last]


def same_endings(model: LanguageModel, documents: Sequence[Ids]) -> Cases:
    """Each document's last tokens, at the end of rows of growing length. All lengths have the same documents."""
    ending = min(ENDING, model.max_length // 4)
    second = sorted(map(len, documents))[-2:][0] if documents else 0  # a standard error needs two documents
    if not (lengths := [length for length in doublings(2 * ending, model.max_length) if length < second]):
        raise UserError(f"context_gain needs documents of over {2 * ending} tokens; give --text, or raise data.holdout")
    if lengths[-1] < model.max_length:
        log.warning(f"Too few documents have over {model.max_length} tokens, so context_gain stops at {lengths[-1]}.")
    documents = [ids for ids in documents if len(ids) > lengths[-1]]
    return {
        length: [_row(model, ids[len(model.bos_ids) - length - 1 : -ending], ids[-ending:]) for ids in documents]
        for length in lengths
    }


def copies(model: LanguageModel, documents: Sequence[Ids]) -> Cases:
    """A passage from each document's middle, with an earlier copy at each distance.

    The gap is filled with the text that follows the passage, and then with the other documents.
    """
    size = min(PASSAGE, model.max_length // 4)
    if not (documents := [ids for ids in documents if len(ids) >= 4 * size]):
        raise UserError(f"copy needs documents of at least {4 * size} tokens; give --text, or raise data.holdout")
    distances = doublings(2 * size, model.max_length - size - len(model.bos_ids))
    cases: Cases = {distance: [] for distance in (UNSEEN, *distances)}
    for number, ids in enumerate(documents):
        middle = len(ids) // 2
        passage, others = ids[middle : middle + size], [*documents[number + 1 :], *documents[:number]]
        between = np.resize(np.concatenate([ids[middle + size :], *others, ids[:middle]]), distances[-1])
        cases[UNSEEN].append(_row(model, between[: distances[0]], passage))
        for distance in distances:
            cases[distance].append(_row(model, np.concatenate([passage, between[: distance - size]]), passage))
    return cases


def _row(model: LanguageModel, context: Ids, scored: Ids) -> Encoded:
    return Encoded([(model.prompt(context), scored.astype(np.int32))], 0, False)


def mean_and_error(values: NDArray[Any]) -> tuple[float, float]:
    return float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def summary(lengths: list[int], losses: NDArray[Any]) -> dict[str, Any]:
    """`losses` is [lengths, documents]. Gains are paired by document, so their errors are far smaller."""
    by_length = {}
    for length, row in zip(lengths, losses, strict=True):
        figures = *mean_and_error(row), *mean_and_error(losses[0] - row), row.tolist()
        by_length[str(length)] = dict(zip(("loss", "stderr", "gain", "gain_stderr", "losses"), figures, strict=True))
    if unseen := by_length.pop(str(UNSEEN), None):
        return {"documents": losses.shape[1], "unseen": unseen["loss"], "by_length": by_length}
    behind = [mean_and_error(row - losses[losses.mean(1).argmin()]) for row in losses]
    enough = next(length for length, (gap, error) in zip(lengths, behind, strict=True) if gap <= 2 * error)
    return {"documents": losses.shape[1], "helps_up_to": enough, "by_length": by_length}
