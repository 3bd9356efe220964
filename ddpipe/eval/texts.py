"""Provides the documents that a model is scored on, in its tokens: a run's held-out documents, or those of any
files."""

import heapq
import logging
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ddpipe.data.listing import list_source
from ddpipe.data.readers import read
from ddpipe.data.tokenizer import load_tokenizer
from ddpipe.errors import UserError
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.layout.holdout import HeldOut, held_out_documents, long_documents, validation_documents
from ddpipe.recipe.data import Source
from ddpipe.recipe.ids import content_id
from ddpipe.runs.run import Run, StoredRun
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

Text = StoredRun | Source
SAMPLE_DOCUMENTS, SAMPLE_TOKENS = 4096, 2**20
"""The most documents and tokens that are scored from files."""


class Texts(NamedTuple):
    held_out: list[HeldOut]
    validation: list[HeldOut]
    """Each set is a source."""


def run_texts(store: Store, run: Run) -> Texts:
    size = run.recipe.eval.held_out_tokens, run.held_out_length
    validation = validation_documents(store, run.validation, *size) if run.validation else []
    return Texts(held_out_documents(store, run.corpus, run.recipe.data.holdout, *size), validation)


def run_name(text: Text) -> str | None:
    return text.run.name if isinstance(text, StoredRun) else None


def sample(model: LanguageModel, text: Text) -> Texts:
    """Documents are chosen by their content, so that all models get the same."""
    if isinstance(text, StoredRun):
        return Texts(*(_in_tokens_of(model, text, documents) for documents in run_texts(*text)))
    chosen = heapq.nsmallest(SAMPLE_DOCUMENTS, read_texts(text), key=_hash)
    # By characters, about four to a token, of which a long document counts only so many.
    count = np.searchsorted(np.cumsum([min(len(document), 2**15) for document in chosen]), 4 * SAMPLE_TOKENS) + 1
    return Texts([_document(model, text.name, ids) for ids in model.encode(chosen[:count])], [])


def longest(model: LanguageModel, text: Text, count: int) -> list[Ids]:
    """Returns documents that fill the model's context, or else the longest that there are, without their EOS."""
    if isinstance(text, Source):
        return list(
            model.encode(heapq.nlargest(count, read_texts(text), key=lambda document: (len(document), _hash(document))))
        )
    found = long_documents(text.store, text.run.corpus, text.run.recipe.data.holdout, model.max_length + 1, count)
    return [document.tokens[:-1] for document in _in_tokens_of(model, text, found)]


def _in_tokens_of(model: LanguageModel, text: StoredRun, found: list[HeldOut]) -> list[HeldOut]:
    spec = Plan.load(text.store, text.run.plan).tokenizer
    if model.tokenizer_id == spec.id or not found:
        return found
    decode = load_tokenizer(text.store, spec).decode
    texts, chats = (
        [document for document in found if (document.loss_mask is None) == plain] for plain in (True, False)
    )
    # Conversations are stored with their template's tokens, which only a model with the same vocabulary can read.
    if any(model.decode(chat.tokens.tolist()) != decode(chat.tokens) for chat in chats[:8]):
        log.warning(
            f"The model has another tokenizer than {text.run.name}, so that run's conversations are not scored."
        )
        chats = []
    encoded = model.encode([decode(document.tokens[:-1].tolist()) for document in texts]) if texts else []
    return [*(_document(model, document.source, ids) for document, ids in zip(texts, encoded, strict=True)), *chats]


def _document(model: LanguageModel, source: str, ids: Ids) -> HeldOut:
    return HeldOut(source, np.append(ids, model.ends[0]))


def _hash(text: str) -> str:
    return content_id(text.encode(errors="replace"))


def read_texts(source: Source) -> Iterator[str]:
    good = bad = 0
    for part in list_source(source)[0]:
        with closing(read(part, source, None)) as records:
            for _, record in records:
                if isinstance(record, str) and record.strip():
                    good += 1
                    yield record
                else:
                    bad += 1
    if not good:
        raise UserError(
            f"--text {source.path} holds no text. Records need a field `text`, and token files are not read."
        )
    if bad:
        log.warning(f"{source.path}: {bad:,} records are empty or cannot be read. `ddpipe prepare` would list them.")
