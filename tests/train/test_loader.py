"""Every id in these corpora is unique, so each batch can be traced token by token."""

import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_recipe
from ddpipe.layout.holdout import held_out_documents
from ddpipe.recipe import parse_recipe
from ddpipe.schedule.rows import trace_step
from ddpipe.store.files import Store
from ddpipe.train.loader import Loader
from tests.helpers import counting_corpus, counting_tokenizer, recipe_for
from tests.train.batches import LAYOUTS, START, served


def pairs_of(batches):
    """An input with its target names one token of the corpus."""
    pairs = (zip(b.inputs.ravel().tolist(), b.targets.ravel().tolist(), strict=True) for b in batches)
    return Counter(itertools.chain.from_iterable(pairs))


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_every_target_follows_its_own_input_once_and_the_ledger_adds_up(name, seed, counted, site):
    documents, recipe = counted(seed)
    more = [{}, {"schedule__steps": 37}, {"data__sources__0__weight": 1, "data__sources__1__weight": 3}][seed]
    plan = plan_recipe(recipe(data__holdout=0.1, **LAYOUTS[name], **more), site)
    batches = served(plan, site)
    pairs, ledger = pairs_of(batches), plan.ledger
    assert pairs.pop((0, -100), 0) == ledger.padding
    assert set(pairs) <= {pair for ids in documents for pair in itertools.pairwise([START, *ids])}
    assert set(pairs.values()) == {1}
    assert len(pairs) == ledger.trained == sum(batch.step_targets for batch in batches)
    assert sum(max(given % START, target) >= 500_000 for given, target in pairs) == plan.sources["long"].trained
    assert ledger.read == sum(map(len, documents)) and min(ledger.held_out, ledger.trained) > 0

    held = held_out_documents(Store.of(site), plan.snapshot, 0.1, 10**9)
    assert sum(len(document.tokens) for document in held) == ledger.held_out
    assert not {int(document.tokens[0]) for document in held} & {target for _, target in pairs}
    # Every target but an end-of-text occurs once in the corpus, and so tells what became of it.
    kept_back = {int(token) for document in held for token in document.tokens}
    seen = kept_back | {target for _, target in pairs}
    ends_seen = len(held) + sum(target == 0 for _, target in pairs)
    missed = sum(token not in seen for ids in documents for token in ids[:-1]) + len(documents) - ends_seen
    assert (ledger.too_short + ledger.unused, min(ledger.too_short, ledger.unused) >= 0) == (missed, True)
    if name in ("decompose", "spread"):
        assert ledger.too_short == 0 and ledger.padding < 0.01 * ledger.trained
        assert more or ledger.unused < 4 * 256  # less than a step of each bucket
    if name.startswith("drop"):
        assert ledger.too_short == sum(len(ids) % 8 for ids in documents) - sum(len(d.tokens) % 8 for d in held)
    if seed == 2:
        assert plan.sources["long"].trained == pytest.approx(0.75 * ledger.trained, abs=4 * 256)


@pytest.mark.parametrize("name", ["decompose", "cut", "concat-masked", "best-fit"])
def test_lead_start_puts_the_marker_before_every_piece_and_changes_nothing_else(name, counted, site):
    recipe = counted()[1]
    plain, led = (
        served(plan_recipe(recipe(**LAYOUTS[name], layout__lead=lead), site), site) for lead in ("previous", "start")
    )
    assert any((batch.inputs[:, 0] != START).any() for batch in plain)
    for before, after in zip(plain, led, strict=True):
        firsts = (
            before.position_ids == 0 if before.position_ids is not None else torch.arange(before.inputs.size(1)) == 0
        )
        assert after.targets.equal(before.targets)
        assert after.inputs.equal(torch.where(firsts & (before.targets >= 0), START, before.inputs))


@pytest.mark.parametrize("name", ["decompose", "spread", "drop", "cut"])
def test_no_unmasked_decomposed_row_crosses_a_document(name, counted, site):
    for batch in served(plan_recipe(counted()[1](**LAYOUTS[name]), site), site):
        assert batch.inputs.dtype == batch.targets.dtype == torch.int64
        if name in ("decompose", "spread") and batch.inputs.size(1) == 8:
            continue
        assert batch.inputs[:, 1:].equal(batch.targets[:, :-1])
        assert (batch.targets[:, :-1] != 0).all()
        assert batch.cu_seqlens is batch.position_ids is None


