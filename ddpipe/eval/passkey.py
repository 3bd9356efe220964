"""The passkey probe: five digits hidden at some depth of a text, and asked for at its end."""

from typing import NamedTuple

import numpy as np

from ddpipe.eval.context import doublings
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.eval.scoring import Encoded, fitted
from ddpipe.recipe.ids import make_key

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
SHORTEST = 128
TRIALS = 10
PLAIN_TEXT = "The river runs past the mill. The wheel turns all day. At night the valley is quiet."


class Probe(NamedTuple):
    length: int
    """The number of input tokens."""
    depth: float
    """The fraction of the text that precedes the key."""
    trial: int


def probes(max_length: int, limit: int | None) -> list[Probe]:
    return [
        Probe(length, depth, trial)
        for length in doublings(SHORTEST, max_length)
        for depth in DEPTHS
        for trial in range(TRIALS)[:limit]
    ]


def encode(model: LanguageModel, probe: Probe, text: Ids) -> Encoded:
    """The parts are joined as tokens, so that the length is exact. A text that is too short is repeated."""
    key = 10_000 + make_key("passkey", *probe) % 90_000
    needle, question, answer = model.encode_continuations(
        [f"\nThe pass key is {key}. Remember it.\n", "\nWhat is the pass key? The pass key is", f" {key}"]
    )
    room = max(0, probe.length + 1 - len(model.bos_ids) - len(needle) - len(question) - len(answer))
    filler = text[(make_key("filler", *probe) % len(text) + np.arange(room)) % len(text)]
    before = round(probe.depth * room)
    prompt = model.prompt(np.concatenate([filler[:before], needle, filler[before:], question]))
    return fitted(model, [(prompt, answer)])
