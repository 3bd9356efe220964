"""CUDA's kernels cannot run here. Stand-ins with their signatures and checks show what they are given."""

import importlib
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention, varlen

from ddpipe.errors import UserError
from ddpipe.model import backends
from ddpipe.model.attention import SDPA, Segments, attend
from ddpipe.model.config import ModelConfig
from ddpipe.model.tiled import tiled
from tests.helpers import write

CPU = torch.device("cpu")
CONFIG = ModelConfig.preset("tiny", 256, 64).model_copy(update={"heads": 4, "kv_heads": 2, "head_size": 8})


def by_the_book(q, k, v, edges):
    """One softmax under one mask."""
    place = torch.arange(len(q))
    document = torch.bucketize(place, torch.as_tensor(edges), right=True)
    hidden = (document[:, None] != document) | (place[:, None] < place)
    k, v = (part.repeat_interleave(q.size(1) // k.size(1), 1) for part in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.size(2) ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)


def dense_kernel(q, k, v, causal):
    assert causal and q.ndim == 4 and all(part.stride(-1) == 1 for part in (q, k, v))
    return torch.stack([by_the_book(*row, [0]) for row in zip(q, k, v, strict=True)])


def varlen_kernel(q, k, v, edges, key_edges, longest, key_longest, causal):
    assert causal and q.ndim == 3 and edges.dtype == torch.int32 and edges.is_contiguous()
    assert torch.equal(edges, key_edges) and (edges[0], edges[-1]) == (0, len(q))
    assert type(longest) is int and longest == key_longest == edges.diff().max()
    return by_the_book(q, k, v, edges)


def generation_2():
    def dense(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
        return dense_kernel(q, k, v, causal)

    def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, causal=False):
        return varlen_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)

    return SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=packed)


def generation_4():
    def dense(q, k, v, qv=None, softmax_scale=None, causal=False):
        return dense_kernel(q, k, v, causal), None

    def packed(
        q,
        k,
        v,
        qv=None,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=None,
        max_seqlen_k=None,
        causal=False,
    ):
        return varlen_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal), None

    return SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=packed)


@pytest.fixture(params=["sdpa", "tiled", "flash-attn-2", "flash-attn-4", "flash", "varlen", "varlen-2.11"])
def backend(request, monkeypatch):
    def operator(q, k, v, edges, key_edges, longest, key_longest, causal, *_):
        return varlen_kernel(q, k, v, edges, key_edges, longest, key_longest, causal), None, None

    def older(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size=(-1, -1)):
        assert query.shape == key.shape
        return varlen_kernel(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, window_size == (-1, 0))

    # torch's own `varlen_attn` runs, down to its CUDA operator.
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", operator)
    match request.param:
        case "sdpa":
            return SDPA
        case "tiled":
            return tiled(compiled=False)
        case "flash-attn-2" | "flash-attn-4" as name:
            return backends.from_package(name, generation_2() if name[-1] == "2" else generation_4())
        case "varlen-2.11":
            monkeypatch.setattr(varlen, "varlen_attn", older)
    return backends.from_torch(request.param.removesuffix("-2.11"))


def problem(tokens):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tokens, heads, 8, generator=generator).requires_grad_() for heads in (4, 2, 2)]


def assert_by_the_book(backend, within, edges):
    parts = problem(edges[-1])
    ours, exact = attend(*parts, backend=backend, within=within), by_the_book(*parts, edges)
    torch.testing.assert_close(ours, exact)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), parts) for out in (ours, exact)), atol=1e-4, rtol=1e-4
    )


def test_every_backend_attends_causally_within_rows_and_segments(backend):
    assert_by_the_book(backend, 16, [0, 16, 32, 48])
    edges = [0, 1, 2, 13, 25, 48]
    assert_by_the_book(backend, Segments(np.array(edges), CPU), edges)


def test_editing_one_document_changes_no_other(backend):
    segments, parts = Segments(np.array([0, 11, 23, 30, 42]), CPU), problem(42)
    edited = [torch.cat([part[:11], 100 * part[11:23], part[23:]]) for part in parts]
    before, after = (attend(*each, backend=backend, within=segments) for each in (parts, edited))
    changed = (before != after).flatten(1).any(1)
    assert changed.tolist() == [11 <= place < 23 for place in range(42)]


