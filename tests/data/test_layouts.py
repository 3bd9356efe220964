import itertools
import random
from collections import Counter

import numpy as np
import pytest

from ddpipe.jobs.pipeline import prepare
from ddpipe.layout.access import Access
from ddpipe.layout.decompose import decompose, shuffled_offsets, spread
from ddpipe.layout.holdout import held_out_documents
from ddpipe.layout.pack import best_fit, concat_and_chunk, pack_remainders
from ddpipe.store.files import Store
from tests.helpers import counting_corpus, counting_tokenizer, jsonl, recipe_for, write

LENGTHS = [256, 512, 1024, 2048, 4096, 8192]


def as_list(pieces):
    return sorted((int(start), length) for length, starts in pieces.items() for start in starts)


@pytest.mark.parametrize(
    "size, pieces",
    [
        (255, []),
        (256, [(0, 256)]),
        (257, [(0, 256)]),
        (511, [(0, 256)]),
        (512, [(0, 512)]),
        (2900, [(0, 2048), (2048, 512), (2560, 256)]),
        (3 * 8192 + 300, [(0, 8192), (8192, 8192), (16384, 8192), (24576, 256)]),
    ],
)
def test_pieces_match_a_calculation_by_hand(size, pieces):
    assert as_list(decompose(np.array([0]), np.array([size]), LENGTHS)) == pieces


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("even", [False, True])
def test_pieces_tile_each_document_from_its_start(seed, even):
    rng = np.random.default_rng(seed)
    low = rng.integers(0, 7)
    lengths = [1 << bit for bit in range(low, low + rng.integers(1, 6))]
    sizes = np.ceil(rng.lognormal(5, 1.7, 200)).astype(int)
    starts = np.cumsum(sizes) - sizes
    keys = rng.integers(0, 2**63, 200)
    pieces = as_list(spread(starts, sizes, lengths, keys) if even else decompose(starts, sizes, lengths))
    for start, size in zip(starts, sizes, strict=True):
        at, cuts = start, []
        while pieces and pieces[0][0] < start + size:
            assert pieces[0][0] == at
            cuts.append(pieces.pop(0)[1])
            at += cuts[-1]
        assert 0 <= start + size - at < lengths[0]
        assert even or cuts == sorted(cuts, reverse=True)


def test_shuffled_pieces_tile_their_documents_in_every_order_equally_often():
    count, offsets, lengths = 6000, [0, 512, 768], [512, 256, 84]
    documents, keys = np.repeat(np.arange(count), 3), np.random.default_rng(0).integers(0, 2**63, count)
    found = shuffled_offsets(documents, np.tile(offsets, count), np.tile(lengths, count), keys).reshape(-1, 3)
    orders = Counter(map(tuple, found.tolist()))
    expected = {tuple(sum(order[: order.index(n)]) for n in lengths) for order in itertools.permutations(lengths)}
    assert set(orders) == expected and list(orders.values()) == pytest.approx([1000] * 6, rel=0.12)


@pytest.mark.parametrize("seed", range(10))
def test_remainders_are_packed_once_each_and_cut_only_as_far_as_padding_requires(seed):
    rng = np.random.default_rng(seed)
    sizes, may_cut = np.ceil(63 * rng.beta(1 + seed / 2, 2, 300)).astype(int), rng.random(300) < 0.7
    for most_padding in (10**6, 200):
        packed = pack_remainders(sizes, may_cut, 64, most_padding)
        tokens = sorted(
            (span, offset + at) for _, span, offset, length in zip(*packed, strict=True) for at in range(length)
        )
        assert tokens == [(span, at) for span, size in enumerate(sizes) for at in range(size)]
        fills, cut = np.bincount(packed.row, packed.length), np.bincount(packed.document) > 1
        assert (
            list(fills) == sorted(fills) and 0 < fills[0] <= fills[-1] <= 64 and list(packed.row) == sorted(packed.row)
        )
        assert (64 - fills).sum() <= most_padding and not (cut & ~may_cut).any()
        assert not cut.any() or (64 - fills).sum() > most_padding - 64


