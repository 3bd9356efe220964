"""A run's held-out documents, in the tokens of whichever model is scored on them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ddpipe.data.holdout import HeldOut, held_out_documents
from ddpipe.data.tokenizer import load_tokenizer
from ddpipe.errors import UserError
from ddpipe.eval.held_out import score_held_out
from ddpipe.eval.language_model import LanguageModel
from ddpipe.eval.scoring import finite
from ddpipe.model.loss import PADDING
from ddpipe.recipe import Site
from ddpipe.runs import Run, all_runs
from ddpipe.schedule.plan import Plan
from ddpipe.storage import Store

# A batch's logits are all needed, so it is kept small, and a long document is read in pieces.
PIECE = 2048


@dataclass(frozen=True)
class RunText:
    store: Store
    run: Run

    @classmethod
    def find(cls, model: str, run_name: str | None, site: Site) -> "RunText | None":
        """The run named or, failing that, the one in whose folder the model lies."""
        store = Store.of(site)
        if run_name:
            runs = {run.name: run for run in all_runs(store)}
            if run_name not in runs:
                raise UserError(f"{store.address} has no run {run_name!r}. Its runs: {', '.join(runs) or 'none'}.")
            return cls(store, runs[run_name])
        for folder in Path(model).resolve().parents if Path(model).is_dir() else ():
            if folder.parent.name == "runs":
                for holder in (Store(str(folder.parents[1])), store):
                    if run := holder.find(f"runs/{folder.name}/run.json", Run):
                        return cls(holder, run)
        return None

    def documents(self, model: LanguageModel) -> list[HeldOut]:
        recipe, spec = self.run.recipe, Plan.load(self.store, self.run.plan).tokenizer
        found = held_out_documents(self.store, self.run.corpus, recipe.data.holdout, recipe.eval.held_out_tokens)
        if model.tokenizer_id == spec.id or not found:
            return found
        decode = load_tokenizer(self.store, spec).decode
        encoded = model.encode([decode(document.tokens[:-1].tolist()) for document in found])
        return [
            HeldOut(document.source, np.append(ids, model.ends[0]))
            for document, ids in zip(found, encoded, strict=True)
        ]


def held_out_loss(model: LanguageModel, documents: list[HeldOut]) -> dict[str, Any] | None:
    return score_held_out(
        partial(_token_losses, model),
        documents,
        start=(model.start or model.ends)[0],
        decode=model.decode,
        max_length=model.max_length,
        batch_tokens=PIECE,
        device=torch.device("cpu"),
    )


def _token_losses(model: LanguageModel, inputs: Tensor, targets: Tensor) -> Tensor:
    inputs, targets = inputs.to(model.device), targets.to(model.device)
    losses = torch.zeros(inputs.shape, device=model.device)
    length = int((targets != PADDING).sum(1).max())
    cache = model.new_cache(inputs[:, :PIECE], length - PIECE) if length > PIECE else None
    for start in range(0, length, PIECE):
        piece = slice(start, min(length, start + PIECE))
        at = targets[:, piece] != PADDING
        logits = finite(model.read(inputs[:, piece], at, cache))
        losses[:, piece][at] = cross_entropy(logits, targets[:, piece][at], reduction="none")
    return losses