@pytest.mark.parametrize("seed", range(5))
def test_documents_of_any_sizes_attend_to_themselves_on_a_cpu(seed):
    sizes = np.exp(np.random.default_rng(seed).uniform(0, 6.5, 12)).astype(int)
    edges = [0, *itertools.accumulate(sizes.tolist())]
    for backend in (SDPA, tiled(compiled=False)):
        assert_by_the_book(backend, Segments(np.array(edges), CPU), edges)


@pytest.mark.parametrize("length", [1, 127, 128, 129, 300])
def test_tiles_cover_rows_of_any_length_with_or_without_documents_in_them(length):
    rows = np.arange(4) * length
    assert_by_the_book(tiled(compiled=False), length, rows)
    edges = np.union1d(rows, np.random.default_rng(length).integers(3 * length, size=5))
    assert_by_the_book(tiled(compiled=False), Segments(edges, CPU), edges)


@pytest.mark.slow
def test_compiled_tiles_take_any_rows_and_documents_after_one_compilation():
    torch.compiler.reset()
    backend = tiled(compiled=True)
    cases = [512, 64, 2, 300, *(Segments(random_edges(seed), CPU) for seed in range(4))]
    for number, within in enumerate(cases):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert backends.AttentionInputs(CONFIG, within, CPU).error(backend) < backends.TOLERANCE / 2


def test_thousands_of_small_windows_take_few_kernel_calls_and_little_padding():
    cuts = np.random.default_rng(0).integers(2**16, size=300)
    shapes, padded, _ = Segments(np.union1d(cuts, np.arange(0, 2**16 + 1, 32)), CPU).batches
    assert len(shapes) < 10
    assert len(padded) < 1.05 * 2**16


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("length", [1, 64])
def test_the_check_passes_bf16_rounding(masked, length):
    within = Segments(np.union1d([1, 40], np.arange(0, 257, length)), CPU) if masked else length
    assert backends.AttentionInputs(CONFIG, within, CPU).error(SDPA) < backends.TOLERANCE / 2


