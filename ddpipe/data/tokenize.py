"""Tokenizes a recipe's sources into a snapshot. It skips work units that have a manifest, and reports what it left
out."""

import csv
import functools
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from ddpipe.data import grouping
from ddpipe.data.chat_template import ChatTemplate
from ddpipe.data.executor import Executor
from ddpipe.data.globs import glob_regex
from ddpipe.data.input_warnings import (
    file_name_warnings,
    ignored_text_warnings,
    many_documents_warnings,
    may_be_document,
    missing_field_warnings,
    unread_file_warnings,
)
from ddpipe.data.listing import list_source, pin_revision, real_addresses
from ddpipe.data.readers.fields import SHOWN_VALUES, Fields
from ddpipe.data.readers.records import Rejected
from ddpipe.data.shard import Shard
from ddpipe.data.snapshot import Head, OfSnapshot, Snapshot
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.data.units import LISTED, Memo, Unit, UnitManifest, make_units, unit_builder
from ddpipe.errors import UserError, printable
from ddpipe.recipe import Site
from ddpipe.recipe.data import Data, Source
from ddpipe.recipe.ids import make_id
from ddpipe.recipe.suffixes import CODE_SUFFIXES, suffix_of
from ddpipe.store import hub
from ddpipe.store.files import Store, replacing

log = logging.getLogger(__name__)

UNLISTED = "as the dataset card does not list them in this configuration"
_READABLE = {Rejected.empty.name, Rejected.no_assistant_turn.name, Rejected.rejected_by_template.name}
"""Records that are rejected for these reasons are no sign of damage."""


class Reject(NamedTuple):
    source: str
    file: str
    reason: str
    record_numbers: list[int]
    unlisted: int = 0

    @property
    def records(self) -> int:
        return len(self.record_numbers) + self.unlisted

    @property
    def is_bad(self) -> bool:
        """Many repositories have a source file in an old encoding, which is no sign of damage."""
        return self.reason not in _READABLE and not (
            self.reason == Rejected.invalid_utf8.name and suffix_of(self.file) in CODE_SUFFIXES
        )


