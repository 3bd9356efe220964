"""Scores a new model and the one that it would replace on the same text, and the earlier one on the new files."""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddpipe.data.progress import Progress
from ddpipe.data.shard import loss_mask_at, read_columns, read_document, read_documents, read_turns
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec, load_tokenizer
from ddpipe.eval.checkpoint_scorer import Scorer, checkpoint_scorer
from ddpipe.eval.held_out import with_targets
from ddpipe.eval.texts import run_texts
from ddpipe.layout.holdout import HeldOut, validation_documents
from ddpipe.ranks.world import World
from ddpipe.recipe import Site
from ddpipe.runs.manifest import Manifest
from ddpipe.runs.models import longest_trained
from ddpipe.runs.run import Run
from ddpipe.runs.verdicts import FileLoss
from ddpipe.store.arrow import Array
from ddpipe.store.files import DamagedError, Store

log = logging.getLogger(__name__)

MOST_SHARDS, MOST_FILES, FILE_DOCUMENTS, FILE_LENGTH = 256, 1024, 8, 256
"""The sample by which new files are ranked: the first tokens of a few documents of each."""
_DOUBT = 64
"""A file's distance from the corpus counts half if its sample has only this many tokens."""


class FinalModel(NamedTuple):
    run: Run
    step: int
    manifest: Manifest


class PairedSums(NamedTuple):
    """The nats of both models on each group of documents, and the group's size in the earlier model's tokens."""

    documents: int
    before: Array
    after: Array
    tokens: Array


