"""From a recipe's sources to a snapshot, doing only the work that no receipt covers, and saying what was left out."""

import csv
import functools
import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel

from ddpipe.data.doubts import about_left_out, about_names, about_texts
from ddpipe.data.listing import list_source, real_address
from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.readers.records import Rejected
from ddpipe.data.shard import Shard
from ddpipe.data.snapshot import Head, Snapshot
from ddpipe.data.tokenizer import TokenizerSpec, resolve_tokenizer
from ddpipe.data.units import LISTED, Receipt, Unit, build_unit, make_units, receipt_key
from ddpipe.errors import UserError, printable
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.ids import make_id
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
        return dict(counts.most_common())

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
        counts.pop(Rejected.empty.name, None)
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
    def addresses(self) -> set[str]:
        return {real_address(part.file.address) for unit in self.units for part in unit.parts}


def list_corpus(recipe: Recipe, site: Site) -> Corpus:
    corpus, addresses = Corpus([], [], []), []
    for source in sorted(recipe.data.sources, key=lambda source: source.name):
        parts, left_out = list_source(source, Store.of(site).own_folders(site))
        addresses.append([part.file.address for part in parts])
        corpus.units.extend(make_units(source, parts))
        corpus.left_out.extend(f"{source.name}/{name}" for name in left_out)
    counts = Counter(real_address(address) for own in addresses for address in own)
    if twice := [address for address, count in counts.items() if count > 1]:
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
    receipts, built = _receipts(units, store, spec, data.max_bad_fraction, cluster, progress)
    pairs = list(zip(units, receipts, strict=True))
    doubts = {f"{u.source.name}/{file}": doubt for u, own in pairs for file, doubt in (own.doubts or {}).items()}
    rejects = Rejects(files=corpus.left_out, warnings=corpus.warnings)
    for warning in about_texts(doubts):
        log.warning(warning)
        rejects.warnings.append(warning)

    shards: dict[str, list[Shard]] = {source.name: [] for source in data.sources}
    records_before: Counter[tuple[str, str]] = Counter()
    for unit, receipt in pairs:
        name = unit.source.name
        base = records_before[name, unit.parts[0].file.name]
        records_before[name, unit.parts[0].file.name] += receipt.last_record
        shards[name] += [shard.model_copy(update={"records_before": base}) for shard in receipt.shards]
        for file, reasons in receipt.rejected.items():
            more = receipt.unlisted.get(file, {})
            rejects.records += [
                Reject(name, file, why, [base + at for at in sorted(ats)], more.get(why, 0))
                for why, ats in reasons.items()
            ]
    snapshot = Snapshot.of(spec, shards)

    listing = site.workspace / "reports" / f"{recipe.name}-rejected.csv"
    listing.unlink(missing_ok=True)
    if rejects.records:
        rejects.write_csv(listing)
    rejects.check(snapshot.documents, data.max_bad_fraction, str(listing))
    for source in data.sources:
        if not shards[source.name]:
            raise UserError(f"source {source.name!r}: {source.path} holds no text. Check its path and text_field.")
    rejects.save(store, snapshot.id)
    snapshot.save(store)
    named = (own.model_dump_json(exclude={"weight"}, exclude_none=True) for own in data.sources)
    head = make_id(sorted(named), data.tokenizer)
    store.save(f"heads/{head}.json", Head(snapshot=snapshot.id))
    _tell(rejects, listing)
    return Tokenized(snapshot, rejects, built, len(units) - built, listing if rejects.records else None)


def _receipts(
    units: list[Unit], store: Store, spec: TokenizerSpec, max_bad_fraction: float, cluster: Mapper, progress: Progress
) -> tuple[list[Receipt], int]:
    memos = {unit.source.name: f"fingerprints/{make_id(unit.source.path, unit.source.name)}.json" for unit in units}
    earlier = {name: store.find(key, Fingerprints) or Fingerprints() for name, key in memos.items()}
    current = {name: Fingerprints() for name in memos}
    stored, stamps = store.sizes("shards"), [unit.stamp for unit in units]
    receipts: dict[int, Receipt] = {}

    def recall(number: int) -> None:
        name = units[number].source.name
        if fingerprint := earlier[name].known.get(stamps[number]):
            current[name].known[stamps[number]] = fingerprint
            receipt = store.find(receipt_key(fingerprint, spec), Receipt)
            looked = receipt and receipt.doubts is not None
            if receipt and looked and all(stored.get(shard.key) == shard.size for shard in receipt.shards):
                receipts[number] = receipt

    store.each(recall, range(len(units)))
    # The largest go first, so that no worker is left with one at the end.
    todo = sorted(set(range(len(units))) - set(receipts), key=lambda number: -units[number].size)
    work = functools.partial(build_unit, store=store, spec=spec, max_bad_fraction=max_bad_fraction)
    seconds = sum(units[number].size for number in todo) / _BYTES_PER_SECOND
    built = 0
    progress("tokenize", len(receipts), len(units))
    try:
        for at, (fingerprint, receipt, fresh) in cluster.map(work, [units[number] for number in todo], seconds):
            number = todo[at]
            current[units[number].source.name].known[stamps[number]] = fingerprint
            receipts[number] = receipt
            built += fresh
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
    if rejects.records:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in rejects.counts.items())
        log.info(f"Rejected records: {counts} (first: {rejects.examples(1)[0]}). {rejects.listed_in(listing)}")
