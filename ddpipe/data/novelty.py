"""The documents of one snapshot that an earlier one did not have."""

import functools

import numpy as np

from ddpipe.data.arrow import Array, view
from ddpipe.data.shard import Shard, ShardWriter, read_columns, read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.progress import Mapper, Progress
from ddpipe.recipe import Site
from ddpipe.storage import Store


def new_documents(site: Site, snapshot: Snapshot, since: str, cluster: Mapper, progress: Progress) -> Snapshot:
    """A new shard may hold old documents: those of a file that grew, moved or was grouped anew.

    Their old shards are then gone from the snapshot, so only those shards' hashes are compared.
    """
    store = Store.of(site)
    before = {shard.id: shard for shard in Snapshot.load(store, since).shards}
    now = {shard.id for shard in snapshot.shards}
    gone = [read_documents(store, shard).hashes for id, shard in before.items() if id not in now]
    seen = np.concatenate([np.empty(0, np.uint64), *gone])
    added = [pair for pair in zip(snapshot.shard_sources, snapshot.shards, strict=True) if pair[1].id not in before]
    kept = {number: [shard] for number, (_, shard) in enumerate(added)}
    if len(seen):
        work = functools.partial(_without, seen=seen, store=store, spec=snapshot.tokenizer)
        for done, (number, shards) in enumerate(cluster.map(work, [shard for _, shard in added], len(added) / 20), 1):
            kept[number] = shards
            progress("new documents", done, len(added))
    sources: dict[str, list[Shard]] = {}
    for number, (source, _) in enumerate(added):
        if kept[number]:
            sources.setdefault(source, []).extend(kept[number])
    fresh = Snapshot.of(snapshot.tokenizer, sources)
    fresh.save(store)
    return fresh


def _without(shard: Shard, seen: Array, store: Store, spec: TokenizerSpec) -> list[Shard]:
    starts, lengths, hashes = read_documents(store, shard)
    new = np.flatnonzero(~np.isin(hashes, seen))
    if len(new) == shard.documents:
        return [shard]
    writer = ShardWriter(store, spec)
    batch = read_columns(store, shard, "tokens", "text_bytes", "file", "place")
    tokens, files = view(batch["tokens"].values), batch["file"].to_pylist()
    sizes, places = view(batch["text_bytes"]).tolist(), view(batch["place"]).tolist()
    for row in new.tolist():
        ids = tokens[starts[row] : starts[row] + lengths[row] - 1]
        writer.add(ids, sizes[row], files[row], shard.place_base + places[row])
    writer.flush()
    return writer.shards
