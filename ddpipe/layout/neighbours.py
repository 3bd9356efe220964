"""In-Context Pretraining (arXiv 2310.10638): orders documents so that each is similar to the one before.

The paper embeds with a neural retriever. This uses latent semantic analysis of the stored ids, which needs no GPU, no
download and no text, and suits any language. scikit-learn embeds, and Faiss searches.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from ddpipe.data.shard import Shard, read_whole
from ddpipe.errors import UserError
from ddpipe.store.arrow import Array, deserialize, view
from ddpipe.store.files import Store

NEIGHBOURS, DIMENSIONS = 10, 128
EMBEDDED_TOKENS = 2048
"""Only so many of a document's first tokens are embedded."""
NEAR = 0.8
"""Two documents are near-duplicates from this Jaccard similarity of their n-grams of `_NGRAM` tokens."""
_NGRAM, _SUSPECT, _FITTED = 5, 0.95, 2**14


def check_installed() -> None:
    if not (find_spec("faiss") and find_spec("sklearn")):
        raise UserError(
            "`layout.kind: iclm` needs more packages. Install ddpipe with its `iclm` extra, on the workers too."
        )


def similar_order(
    store: Store, shards: Sequence[Shard], dtype: str, shard: Array, starts: Array, sizes: Array
) -> Array:
    """Returns the documents' numbers along a path of nearest neighbours, without near-duplicates. They must be given in
    order of shard."""
    check_installed()
    from threadpoolctl import threadpool_limits

    def tokens(document: int) -> Array:
        holder, width = shards[shard[document]], np.dtype(dtype).itemsize
        with store.open(holder.key) as file:
            return np.frombuffer(
                file.read_at(sizes[document] * width, holder.tokens_at + starts[document] * width), dtype
            )

    if len(sizes) < 2:
        return np.arange(len(sizes))
    with threadpool_limits(1):  # or the graph would depend on the threads' timing
        similarity, neighbours = _search(_embed(store, shards, shard, starts, np.minimum(sizes, EMBEDDED_TOKENS)))
    ours, theirs = np.repeat(np.arange(len(sizes)), neighbours.shape[1]), neighbours.ravel()
    real = (theirs >= 0) & (theirs != ours)
    ours, theirs, similarity = ours[real], theirs[real], similarity.ravel()[real]

    # Of two near-duplicates the shorter is dropped, even if the other is too: a search finds only a few of many copies.
    kept = np.ones(len(sizes), bool)
    suspect = (similarity > _SUSPECT) & (sizes[ours] > NEAR * sizes[theirs]) & (sizes[theirs] > NEAR * sizes[ours])
    for pair in zip(ours[suspect].tolist(), theirs[suspect].tolist(), strict=True):
        longer, shorter = sorted(pair, key=lambda document: (-sizes[document], document))
        kept[shorter] = kept[shorter] and _overlap(tokens(longer), tokens(shorter)) < NEAR
    both = kept[ours] & kept[theirs]
    path = walk(len(sizes), ours[both], theirs[both], similarity[both])
    return np.asarray(path[kept[path]])


def _embed(store: Store, shards: Sequence[Shard], shard: Array, starts: Array, sizes: Array) -> Array:
    from scipy import sparse
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.preprocessing import normalize

    def counts(number: int, wanted: Array | bool = True) -> Any:
        here, where = (shard == number) & wanted, store.path(shards[number].key)
        tokens = view(deserialize(read_whole(store, shards[number]), where)["tokens"].values)
        edges = np.append(0, np.cumsum(sizes[here]))
        ids = tokens[np.repeat(starts[here] - edges[:-1], sizes[here]) + np.arange(edges[-1])].astype(
            np.uint16
        )  # wraps
        matrix = sparse.csr_matrix((np.ones(len(ids), np.float32), ids.astype(np.int32), edges), (here.sum(), 2**16))
        matrix.sum_duplicates()
        return matrix

    numbers, chosen = np.unique(shard).tolist(), np.arange(len(sizes)) % -(-len(sizes) // _FITTED) == 0
    sample, weights = sparse.vstack([counts(number, chosen) for number in numbers]), TfidfTransformer(sublinear_tf=True)
    axes = TruncatedSVD(min(DIMENSIONS, sample.shape[0]), n_iter=3, random_state=0).fit(weights.fit_transform(sample))
    return np.concatenate([normalize(axes.transform(weights.transform(counts(number)))) for number in numbers])


def _search(vectors: Array) -> tuple[Array, Array]:
    import faiss

    faiss.omp_set_num_threads(1)
    index = faiss.IndexHNSWFlat(vectors.shape[1], 16, faiss.METRIC_INNER_PRODUCT)
    index.hnsw.efSearch = 48
    index.add(vectors)
    similarity, neighbours = index.search(vectors, NEIGHBOURS + 1)  # itself too
    return similarity, neighbours


def _overlap(ours: Array, theirs: Array) -> float:
    size = min(_NGRAM, len(ours), len(theirs))
    factors = np.cumprod(np.full(size, 0x9E3779B97F4A7C15, np.uint64))
    ngrams = [np.unique(np.convolve(tokens.astype(np.uint64), factors, "valid")) for tokens in (ours, theirs)]
    shared = len(np.intersect1d(ngrams[0], ngrams[1], assume_unique=True))
    return shared / (len(ngrams[0]) + len(ngrams[1]) - shared)


def walk(count: int, ours: Array, theirs: Array, similarity: Array) -> Array:
    """Starts at a document with the fewest edges, and moves to its most similar unvisited neighbour. At a dead end, it
    starts again."""
    edges, once = np.unique(np.append(ours * count + theirs, theirs * count + ours), return_index=True)
    ours, theirs = np.divmod(edges, count)
    degrees, ranked = np.bincount(ours, minlength=count), theirs[np.lexsort((-np.tile(similarity, 2)[once], ours))]
    ends, taken, path = np.append(0, np.cumsum(degrees)).tolist(), bytearray(count), []
    for at in np.argsort(degrees, kind="stable").tolist():
        while not taken[at]:
            taken[at] = True
            path.append(at)
            at = next((other for other in ranked[ends[at] : ends[at + 1]].tolist() if not taken[other]), at)
    return np.array(path, np.int64)