@pytest.mark.parametrize("name", ["decompose", "spread"])
def test_each_segment_of_a_row_of_remainders_lies_in_one_document(name, counted, site):
    plan = plan_recipe(counted()[1](**LAYOUTS[name]), site)
    shortest, sizes = [batch for batch in served(plan, site) if batch.inputs.size(1) == 8], []
    for batch in shortest:
        edges = batch.cu_seqlens.tolist()
        assert set(range(0, 257, 8)) <= set(edges) and batch.max_seqlen == np.diff(edges).max()
        for start, end in itertools.pairwise(edges):
            inputs, targets, positions = (
                t.ravel()[start:end] for t in (batch.inputs, batch.targets, batch.position_ids)
            )
            assert positions.tolist() == list(range(end - start))
            if (targets != -100).any():
                assert inputs[1:].equal(targets[:-1]) and (targets[:-1] > 0).all()
                sizes.append(end - start)
    assert len(sizes) > 1.2 * 32 * len(shortest)
    assert plan.masked_context == pytest.approx(np.dot(sizes, np.array(sizes) - 1) / 2 / sum(sizes), rel=0.03)


def test_documents_begin_and_end_in_rows_of_every_length_and_nearly_every_eos_is_a_target(counted, site):
    documents, recipe = counted()
    begin, end = Counter(), Counter()
    for batch in served(plan_recipe(recipe(), site), site):
        begin[batch.inputs.size(1)] += int((batch.inputs == START).sum())
        end[batch.inputs.size(1)] += int((batch.targets == 0).sum())
    assert min(counts[length] for counts in (begin, end) for length in (8, 16, 32, 64)) > 10
    assert end.total() > 0.93 * len(documents)


def test_a_corpus_of_short_records_needs_no_setting_and_each_is_served_whole(tmp_path, site):
    documents = counting_corpus(tmp_path / "c", np.random.default_rng(0).integers(5, 70, 3000))
    data = {"tokenizer": counting_tokenizer(tmp_path), "bos": START, "sources": [{"path": str(tmp_path / "c")}]}
    plan = plan_recipe(parse_recipe({"data": data}), site)
    ledger, whole = plan.ledger, set(map(tuple, documents))
    assert ledger.trained > 0.9 * ledger.read and ledger.padding < 0.01 * ledger.trained
    for batch in served(plan, site):
        for segment in np.split(batch.targets.ravel().numpy(), batch.cu_seqlens[1:-1]):
            assert tuple(segment) in whole or set(segment) == {-100}


@pytest.mark.parametrize("name", ["concat-masked", "short-long", "best-fit", "skyladder"])
def test_masked_segments_are_exactly_the_parts_of_documents(name, counted, site):
    plan = plan_recipe(counted()[1](**LAYOUTS[name]), site)
    sizes = []
    for batch in served(plan, site):
        inputs, targets, window = batch.inputs.ravel().tolist(), batch.targets.ravel().tolist(), plan.window(batch.step)
        edges = [
            at
            for at in range(256)
            if at % batch.inputs.size(1) % window == 0
            or (targets[at] != -100 and inputs[at] != targets[at - 1])
            or targets[at - 1] != targets[at] == -100
        ]
        assert batch.cu_seqlens.tolist() == [*edges, 256]
        lengths = np.diff([*edges, 256])
        assert batch.position_ids.ravel().tolist() == [at for length in lengths for at in range(length)]
        assert batch.max_seqlen == lengths.max()
        sizes += [length for at, length in zip(edges, lengths, strict=True) if targets[at] != -100]
    sizes = np.array(sizes)
    close = 0.15 if name == "skyladder" else 1e-9
    assert plan.average_context_length == pytest.approx((sizes * (sizes - 1)).sum() / 2 / sizes.sum(), rel=close)


def test_skyladders_window_grows_from_32_to_full_length_at_64_percent(counted, site):
    plan = plan_recipe(
        counted()[1](layout__kind="skyladder", layout__mask=False, layout__max_length=256, schedule__steps=50), site
    )
    windows = [batch.max_seqlen for batch in served(plan, site)]
    assert windows == [min(256, 32 + 7 * step) for step in range(50)]