def test_spreading_gives_each_bucket_the_same_tokens_and_leaves_shorter_documents_alone():
    pieces = spread(np.array([0]), np.array([10**8]), LENGTHS, np.array([1]))
    assert [length * len(starts) for length, starts in pieces.items()] == pytest.approx([10**8 / 6] * 6, rel=0.07)
    short = np.array([0]), np.array([2 * 8192])
    assert as_list(spread(*short, LENGTHS, np.array([1]))) == as_list(decompose(*short, LENGTHS))


@pytest.mark.parametrize("seed", range(10))
def test_packings_match_slow_obvious_versions(seed):
    sizes = np.ceil(np.random.default_rng(seed).lognormal(3, 1.2, 300)).astype(int)
    stream = [(document, at) for document, size in enumerate(sizes) for at in range(size)]
    spans = zip(*concat_and_chunk(sizes, 64), strict=True)
    placed = [(row, (document, offset + at)) for row, document, offset, length in spans for at in range(length)]
    assert placed == [(at // 64, token) for at, token in enumerate(stream[: len(stream) // 64 * 64])]

    rooms = []
    for chunk in sorted((min(64, size - at) for size in sizes for at in range(0, size, 64)), reverse=True):
        fitting = [room for room in rooms if room >= chunk] or [rooms.append(64) or 64]
        rooms[rooms.index(min(fitting))] -= chunk
    packed = best_fit(sizes, 64)
    assert sorted(64 - np.bincount(packed.row, packed.length)) == sorted(rooms)
    spans = zip(*packed, strict=True)
    assert sorted((document, offset + at) for _, document, offset, length in spans for at in range(length)) == stream


def test_held_out_documents_follow_content_alone_and_respect_the_cap(tmp_path, site):
    texts = [f"text {number} " * 20 for number in range(400)]
    found = []
    for name, held in (("a", texts), ("b", random.Random(0).sample(texts * 2, 800))):
        recipe = recipe_for(write(tmp_path / f"{name}.jsonl", jsonl(held)), data__holdout=0.1, data__deduplicate=False)
        prepared = prepare(recipe, site)
        documents = held_out_documents(Store.of(site), prepared.tokenized.snapshot.id, 0.1, 10**6)
        found.append([document.tokens.tolist() for document in documents])
    assert found[0] == found[1]
    assert 20 < len(found[0]) < 60
    assert prepared.layout.sources["b"].excluded["held_out"] == 2 * sum(map(len, found[0]))
    capped = held_out_documents(Store.of(site), prepared.tokenized.snapshot.id, 0.1, 1000)
    assert 800 < sum(len(document.tokens) for document in capped) <= 1000


def test_the_histogram_counts_documents_and_tokens_by_power_of_two(tmp_path, site):
    counting_corpus(tmp_path / "c", [2, 3, 4, 255, 256, 511])
    histogram = prepare(recipe_for(tmp_path / "c", data__tokenizer=counting_tokenizer(tmp_path)), site).histogram
    assert histogram.documents["c"][:10] == [0, 2, 1, 0, 0, 0, 0, 1, 2, 0]
    assert histogram.tokens["c"][:10] == [0, 5, 4, 0, 0, 0, 0, 255, 767, 0]


def test_tokens_past_offset_2_to_the_32_are_read(tmp_path, site):
    prepared = prepare(recipe_for(write(tmp_path / "a.txt", "words")), site)
    snapshot, far = prepared.tokenized.snapshot, 2**32 + 5
    shard = snapshot.shards[0]
    with (site.workspace / shard.key).open("r+b") as file:  # a sparse file of 8 GB
        file.seek(shard.tokens_at + 2 * far)
        file.write(np.arange(100, 116, dtype="<u2").tobytes() + bytes(256))
        shard.size, shard.tokens = file.tell(), far + 16
    assert as_list(decompose(np.array([far]), np.array([12]), [4, 8])) == [(far, 8), (far + 8, 4)]
    check = (
        np.array([0, *range(100, 116), 0], "<u2").view("<u4").sum(dtype=np.uint32)
    )  # `far` is odd, and the rest is 0
    span = (np.array([value]) for value in (0, far, 16, check))
    tokens, [lead] = Access(site, snapshot, prepared.layout).read(*span)
    assert tokens[lead : lead + 17].tolist() == [0, *range(100, 116)]