class Rejects(OfSnapshot):
    folder_name: ClassVar[str] = "rejects"
    shared_lists: ClassVar[tuple[str, ...]] = ("records", "files", "test_files")

    records: list[Reject] = []
    files: list[str] = []
    """Files that are not data."""
    test_files: list[str] = []
    """Those of a test or validation split, which are not read either."""
    unlisted_files: list[str] = []
    """Those that a dataset card leaves out of the configuration that is read."""
    warnings: list[str] = []
    """Warnings about files that are read, but perhaps not as the user meant."""
    filtered: int = 0
    """Records that a source's `where` left out."""
    chat_markers: dict[str, int] = {}
    """How many records spell a chat marker, by one marker that they spell. They are read as plain text."""

    @property
    def counts(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for reject in self.records:
            counts[reject.reason] += reject.records
        return dict((counts + Counter({Rejected.filtered.name: self.filtered})).most_common())

    def examples(self, most: int, bad_only: bool = False) -> list[str]:
        """Returns some rejected records as `file:line reason`, with unreadable ones before empty ones."""
        records = sorted(self.records, key=lambda reject: not reject.is_bad)
        return [
            f"{reject.source}/{reject.file}:{record_number} {reject.reason}"
            for reject in records[:most]
            if reject.is_bad or not bad_only
            for record_number in reject.record_numbers[:most]
        ][:most]

    def write_csv(self, path: Path) -> None:
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(("source", "file", "line", "reason"))
            for reject in self.records:
                # After an apostrophe, a spreadsheet takes a name for text and not for a formula.
                name = re.sub(r"^(?=\s*[=+\-@])", "'", printable(reject.file, lines=False))
                writer.writerows((reject.source, name, number, reject.reason) for number in reject.record_numbers)

    def listed_in(self, listing: object) -> str:
        some = any(reject.unlisted for reject in self.records)
        return f"{f'The first {LISTED:,} of each file and reason' if some else 'All'} are listed in {listing}"

    def check(self, documents: int, max_bad_fraction: float, listing: str) -> None:
        total, counts = documents + sum(self.counts.values()), Counter[str]()
        for reject in (reject for reject in self.records if reject.is_bad):
            counts[reject.reason] += reject.records
        if sum(counts.values()) > max_bad_fraction * total:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
            raise UserError(
                f"{sum(counts.values()):,} of {total:,} records are unreadable ({reasons}), more than "
                f"data.max_bad_fraction ({max_bad_fraction}) allows. Nothing was committed.\n  "
                + "\n  ".join(self.examples(10, bad_only=True))
                + f"\n{self.listed_in(listing)}. Fix them"
                + (" (save text as UTF-8)" if Rejected.invalid_utf8.name in counts else "")
                + ", or raise data.max_bad_fraction."
            )


_BYTES_PER_SECOND = 10**7  # of compressed text, on one core


@dataclass(frozen=True)
class Tokenized:
    snapshot: Snapshot
    rejects: Rejects
    built: int
    reused: int
    rejects_file: Path | None
    """Lists the rejected records, if there are any."""


class Fingerprints(Memo):
    """Caches each unit's content hash under its stamp, so that an unchanged file is not read again."""

    folder_name: ClassVar[str] = "fingerprints"

    known: dict[str, str] = {}


class Corpus(NamedTuple):
    units: list[Unit]
    left_out: list[str]
    test_files: list[str]
    unlisted_files: list[str]
    warnings: list[str]

    @property
    def revisions(self) -> dict[str, str]:
        files = {unit.source.name: unit.parts[0].file for unit in self.units}
        return {name: hub.Address.of(file.address).revision for name, file in files.items() if file.immutable}


def list_corpus(data: Data, site: Site, test_splits: bool = False) -> Corpus:
    corpus, addresses, store, counts = Corpus([], [], [], [], []), [], Store.of(site), Counter[tuple[str, str]]()
    hub.commit_of.cache_clear()
    for source in sorted(data.sources, key=lambda source: source.name):
        parts, left_out, test_files, unlisted = list_source(source, store.own_folders(site), test_splits)
        addresses.append([part.file.address for part in parts])
        corpus.units.extend(make_units(source, parts, store))
        counts.update(zip(real_addresses(addresses[-1]), itertools.repeat(make_id(source.where))))
        corpus.left_out.extend(f"{source.name}/{name}" for name in left_out)
        corpus.test_files.extend(f"{source.name}/{name}" for name in test_files)
        corpus.unlisted_files.extend(f"{source.name}/{name}" for name in unlisted)
    if twice := [address for (address, _), count in counts.items() if count > 1 and not data.deduplicate]:
        corpus.warnings.append(
            f"{len(twice):,} files are read more than once, through links or by two sources: first {twice[0]}"
        )
    corpus.warnings.extend(file_name_warnings([] if test_splits else addresses))
    corpus.warnings.extend(ignored_text_warnings(corpus.left_out))
    corpus.warnings.extend(unread_file_warnings(_unread_files(data, store.own_folders(site)), data.folder))
    for warning in corpus.warnings:  # before the costly work
        log.warning(printable(warning, lines=False))
    return corpus


def _unread_files(data: Data, excluded: tuple[str, ...]) -> list[str]:
    """The names of the files in `data.folder` that may be data, and that lie outside every source's path."""
    if not data.folder:
        return []
    folder, *paths = (pin_revision(path).rstrip("/") for path in (data.folder, *(one.path for one in data.sources)))
    if folder in paths or not any(path.startswith(f"{folder}/") for path in paths):
        return []  # the second: a recipe that extends another has replaced its sources
    covered = re.compile(
        f"({'|'.join(f'{re.escape(path)}|{glob_regex(path, True)}' for path in paths)})(/.*)?", re.DOTALL
    )
    listing = list_source(Source(path=folder), excluded, test_splits=False)
    names = [*(part.file.name for part in listing.parts), *filter(may_be_document, listing.ignored)]
    return [name for name in names if not covered.fullmatch(f"{folder}/{name}")]


def tokenize(
    executor: Executor,
    data: Data,
    spec: TokenizerSpec,
    corpus: Corpus,
    listing: Path,
    template: ChatTemplate | None = None,
) -> Tokenized:
    """Rejected records are listed in the file `listing`. Conversations need a `template`."""
    store = executor.store
    units = [replace(unit, template=template) if unit.source.messages_field else unit for unit in corpus.units]
    read_units = functools.partial(_read_units, executor, spec, data.max_bad_fraction)
    manifests, built = read_units(units)
    pairs = list(zip(units, manifests, strict=True))
    by_source: dict[str, list[UnitManifest]] = {source.name: [] for source in data.sources}
    for unit, manifest in pairs:
        by_source[unit.source.name].append(manifest)
    for source in data.sources:
        if problem := _unseen_field(source, by_source[source.name]):
            raise UserError(f"no record of {problem}")
    input_warnings = {
        f"{unit.source.name}/{file}": warning for unit, manifest in pairs for file, warning in manifest.warnings.items()
    }
    rejects = Rejects(
        files=corpus.left_out,
        test_files=corpus.test_files,
        unlisted_files=corpus.unlisted_files,
        warnings=corpus.warnings,
        filtered=sum(manifest.filtered for manifest in manifests),
        chat_markers=sum((Counter(manifest.chat_markers) for manifest in manifests), Counter[str]()),
    )
    for warning in (
        *many_documents_warnings(input_warnings),
        *missing_field_warnings(_missing_fields(pairs)),
        *(f"Source {name!r}: {line}" for name, found in by_source.items() for line in _lost_conversations(found)),
    ):
        log.warning(printable(warning, lines=False))
        rejects.warnings.append(warning)

    shards: dict[str, list[Shard]] = {source.name: [] for source in data.sources}
    records_before: Counter[tuple[str, str]] = Counter()
    bases: dict[str, dict[tuple[str, int], int]] = {source.name: {} for source in data.sources}
    for unit, manifest in pairs:
        name = unit.source.name
        if (base := records_before[name, unit.parts[0].file.name]) and unit.parts[0].bytes:
            bases[name][unit.parts[0].file.name, unit.parts[0].bytes[0]] = base
        records_before[name, unit.parts[0].file.name] += manifest.last_record
        shards[name] += [shard.model_copy(update={"records_before": base}) for shard in manifest.shards]
        for file, reasons in manifest.rejected.items():
            more = manifest.unlisted.get(file, {})
            rejects.records += [
                Reject(name, file, why, [base + at for at in sorted(ats)], more.get(why, 0))
                for why, ats in reasons.items()
            ]

    listing.unlink(missing_ok=True)
    if rejects.records:
        rejects.write_csv(listing)
    good = sum(manifest.texts + sum(shard.documents for shard in manifest.shards) for manifest in manifests)
    rejects.check(good, data.max_bad_fraction, str(listing))

    records = {}
    for source in data.sources:
        if runs := [run for manifest in by_source[source.name] for run in manifest.runs]:
            grouped = [unit for unit in units if unit.source == source]
            files = grouping.Files(sorted({unit.parts[-1].file.name for unit in grouped}), bases[source.name])
            write_runs = functools.partial(read_units, grouped, True)
            joined = grouping.join_source(executor, source, runs, files, spec, write_runs)
            shards[source.name], records[source.name] = joined.shards, joined.records
        if not shards[source.name]:
            raise UserError(f"source {source.name!r}: {source.path} {_no_text(source, by_source[source.name])}")
    snapshot = Snapshot.of(spec, shards)
    snapshot.records, snapshot.revisions = records, corpus.revisions
    rejects.save(store, snapshot.id)
    snapshot.save(store)
    _save_head(store, data, snapshot)
    _log_summary(rejects, listing)
    return Tokenized(snapshot, rejects, built, len(units) - built, listing if rejects.records else None)


def _save_head(store: Store, data: Data, snapshot: Snapshot) -> None:
    """A corpus that loses records to a `not` is still the same corpus, so that `gc` can remove their tokens."""

    def id_of(sources: list[Source]) -> str:
        named = (
            each.model_dump_json(exclude={"weight", *["where"] * (not each.where)}, exclude_none=True)
            for each in sources
        )
        return make_id(sorted(named), data.tokenizer)

    head = id_of([source.without_negations() for source in data.sources])
    Head(snapshot=snapshot.id).save(store, head)
    if (literal := id_of(data.sources)) != head and store.exists(Head.key_for(literal)):  # an earlier release's
        store.delete(Head.key_for(literal))


def _lost_conversations(manifests: list[UnitManifest]) -> Iterator[str]:
    errors = sum((Counter(manifest.template_errors) for manifest in manifests), Counter[str]())
    for message, count in errors.most_common(3):
        yield f"the chat template rejects {count:,} of the conversations, with: {message.rstrip('.')}."
    if count := sum(manifest.rejections(Rejected.no_assistant_turn) for manifest in manifests):
        yield f"{count:,} of the conversations have no assistant turn, whose role is `assistant` or `gpt`."


def _no_text(source: Source, manifests: list[UnitManifest]) -> str:
    """Says why a source has no documents."""
    if causes := list(_lost_conversations(manifests)):
        return f"holds no conversation to train on: {' '.join(causes)}"
    if not any(manifest.filtered for manifest in manifests):
        return f"holds no text. Check its path and {'messages_field' if source.messages_field else 'text_field'}."
    for name, condition in source.where.items():
        if all(name in manifest.unmet for manifest in manifests):
            values = list(dict.fromkeys(value for manifest in manifests for value in manifest.unmet[name]))
            found = ", ".join(values[:SHOWN_VALUES]) + " and others" * (len(values) > SHOWN_VALUES)
            causes.append(f"No record has {name}: {condition!r:.200}. The values found are: {found}.")
    together = f"No record with text meets all of {source.where!r:.400}."
    return f"holds no text that passes its `where`. {' '.join(causes) or together} Change the condition."


def _unseen_field(source: Source, manifests: list[UnitManifest]) -> str | None:
    if not (unseen := [name for name in source.fields if all(name in manifest.unseen for manifest in manifests)]):
        return None
    found = list(dict.fromkeys(name for manifest in manifests for name in manifest.fields))
    listed = ", ".join(repr(name[:60]) for name in found[:40]) or "none"
    return f"source {source.name!r} has the field {unseen[0]!r}. The fields found are: {listed}."


def _missing_fields(pairs: list[tuple[Unit, UnitManifest]]) -> dict[str, set[str]]:
    """Returns, by file, the required fields that none of its records has."""
    found: dict[str, set[str]] = {}
    for unit, manifest in (pair for pair in pairs if pair[0].source.fields):
        needed = Fields(unit.source).needed
        for name in (part.file.name for part in unit.parts):
            found.setdefault(f"{unit.source.name}/{name}", set(needed)).intersection_update(
                manifest.lacking.get(name, ())
            )
    return found


def _read_units(
    executor: Executor, spec: TokenizerSpec, max_bad_fraction: float, units: Sequence[Unit], with_texts: bool = False
) -> tuple[list[UnitManifest], int]:
    """Returns each unit's manifest, and how many units had to be tokenized."""
    store, stamps = executor.store, [unit.stamp for unit in units]
    cache_ids = {unit.source.name: make_id(unit.source.path, unit.source.name) for unit in units}
    earlier = {name: Fingerprints.find(store, id) or Fingerprints() for name, id in cache_ids.items()}
    current = {name: Fingerprints() for name in cache_ids}

    def remember(unit: Unit, stamp: str) -> Unit:
        if unit.fingerprint:
            current[unit.source.name].known[stamp] = unit.fingerprint
        return unit

    units = [
        remember(replace(unit, fingerprint=earlier[unit.source.name].known.get(stamp)), stamp)
        for unit, stamp in zip(units, stamps, strict=True)
    ]
    builder = unit_builder(store, spec, max_bad_fraction, with_texts)
    results = executor.as_completed("tokenize", builder, units, lambda unit: unit.size / _BYTES_PER_SECOND)
    manifests, built, started = dict[int, UnitManifest](), 0, set[str]()
    try:
        for number, unit, manifest, was_built in results:
            manifests[number] = manifest
            source, built = remember(unit, stamps[number]).source, built + was_built
            early = was_built and source.name not in started and len(units) - len(manifests) >= 8
            if early and (problem := _unseen_field(source, [manifest])):
                log.warning(f"So far, no record of {problem} Reading on, in case a later file has it.")
            started.add(source.name)
    finally:
        for name, id in cache_ids.items():
            if current[name] != earlier[name]:
                current[name].save(store, id)
    return [manifests[number] for number in range(len(units))], built


def log_left_out(names: Sequence[str], reason: str) -> None:
    if names:
        more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
        log.info(f"Left out, {reason}: {printable(', '.join(names[:5]), lines=False)}{more}")


def _log_summary(rejects: Rejects, listing: Path) -> None:
    log_left_out(rejects.files, "as they are not data")
    log_left_out(rejects.test_files, "as test or validation data")
    log_left_out(rejects.unlisted_files, UNLISTED)
    if rejects.filtered:
        log.info(f"Records that `where` left out: {rejects.filtered:,}")
    if rejects.records:
        counts = ", ".join(
            f"{n:,} {reason}" for reason, n in rejects.counts.items() if reason != Rejected.filtered.name
        )
        first = printable(rejects.examples(1)[0], lines=False)
        log.info(f"Rejected records: {counts} (first: {first}). {rejects.listed_in(listing)}")
