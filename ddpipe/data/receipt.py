"""Tokenizing one work unit, and the receipt that lets a rerun skip it."""

import numpy as np
from pydantic import BaseModel

from ddpipe.data.listing import stat_file
from ddpipe.data.readers import naming, read
from ddpipe.data.readers.records import Part, Rejected
from ddpipe.data.shard import Shard, ShardWriter
from ddpipe.data.tokenizer import LIBRARY_VERSION, TokenizerSpec, load_tokenizer
from ddpipe.data.units import Unit
from ddpipe.errors import UserError
from ddpipe.ids import make_id
from ddpipe.storage import FORMAT, Store

_BATCH_CHARACTERS = 2**19


class Receipt(BaseModel):
    shards: list[Shard] = []
    rejected: dict[str, dict[str, list[int]]] = {}
    """Places, by file and reason."""
    places: int = 0
    """The last line or row read."""

    def reject(self, part: Part, place: int, reason: Rejected) -> None:
        self.rejected.setdefault(part.file.name, {}).setdefault(reason.name, []).append(place)


def receipt_key(fingerprint: str, spec: TokenizerSpec) -> str:
    return f"receipts/{make_id(fingerprint, spec.model_dump(), LIBRARY_VERSION, FORMAT)}.json"


def build_unit(unit: Unit, store: Store, spec: TokenizerSpec) -> tuple[str, Receipt, bool]:
    """The unit's fingerprint and receipt, and whether it had to be tokenized."""
    fingerprint = unit.fingerprint()
    key = receipt_key(fingerprint, spec)
    receipt = store.find(key, Receipt)
    built = not (receipt and all(store.size(shard.key) == shard.size for shard in receipt.shards))
    if built or not receipt:
        receipt = _tokenize(unit, store, spec)
    for file in (file for part in unit.parts for file in (part.file, *part.sidecars)):
        # Times differ between machines that mount one disk, so the content has the last word.
        with naming(file):
            now = stat_file(file.address, file.name)
        if now != file and (now.size != file.size or unit.fingerprint() != fingerprint):
            raise UserError(f"{file.address} changed while it was read. Run again once it is written.")
    if built:
        store.save(key, receipt)
    return fingerprint, receipt, built


def _tokenize(unit: Unit, store: Store, spec: TokenizerSpec) -> Receipt:
    receipt, writer = Receipt(), ShardWriter(store, spec)
    batch: list[tuple[Part, int, str]] = []

    def encode() -> None:
        tokenizer = load_tokenizer(store, spec)
        spelling = tokenizer.token_of(spec.eos) or ""
        encoded = tokenizer.encode([text for _, _, text in batch])
        suspect = (np.concatenate(encoded) == spec.eos).any()
        for (part, place, text), ids in zip(batch, encoded, strict=True):
            if suspect and spelling in text:
                ids = tokenizer.encode_without(spec.eos, text)
            if len(ids):
                writer.add(ids, len(text) if text.isascii() else len(text.encode()), part.file.name, place)
            else:
                receipt.reject(part, place, Rejected.empty)
        batch.clear()

    characters = 0
    for part in unit.parts:
        for place, record in read(part, unit.source, spec):
            receipt.places = place
            if isinstance(record, Rejected):
                receipt.reject(part, place, record)
            elif record is None:
                continue
            elif not len(record) or (isinstance(record, str) and record.isspace()):
                receipt.reject(part, place, Rejected.empty)
            elif isinstance(record, str):
                batch.append((part, place, record))
                characters += len(record) + 64
                if characters >= _BATCH_CHARACTERS:
                    encode()
                    characters = 0
            else:
                writer.add(record, 0, part.file.name, place)
    if batch:
        encode()
    writer.flush()
    receipt.shards = writer.shards
    return receipt