def test_skyladders_window_can_start_and_end_elsewhere(counted, site):
    settings = {"layout__kind": "skyladder", "layout__mask": False, "layout__max_length": 256, "schedule__steps": 50}
    plans = [
        plan_recipe(counted()[1](**settings, layout__window=one), site) for one in (None, {"start": 6, "until": 1})
    ]
    assert [batch.max_seqlen for batch in served(plans[1], site)] == list(range(6, 256, 5))
    assert len({plan.batches_id(Store.of(site)) for plan in plans}) == 2


def test_a_short_stage_comes_first_with_its_share_and_its_rows_come_from_all_over(counted, site):
    mixture = {"schedule__mixture": {8: 1, 64: 9}, "schedule__curriculum": "shrink-p100", "schedule__steps": 40}
    batches = served(plan_recipe(counted()[1](**LAYOUTS["short-long"], **mixture), site), site)
    assert [batch.inputs.size(1) for batch in batches] == [16] * 30 + [64] * 10
    neighbours = sum(int((batch.inputs[1:, 0] == batch.targets[:-1, -1]).sum()) for batch in batches[:30])
    assert neighbours < 5


def test_a_transform_serves_only_the_pieces_of_its_bucket(counted, site):
    _, recipe = counted()

    def rows(length, **changes):
        changes |= {"schedule__mixture": {length: 1}, "schedule__tokens_per_step": 64, **LAYOUTS["drop"]}
        plan = plan_recipe(recipe(**changes), site)
        return [row for batch in served(plan, site) for row in batch.targets.tolist()]

    cut = rows(16, **LAYOUTS["cut"])
    assert sorted(cut) == sorted(row[at : at + 16] for row in rows(64) for at in range(0, 64, 16))
    assert sum(a[-1] + 1 == b[0] for a, b in itertools.pairwise(cut)) < len(cut) / 50
    ends = {(given[-1], len(given)) for given in map(tuple, rows(8))}
    joined = [row[at : at + 8] for row in rows(32, **LAYOUTS["join"]) for at in range(0, 32, 8)]
    assert sum((piece[-1], 8) in ends for piece in joined) >= len(joined) - 8 > 100


@pytest.mark.parametrize("name", ["decompose", "best-fit", "join"])
@pytest.mark.parametrize("world_size", [2, 4])
def test_ranks_take_contiguous_runs_of_the_same_global_batches(name, world_size, counted, site):
    plan = plan_recipe(counted()[1](**LAYOUTS[name]), site)
    ranks = [served(plan, site, rank=rank, world_size=world_size) for rank in range(world_size)]
    for whole, *parts in zip(served(plan, site), *ranks, strict=True):
        assert torch.cat([part.inputs for part in parts]).equal(whole.inputs)
        assert torch.cat([part.targets for part in parts]).equal(whole.targets)
        assert {part.step_targets for part in parts} == {whole.step_targets}


def test_a_rank_count_that_does_not_divide_a_step_is_refused_with_those_that_do(counted, site):
    with pytest.raises(UserError, match="These counts would work: 1, 2, 4"):
        Loader(plan_recipe(counted()[1](), site), site, world_size=3)


@pytest.mark.parametrize("name", ["decompose", "best-fit"])
def test_repeats_come_after_the_first_pass_freshly_shuffled_and_are_reported(name, counted, site):
    plan = plan_recipe(counted()[1](schedule__max_repeats=1, schedule__mixture={64: 1}, **LAYOUTS[name]), site)
    batches = served(plan, site)
    rows = [tuple(row) for batch in batches for row in batch.targets.tolist()]
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    assert len(set(first)) >= len(first) - 1
    assert sum(a == b for a, b in zip(first, second, strict=False)) < 10
    pairs = pairs_of(batches)
    assert pairs.pop((0, -100), 0) == plan.ledger.padding
    assert (len(pairs), pairs.total() - len(pairs), max(pairs.values())) == (
        plan.ledger.trained,
        plan.ledger.repeated,
        2,
    )