def random_edges(seed):
    sizes = np.exp(np.random.default_rng(seed).uniform(0, 6.5, 12)).astype(int)
    return np.cumsum([0, *(128 * (sizes // 100 + 1) if seed % 2 else sizes)])


@pytest.mark.parametrize("seed", range(6))
def test_the_block_mask_is_the_one_that_torch_finds_by_trying_every_pair(seed):
    edges = random_edges(seed)
    edges = np.append(edges, edges[-1] // 128 * 128 + 256)  # torch takes no block at a ragged end for whole
    document = torch.bucketize(torch.arange(edges[-1]), torch.tensor(edges), right=True)
    ours = Segments(edges, CPU).block_mask
    exact = flex_attention.create_block_mask(
        lambda row, head, query, key: (document[query] == document[key]) & (key <= query),
        1,
        1,
        *[len(document)] * 2,
        CPU,
    )
    for kind in ("kv", "full_kv", "q", "full_q"):
        found = (
            zip(getattr(mask, f"{kind}_num_blocks")[0, 0], getattr(mask, f"{kind}_indices")[0, 0], strict=True)
            for mask in (ours, exact)
        )
        listed, true = ([blocks[:count].tolist() for count, blocks in lists] for lists in found)
        assert listed == true, kind


@pytest.mark.slow
@torch.no_grad()
def test_compiled_flex_attends_within_any_segments_after_one_compilation():
    """On a CPU it has no backward pass."""
    flex, parts = backends.from_torch("flex"), [part.detach().repeat(1, 1, 2) for part in problem(700)]
    for number, edges in enumerate([[0, 1, 2, 130, 640, 700], [0, 700], [0, 256, 699, 700]]):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = attend(*parts, backend=flex, within=Segments(np.array(edges), CPU))
        torch.testing.assert_close(found, by_the_book(*parts, edges))


@pytest.fixture
def rivals(monkeypatch):
    """Backends that are all there, with these times on plain and on masked rows."""

    def load(name, device):
        if name == "tiled":
            raise backends.UnavailableError
        if name == "flash-attn-4":  # forgets the mask
            return SDPA._replace(name=name, segments=lambda q, k, v, _: SDPA.rows(q[None], k[None], v[None])[0])
        return SDPA if name == "sdpa" else SDPA._replace(name=name)

    plain = {"flash-attn-4": 1, "cudnn": 2, "flash-attn-3": 3, "flash-attn-2": 4, "flash": 5}
    masked = {"flash-attn-4": 1, "flex": 2, "varlen": 3, "flash-attn-3": 4, "flash-attn-2": 5}
    monkeypatch.setattr(backends, "load", load)
    monkeypatch.setattr(
        backends.AttentionInputs,
        "seconds",
        lambda inputs, backend: (plain if inputs.within == 64 else masked)[backend.name],
    )


def chosen(wanted="auto", masked=False, compiled=True, dtype=torch.bfloat16):
    within = Segments(np.array([0, 9, 64, 128]), CPU) if masked else 64
    return backends.choose_backend(wanted, CONFIG, {within: 1}, CPU, compiled, dtype=dtype).name


def test_auto_takes_the_fastest_backend_that_is_right_for_the_rows_at_hand(rivals, caplog):
    assert (chosen(), chosen(masked=True), chosen(masked=True, compiled=False)) == ("flash-attn-4", "flex", "varlen")
    assert "flash-attn-4 does not work here: its results are off" in caplog.text


def test_a_kernel_for_plain_rows_does_not_leave_masked_ones_with_a_slow_one(rivals):
    assert (chosen("cudnn"), chosen("cudnn", masked=True), chosen("varlen", masked=True)) == ("cudnn", "flex", "varlen")


def test_a_model_in_fp32_gets_no_kernel_for_bf16(rivals):
    assert chosen(dtype=torch.float32) == chosen(masked=True, dtype=torch.float32) == "sdpa"
    with pytest.raises(UserError, match="cudnn does not work here: it computes in bf16, and this model in fp32"):
        chosen("cudnn", dtype=torch.float32)


@pytest.fixture
def packages(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in ("flash_attn", "flash_attn.cute"):
        sys.modules.pop(name, None)


def test_flash_attn_2s_early_cute_folder_is_not_taken_for_flash_attn_4(packages, caplog):
    write(packages / "flash_attn/__init__.py", "flash_attn_func = flash_attn_varlen_func = print")
    write(packages / "flash_attn/cute/__init__.py", "import cutlass")
    assert chosen(compiled=False) == "sdpa" and not caplog.text
    write(packages / "flash_attn_4-4.0.dist-info/METADATA", "Name: flash-attn-4\nVersion: 4.0")
    importlib.invalidate_caches()
    assert (
        chosen(compiled=False) == "sdpa" and "flash-attn-4 does not work here: No module named 'cutlass'" in caplog.text
    )


def test_flash_attn_4_alone_is_not_taken_for_flash_attn_2(packages):
    write(packages / "flash_attn/cute/__init__.py", "flash_attn_func = flash_attn_varlen_func = print")
    write(packages / "flash_attn_4-4.0.dist-info/METADATA", "Name: flash-attn-4\nVersion: 4.0")
    for name, cause in (("flash-attn-2", "not installed"), ("flash-attn-4", "needs a CUDA GPU")):
        with pytest.raises(backends.UnavailableError, match=cause):
            backends.load(name, CPU)


@pytest.mark.parametrize("fault", ["raise ImportError('undefined symbol: _ZN3c10')", "import flash_attn_2_cuda"])
def test_a_flash_attn_that_fails_on_import_leaves_torchs_kernels(fault, tmp_path, monkeypatch, caplog):
    (tmp_path / "flash_attn.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    assert chosen(compiled=False) == "sdpa"
    assert "flash-attn-2 does not work here" in caplog.text
    with pytest.raises(UserError, match="flash-attn-2 does not work here"):
        chosen("flash-attn-2")


@pytest.mark.parametrize(("name", "cause"), [("cudnn", "needs a CUDA GPU"), ("fast", "no such backend")])
def test_a_backend_that_cannot_be_had_is_refused(name, cause):
    with pytest.raises(UserError, match=cause):
        chosen(name)
