"""From a recipe's sources to a snapshot, doing only the work that no receipt covers, and saying what was left out."""

import csv
import functools
import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel

from ddpipe.data import grouping
from ddpipe.data.doubts import about_fields, about_left_out, about_names, about_texts
from ddpipe.data.listing import list_source, real_addresses
from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.readers.fields import Fields
from ddpipe.data.readers.records import Rejected
from ddpipe.data.shard import Shard
from ddpipe.data.snapshot import Head, Snapshot
from ddpipe.data.tokenizer import TokenizerSpec, resolve_tokenizer
from ddpipe.data.units import LISTED, Receipt, Unit, build_unit, make_units, receipt_key
from ddpipe.errors import UserError, printable
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.data import Source
from ddpipe.recipe.ids import make_id
from ddpipe.store import hub
from ddpipe.store.files import Store, replacing

log = logging.getLogger(__name__)


class Reject(NamedTuple):
    source: str
    file: str
    reason: str
    record_numbers: list[int]
    unlisted: int = 0

    @property
    def records(self) -> int:
        return len(self.record_numbers) + self.unlisted


class Rejects(BaseModel):
    records: list[Reject] = []
    files: list[str] = []
    """Files that are not data."""
    warnings: list[str] = []
    """On files that are read, but perhaps not as meant."""
    filtered: int = 0
    """Records that a source's `where` left out."""

    @classmethod
    def load(cls, store: Store, snapshot: str) -> Self:
        return store.find(f"rejects/{snapshot}.json", cls) or cls()

    def save(self, store: Store, snapshot: str) -> None:
        store.save(f"rejects/{snapshot}.json", self)

    @property
    def counts(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for reject in self.records:
            counts[reject.reason] += reject.records
        return dict((counts + Counter({Rejected.filtered.name: self.filtered})).most_common())

    def examples(self, most: int, bad_only: bool = False) -> list[str]:
        """Unreadable records first."""
        records = sorted(self.records, key=lambda reject: reject.reason == Rejected.empty.name)
        return [
            f"{reject.source}/{reject.file}:{record_number} {reject.reason}"
            for reject in records[:most]
            if not (bad_only and reject.reason == Rejected.empty.name)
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
        counts = self.counts
        total = documents + sum(counts.values())
        counts = {
            reason: n for reason, n in counts.items() if Rejected[reason] not in (Rejected.empty, Rejected.filtered)
        }
        if sum(counts.values()) > max_bad_fraction * total:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
            raise UserError(
                f"{sum(counts.values()):,} of {total:,} records are unreadable ({reasons}), more than "
                f"data.max_bad_fraction ({max_bad_fraction}) allows. Nothing was committed.\n  "
                + "\n  ".join(self.examples(10, bad_only=True))
                + f"\n{self.listed_in(listing)}. Mend them"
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


class Fingerprints(BaseModel):
    """Units' fingerprints by their stamps, so that an untouched file is not read again."""

    known: dict[str, str] = {}


class Corpus(NamedTuple):
    units: list[Unit]
    left_out: list[str]
    warnings: list[str]

    @property
    def revisions(self) -> dict[str, str]:
        files = {unit.source.name: unit.parts[0].file for unit in self.units}
        return {name: hub.Address.of(file.address).revision for name, file in files.items() if file.pinned}

    @property
    def addresses(self) -> set[str]:
        return set(real_addresses(part.file.address for unit in self.units for part in unit.parts))


def list_corpus(recipe: Recipe, site: Site) -> Corpus:
    corpus, addresses, store, counts = Corpus([], [], []), [], Store.of(site), Counter[tuple[str, str]]()
    hub.commit_of.cache_clear()
    for source in sorted(recipe.data.sources, key=lambda source: source.name):
        parts, left_out = list_source(source, store.own_folders(site))
        addresses.append([part.file.address for part in parts])
        corpus.units.extend(make_units(source, parts, store))
        counts.update(zip(real_addresses(addresses[-1]), itertools.repeat(make_id(source.where))))
        corpus.left_out.extend(f"{source.name}/{name}" for name in left_out)
    if twice := [address for (address, _), count in counts.items() if count > 1]:
        corpus.warnings.append(
            f"{len(twice):,} files are read more than once, through links or by two sources: first {twice[0]}"
        )
    corpus.warnings.extend([*about_names(addresses), *about_left_out(corpus.left_out)])
    for warning in corpus.warnings:  # before the costly work
        log.warning(warning)
    return corpus


def tokenize(recipe: Recipe, site: Site, corpus: Corpus, cluster: Mapper, progress: Progress) -> Tokenized:
    store, data, units = Store.of(site), recipe.data, corpus.units
    spec = resolve_tokenizer(data, store)
    read_units = functools.partial(_receipts, units, store, spec, data.max_bad_fraction, cluster, progress)
    receipts, built = read_units()
    pairs = list(zip(units, receipts, strict=True))
    by_source: dict[str, list[Receipt]] = {source.name: [] for source in data.sources}
    for unit, receipt in pairs:
        by_source[unit.source.name].append(receipt)
    for source in data.sources:
        if problem := _unseen_field(source, by_source[source.name]):
            raise UserError(f"no record of {problem}")
    doubts = {f"{u.source.name}/{file}": doubt for u, own in pairs for file, doubt in (own.doubts or {}).items()}
    rejects = Rejects(files=corpus.left_out, warnings=corpus.warnings, filtered=sum(own.filtered for own in receipts))
    for warning in (*about_texts(doubts), *about_fields(_lacking(pairs))):
        log.warning(warning)
        rejects.warnings.append(warning)

    shards: dict[str, list[Shard]] = {source.name: [] for source in data.sources}
    records_before: Counter[tuple[str, str]] = Counter()
    bases: dict[str, dict[tuple[str, int], int]] = {source.name: {} for source in data.sources}
    for unit, receipt in pairs:
        name = unit.source.name
        if (base := records_before[name, unit.parts[0].file.name]) and unit.parts[0].bytes:
            bases[name][unit.parts[0].file.name, unit.parts[0].bytes[0]] = base
        records_before[name, unit.parts[0].file.name] += receipt.last_record
        shards[name] += [shard.model_copy(update={"records_before": base}) for shard in receipt.shards]
        for file, reasons in receipt.rejected.items():
            more = receipt.unlisted.get(file, {})
            rejects.records += [
                Reject(name, file, why, [base + at for at in sorted(ats)], more.get(why, 0))
                for why, ats in reasons.items()
            ]

    listing = site.workspace / "reports" / f"{recipe.name}-rejected.csv"
    listing.unlink(missing_ok=True)
    if rejects.records:
        rejects.write_csv(listing)
    good = sum(own.texts + sum(shard.documents for shard in own.shards) for own in receipts)
    rejects.check(good, data.max_bad_fraction, str(listing))

    records = {}
    for source in data.sources:
        if runs := [run for receipt in by_source[source.name] for run in receipt.runs]:
            # `gc` removes the sorted texts, which only a change to the source needs again.
            joined = grouping.join_source(
                runs, bases[source.name], store, spec, cluster, progress, functools.partial(read_units, [source.name])
            )
            shards[source.name], records[source.name] = joined.shards, joined.records
        if not shards[source.name]:
            what = "no text that passes its `where`. Check those values" if source.where else "no text. Check its path"
            raise UserError(f"source {source.name!r}: {source.path} holds {what} and text_field.")
    snapshot = Snapshot.of(spec, shards)
    snapshot.records, snapshot.revisions = records, corpus.revisions
    rejects.save(store, snapshot.id)
    snapshot.save(store)
    named = (
        own.model_dump_json(exclude={"weight", *["where"] * (not own.where)}, exclude_none=True) for own in data.sources
    )
    head = make_id(sorted(named), data.tokenizer)
    store.save(f"heads/{head}.json", Head(snapshot=snapshot.id))
    _tell(rejects, listing)
    return Tokenized(snapshot, rejects, built, len(units) - built, listing if rejects.records else None)


def _unseen_field(source: Source, receipts: list[Receipt]) -> str | None:
    if not (unseen := [name for name in source.fields if all(name in own.unseen for own in receipts)]):
        return None
    found = list(dict.fromkeys(name for own in receipts for name in own.fields))
    listed = ", ".join(repr(name[:60]) for name in found[:40]) or "none"
    return f"source {source.name!r} has the field {unseen[0]!r}. The fields found are: {listed}."


def _lacking(pairs: list[tuple[Unit, Receipt]]) -> dict[str, set[str]]:
    """By file, the fields that none of its parts has, unless its source asks for records without them."""
    found: dict[str, set[str]] = {}
    for unit, receipt in (pair for pair in pairs if pair[0].source.fields):
        needed = Fields(unit.source).needed
        for name in (part.file.name for part in unit.parts):
            found.setdefault(f"{unit.source.name}/{name}", set(needed)).intersection_update(
                receipt.lacking.get(name, ())
            )
    return found


def _receipts(
    units: list[Unit],
    store: Store,
    spec: TokenizerSpec,
    max_bad_fraction: float,
    cluster: Mapper,
    progress: Progress,
    with_texts: Sequence[str] = (),
) -> tuple[list[Receipt], int]:
    """Only the sources `with_texts` need their sorted texts to be there."""
    memos = {unit.source.name: f"fingerprints/{make_id(unit.source.path, unit.source.name)}.json" for unit in units}
    earlier = {name: store.find(key, Fingerprints) or Fingerprints() for name, key in memos.items()}
    current = {name: Fingerprints() for name in memos}
    stamps = [unit.stamp for unit in units]
    stored = store.sizes("shards") | (store.sizes(grouping.FOLDER) if with_texts else {})
    receipts: dict[int, Receipt] = {}

    def recall(number: int) -> None:
        name = units[number].source.name
        if fingerprint := earlier[name].known.get(stamps[number]):
            current[name].known[stamps[number]] = fingerprint
            receipt = store.find(receipt_key(fingerprint, spec), Receipt)
            if receipt and receipt.doubts is not None and receipt.is_whole(stored.get, name in with_texts):
                receipts[number] = receipt

    store.each(recall, range(len(units)))
    # The largest go first, so that no worker is left with one at the end.
    todo = sorted(set(range(len(units))) - set(receipts), key=lambda number: -units[number].size)
    work = functools.partial(build_unit, store=store, spec=spec, max_bad_fraction=max_bad_fraction)
    seconds = sum(units[number].size for number in todo) / _BYTES_PER_SECOND
    built, heard = 0, {units[number].source.name for number in receipts}
    progress("tokenize", len(receipts), len(units))
    try:
        for at, (fingerprint, key, receipt, fresh) in cluster.map(work, [units[number] for number in todo], seconds):
            number = todo[at]
            current[units[number].source.name].known[stamps[number]] = fingerprint
            receipts[number] = receipt
            if key != (own := receipt_key(fingerprint, spec)):  # the worker has another version of tokenizers
                store.save(own, receipt)
            built += fresh
            source = units[number].source
            if source.name not in heard and len(todo) > 8 and (problem := _unseen_field(source, [receipt])):
                log.warning(f"So far, no record of {problem} Reading on, in case a later file has it.")
            heard.add(source.name)
            progress("tokenize", len(receipts), len(units))
    finally:
        for name, key in memos.items():
            if current[name] != earlier[name]:
                store.save(key, current[name])
    return [receipts[number] for number in range(len(units))], built


def _tell(rejects: Rejects, listing: Path) -> None:
    if rejects.files:
        more = f" and {len(rejects.files) - 5:,} more" if len(rejects.files) > 5 else ""
        log.info(f"Left out, as they are not data: {printable(', '.join(rejects.files[:5]), lines=False)}{more}")
    if rejects.filtered:
        log.info(f"Records that `where` left out: {rejects.filtered:,}")
    if rejects.records:
        counts = ", ".join(
            f"{n:,} {reason}" for reason, n in rejects.counts.items() if reason != Rejected.filtered.name
        )
        log.info(f"Rejected records: {counts} (first: {rejects.examples(1)[0]}). {rejects.listed_in(listing)}")