@pytest.mark.parametrize("repeats", [0, 2])
def test_the_ledger_counts_the_padding_of_just_the_rows_of_remainders_that_are_drawn(repeats, tmp_path, site):
    counting_corpus(tmp_path / "c", np.random.default_rng(0).integers(20, 60, 200))
    settings = {"data__tokenizer": counting_tokenizer(tmp_path), "layout__min_length": 64, "data__bos": START}
    settings |= {"schedule__tokens_per_step": 256, "schedule__steps": 11 + 30 * repeats}
    plan = plan_recipe(recipe_for(tmp_path / "c", schedule__max_repeats=repeats, **settings), site)
    pairs, ledger = pairs_of(served(plan, site)), plan.ledger
    assert pairs.pop((0, -100)) == ledger.padding
    assert (len(pairs), pairs.total()) == (ledger.trained, ledger.trained + ledger.repeated)
    assert any("are padding" in warning for warning in plan.warnings)


def test_a_changed_mixture_or_weights_under_the_same_name_is_a_new_run(counted, site):
    _, recipe = counted()
    changes = [
        {},
        {"schedule__mixture": "equal"},
        {"data__sources__0__weight": 1, "data__sources__1__weight": 1},
        {"seed": 1},
    ]
    names = [choose_run(recipe(**change), site).name for change in changes]
    assert len(set(names)) == 4
    assert choose_run(recipe(train__checkpoint_every=7, eval__every=3), site).name == names[0]


@pytest.mark.parametrize("name", ["decompose", "concat"])
def test_trace_names_the_record_behind_each_row(name, counted, site):
    documents, recipe = counted()
    plan = plan_recipe(recipe(**LAYOUTS[name]), site)
    by_source = {"short": documents[:300], "long": documents[300:]}
    for batch in served(plan, site)[::9]:
        spans = trace_step(plan, site, batch.step)
        traced = [id for s in spans for id in by_source[s.source][s.record - 1][s.offset : s.offset + s.tokens]]
        assert traced == batch.targets[batch.targets >= 0].tolist()
        assert {span.file for span in spans} == {"ids.ds"}


@pytest.mark.parametrize("name", ["decompose", "best-fit"])
def test_shards_beyond_the_limit_on_mappings_give_the_same_batches_and_displace_none(name, counted, site, monkeypatch):
    plan = plan_recipe(counted()[1](**LAYOUTS[name]), site)
    expected = pairs_of(served(plan, site))
    monkeypatch.setattr("ddpipe.layout.access.MAPPINGS", 2)
    mapped, found, files = set(), Counter(), psutil.Process().num_fds()
    with Loader(plan, site) as loader:
        assert len(loader.access.shards) > 4
        for step in range(plan.steps):
            found += pairs_of([loader.batch(step)])
            mapped |= set(re.findall(f"{site.workspace}/shards/.*", Path("/proc/self/maps").read_text()))
        assert psutil.Process().num_fds() <= files
    assert (found, len(mapped)) == (expected, 2)


@pytest.mark.parametrize("name", ["decompose", "concat", "best-fit"])
def test_ten_files_of_one_kind_and_then_ten_of_another_are_evenly_mixed_in_every_window(
    name, tmp_path, site, monkeypatch
):
    monkeypatch.setattr("ddpipe.data.units.TINY_BYTES", 0)
    monkeypatch.setattr("ddpipe.layout.layout.GROUP_SHARDS", 3)
    for number in range(20):
        counting_corpus(tmp_path / "c" / f"{number:02}", [16, 32, 48, 64, 112] * 20, start=1 + 10_000 * number)
    settings = {"data__tokenizer": counting_tokenizer(tmp_path), "layout__max_length": 64, **LAYOUTS[name]}
    batches = served(plan_recipe(recipe_for(tmp_path / "c", **settings), site), site)
    later = np.array([(batch.targets > 100_000).sum() / (batch.targets > 0).sum() for batch in batches])
    # Ten steps have 160 rows or more, so chance alone moves their share by about 0.04.
    assert len(later) > 100
    assert np.abs(np.convolve(later, np.ones(10) / 10, "valid") - 0.5).max() < 0.15


def test_long_rows_are_served_as_short_ones_are(tmp_path, site):
    documents = counting_corpus(tmp_path / "c", [4096 + 2048 + 1024] * 4)
    lengths = {"layout__min_length": 1024, "layout__max_length": 4096, "schedule__tokens_per_step": 4096}
    recipe = recipe_for(tmp_path / "c", data__tokenizer=counting_tokenizer(tmp_path), data__bos=START, **lengths)
    expected = Counter(pair for ids in documents for pair in itertools.pairwise([START, *ids]))
    assert pairs_of(served(plan_recipe(recipe, site), site)) == expected