class SideBySide:
    """Only one model is on the device at a time. All ranks make the same calls, and all get the results."""

    def __init__(self, new: FinalModel, old: FinalModel, site: Site, world: World, progress: Progress) -> None:
        self.new, self.old, self.site, self.world, self.progress = new, old, site, world, progress
        self.store = Store.of(site)
        self.length = min(longest_trained(self.store, model.run) for model in (new, old))

    def on_same_documents(self) -> dict[str | None, PairedSums]:
        """By validation set, and under None for the held-out documents."""
        sets = self.world.on_rank_0(self._documents)
        self.progress("gate", 0, 2)
        after = self._group_sums(self._scorer(self.new), [ours for ours, _ in sets.values()])
        self.progress("gate", 1, 2)
        before = self._group_sums(self._score_old, [theirs for _, theirs in sets.values()])
        self.progress("gate", 2, 2)
        return {
            name: PairedSums(len(sets[name][0]), old[:, 0], new[:, 0], old[:, 1])
            for name, old, new in zip(sets, before, after, strict=True)
        }

    def unusual_files(self) -> tuple[float, list[FileLoss]]:
        """The earlier model's loss on its own corpus, and the new files on which its loss is furthest from that.
        Boilerplate has a loss that is far lower, and noise one that is far higher."""
        new_data = self.new.run.new_data
        if not new_data or self.new.manifest.tokenizer != self.old.manifest.tokenizer:
            return 0, []
        files, documents, familiar = self.world.on_rank_0(lambda: self._samples(new_data))
        if not ((usual := self._score_old(familiar)) and (found := self._score_old(documents))):
            return 0, []
        losses = {files[int(number)]: figures for number, figures in found["by_source"].items()}
        distance = {
            file: abs(figures["loss"] - usual["loss"]) * figures["tokens"] / (figures["tokens"] + _DOUBT)
            for file, figures in losses.items()
        }
        ranked = sorted(distance, key=distance.__getitem__, reverse=True)
        far = [file for file in ranked if distance[file] >= distance[ranked[0]] / 2]
        return usual["loss"], [FileLoss(source=file[0], file=file[1], loss=losses[file]["loss"]) for file in far]

    def _documents(self) -> dict[str | None, tuple[list[HeldOut], list[HeldOut]]]:
        """Each set in the new model's tokens, and in the earlier one's."""
        new, old = self.new.manifest.tokenizer, self.old.manifest.tokenizer
        texts, by_set = run_texts(self.store, self.new.run), defaultdict[str | None, list[HeldOut]](list)
        for document in texts.validation:
            by_set[document.source].append(document)
        try:
            held_out = run_texts(self.store, self.old.run.model_copy(update={"validation": None})).held_out
        except DamagedError as error:
            log.warning(f"The held-out documents of {self.old.run.name} are lost, so the new run's are used: {error}")
            held_out = []
        sets: dict[str | None, tuple[list[HeldOut], list[HeldOut]]] = {
            None: self._in_both(held_out, old, new)[::-1] if held_out else self._in_both(texts.held_out, new, old)
        }
        sets |= {name: self._in_both(documents, new, old) for name, documents in by_set.items()}
        return {name: both for name, both in sets.items() if both[0]}

    def _in_both(
        self, documents: list[HeldOut], own: TokenizerSpec, other: TokenizerSpec
    ) -> tuple[list[HeldOut], list[HeldOut]]:
        """In their own tokens and in those of another tokenizer, cut where both have the same text and fit `length`.
        Conversations are stored with their template's tokens, so they are left out if the tokenizers differ."""
        if own.id == other.id:
            return (documents := with_targets(documents, self.length)), documents
        decode, encode = load_tokenizer(self.store, own).decode, load_tokenizer(self.store, other).encode
        ours, theirs = [], []
        for source, tokens, _ in (document for document in documents if document.loss_mask is None):
            ids = tokens[:-1][: self.length]
            while len(translated := encode([decode(ids.tolist())])[0]) > self.length:
                ids = ids[: len(ids) * self.length // len(translated)]
            if len(ids) and len(translated):
                ours.append(HeldOut(source, ids))
                theirs.append(HeldOut(source, translated))
        return ours, theirs

    def _samples(self, new_data: str) -> tuple[list[tuple[str, str]], list[HeldOut], list[HeldOut]]:
        """The new files, their documents with the file's number as the source, and documents of the earlier corpus."""
        try:
            samples = _by_file(self.store, Snapshot.load(self.store, new_data))
            texts = run_texts(self.store, self.old.run)
            size = MOST_FILES * FILE_LENGTH // 4, FILE_LENGTH
            familiar = texts.held_out or validation_documents(self.store, self.old.run.corpus, *size)
        except DamagedError:
            return [], [], []
        documents = [one._replace(source=str(number)) for number, some in enumerate(samples.values()) for one in some]
        return list(samples), list(map(_beginning, documents)), list(map(_beginning, familiar))

    @functools.cached_property
    def _score_old(self) -> Scorer:
        return self._scorer(self.old)

    def _scorer(self, model: FinalModel) -> Scorer:
        return checkpoint_scorer(model.run, model.step, self.length, self.site, self.world)

    @staticmethod
    def _group_sums(score: Scorer, sets: Sequence[list[HeldOut]]) -> list[Array]:
        return [np.array(result["groups"]) for documents in sets if (result := score(documents))]


def _by_file(store: Store, snapshot: Snapshot) -> dict[tuple[str, str], list[HeldOut]]:
    """A few documents of each file, by its source and name. Both files and documents are chosen by hash."""
    shards = sorted(zip(snapshot.shard_sources, snapshot.shards, strict=True), key=lambda pair: pair[1].id)[
        :MOST_SHARDS
    ]
    places = defaultdict[tuple[str, str], list[tuple[int, int, int, int]]](list)
    for number, (source, shard) in enumerate(shards):
        (starts, lengths, hashes), files = read_documents(store, shard), read_columns(store, shard, "file")["file"]
        names, numbers = files.dictionary.to_pylist(), np.asarray(files.indices)
        order = np.lexsort((hashes, numbers))
        rank_in_file = np.arange(len(order)) - np.searchsorted(numbers[order], numbers[order])
        for row in order[rank_in_file < FILE_DOCUMENTS]:
            places[source, names[numbers[row]]].append((int(hashes[row]), number, int(starts[row]), int(lengths[row])))
    turns = functools.cache(lambda number: read_turns(store, shards[number][1]))

    def read(hash: int, number: int, start: int, length: int) -> HeldOut:
        source, shard = shards[number]
        tokens = read_document(store, shard, snapshot.tokenizer, start, length, hash)
        return HeldOut(source, tokens, loss_mask_at(turns(number), start, length) if shard.conversations else None)

    chosen = sorted(places, key=lambda file: min(places[file]))[:MOST_FILES]
    return {file: [read(*place) for place in sorted(places[file])[:FILE_DOCUMENTS]] for file in chosen}


def _beginning(document: HeldOut) -> HeldOut:
    """A conversation stays whole, since its targets may begin late."""
    return document._replace(tokens=document.tokens[:FILE_LENGTH]) if document.loss_mask is None else document
