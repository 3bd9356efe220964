"""What preparation left out, and whether that is too much."""

import csv
import io
from collections import Counter
from typing import NamedTuple, Self

from pydantic import BaseModel

from ddpipe.data.readers.records import Rejected
from ddpipe.errors import UserError
from ddpipe.storage import Store


class Reject(NamedTuple):
    source: str
    file: str
    reason: str
    places: list[int]


class Rejects(BaseModel):
    records: list[Reject] = []
    files: list[str] = []
    """Files that are not data."""

    @classmethod
    def load(cls, store: Store, snapshot: str) -> Self:
        return store.find(f"rejects/{snapshot}.json", cls) or cls()

    def save(self, store: Store, snapshot: str) -> None:
        store.save(f"rejects/{snapshot}.json", self)

    @property
    def counts(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for reject in self.records:
            counts[reject.reason] += len(reject.places)
        return dict(counts.most_common())

    def examples(self, most: int, bad_only: bool = False) -> list[str]:
        """Unreadable records first."""
        records = sorted(self.records, key=lambda reject: reject.reason == Rejected.empty.name)
        return [
            f"{reject.source}/{reject.file}:{place} {reject.reason}"
            for reject in records[:most]
            if not (bad_only and reject.reason == Rejected.empty.name)
            for place in reject.places[:most]
        ][:most]

    def as_csv(self) -> str:
        text = io.StringIO()
        rows = ((source, file, place, reason) for source, file, reason, places in self.records for place in places)
        csv.writer(text).writerows([("source", "file", "line", "reason"), *rows])
        return text.getvalue()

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
                + f"\nAll are listed in {listing}. Mend them"
                + (" (save text as UTF-8)" if Rejected.invalid_utf8.name in counts else "")
                + ", or raise data.max_bad_fraction."
            )
