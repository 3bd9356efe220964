"""Estimates a parallelism plan's memory and time on a kind of GPU, and chooses a plan. Does not import torch.

The trainer and `ddpipe plan` both call `choose`. Memory is counted tensor by tensor. Time rests on throughputs that are
fitted to published runs.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ddpipe.model.config import divisors, heads_per_rank, loss_chunk_size
from ddpipe.recipe import Site
from ddpipe.recipe.training import DEFAULT_LORA_RANK
from ddpipe.train.gpus import GPUS, HOST_LINK, NETWORK, Gpu
from ddpipe.train.setup import Setup, Work, keeps_rows_whole

LARGEST_MICRO_BATCH = 2**15
"""More tokens make no kernel faster, and twice as many rows of one token overflow a CUDA grid."""
CPU_MICRO_BATCH = 2048
"""Eager kernels slow down once their tensors outgrow the cache. Compiled bf16 gains from twice as many tokens."""
SMALLEST_MICRO_BATCH = 512
MEMORY_ERROR = 0.15
"""The largest relative error of the memory estimate that the tests allow."""
HOP_LATENCY = 1e-5
"""An assumed latency, in seconds for each rank in a collective."""


@dataclass(frozen=True)
class Estimate:
    work: Work
    gpu: Gpu
    setup: Setup

    @property
    def is_known(self) -> bool:
        """For a model that transformers runs, the figures are a dense model's. They only guide the choice of a plan."""
        return not self.work.model.transformers

    @property
    def memory(self) -> int:
        """The peak memory of one device in bytes, over all lengths."""
        return max(map(self.memory_at, self.work.steps))

    @property
    def host_memory(self) -> int:
        """The most bytes of activations that one rank offloads."""
        return max(map(self._offloaded_bytes, self.work.steps))

    @property
    def fits(self) -> bool:
        return self.memory <= self.gpu.room

    @property
    def seconds(self) -> float:
        """The time of all steps."""
        return sum(steps * self.seconds_at(length) for length, steps in self.work.steps.items())

    def memory_at(self, length: int) -> int:
        work, setup, model, size = self.work, self.setup, self.work.model, self.gpu.itemsize
        whole, block, trained = model.parameters, model.block_parameters, work.trained
        root, all_trained = whole - model.layers * block, model.layers * trained.block + trained.root
        share = all_trained / setup.shard_group
        micro_batches, tokens = setup.accumulation(length, work.tokens)

        state = (12 + 4 * bool(work.distill)) * share - 4 * work.muon * model.layers * block / setup.shard_group
        if work.lora_rank:  # the frozen weights, in the precision of the matmuls
            state += size * (whole - trained.root) / setup.shard_group
        if setup.ranks == 1:
            copies, reducing = size * all_trained * (size < 4), 0.0
        else:  # A block's weights are all-gathered into a buffer and copied out, while the next block's are prefetched.
            copies = size * (whole if setup.keep_unsharded else root + 2 * block * (setup.shard_group > 1))
            reducing = 4 * (trained.root + trained.block)
        # Gradients are fp32. Only under gradient accumulation do they exist during a forward pass.
        gradients = 4 * all_trained if setup.keep_unsharded and micro_batches > 1 else 4 * share
        accumulated = gradients * (micro_batches > 1)

        kept, transient = self._activations(length, tokens)
        # The logits of a chunk, with their gradient; and the head's gradient, before and after it is scaled.
        chunk_tokens = loss_chunk_size(model.vocab_size, model.width, self.gpu.cuda)
        chunk = min(chunk_tokens, setup.tile(length) or tokens) * model.vocab_size
        logits = chunk * (2 * size + 4 * (not self.gpu.cuda) if setup.compiled else 4 + 2 * size * (size < 4))
        head = max(logits + (4 + size * (size < 4)) * trained.head, (8 + size * (size < 4)) * trained.head)
        at_the_loss = accumulated + kept + head
        in_a_block = accumulated + kept + transient + size * (trained.head + trained.block)
        in_a_block += 4 * trained.block * (setup.ranks > 1)
        at_the_end = gradients + size * trained.root + reducing
        return int(state + copies + max(at_the_loss, in_a_block, at_the_end))

    def _offloaded_bytes(self, length: int) -> int:
        """In one micro-batch."""
        model, tokens = self.work.model, self.setup.accumulation(length, self.work.tokens)[1]
        return self.setup.offloaded(length, model.layers) * tokens * model.width * self.gpu.itemsize

    def _activations(self, length: int, tokens: int) -> tuple[float, float]:
        """The bytes that a forward pass saves for the backward pass, and those that one block adds during that."""
        setup, model, size = self.setup, self.work.model, self.gpu.itemsize
        width, ranks, tile = model.width, setup.ranks_at(length), setup.tile(length)
        queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
        local_heads = heads_per_rank(model.heads, model.kv_heads, ranks)
        heads, kv_heads = (ranks * count * model.head_size for count in local_heads)
        # Attention's inputs and output. Masked rows may be gathered and padded, or need keys for every head.
        attention = 2 * heads + 2 * (heads if self.work.is_masked(length) else kv_heads)
        # On a CPU, sdpa works on fp32 copies of them.
        on_sdpa = not self.gpu.cuda and not (setup.compiled and size < 4)
        attention *= 4 // size if on_sdpa else 1
        # The output projection's input is attention's output itself, unless that was moved or cast in between.
        moved = queries * (ranks > 1 or (on_sdpa and (self.work.is_masked(length) or size < 4)))
        # The norms' inputs, the matmuls' inputs and SwiGLU's two halves. QK-norm keeps the values alive too.
        normed = 2 * width + model.qk_norm * (queries + keys)
        dense = normed + 2 * width + (2 + model.gated) * model.hidden + model.qk_norm * keys * bool(ranks > 1 or tile)
        # Without compilation, SwiGLU also saves its activation, and a norm saves fp32 copies.
        extra = 0 if setup.compiled else model.hidden + normed * ((4 if model.norm == "layer" else 8) / size - 1)
        extra += (attention + dense) * (not self.is_known)  # a margin for what such a block may add
        # With QK-norm the values are a view of the whole projection, unless they were moved or joined from tiles.
        viewed = model.qk_norm * (queries + keys) * (ranks == 1 and not tile and not (on_sdpa and size < 4))
        plain_block, selective_block = attention + moved + dense + extra, attention + moved + width + viewed

        level = min(setup.recompute.get(length, 0), 2 * model.layers)
        full = max(0, level - model.layers)
        selective = min(level, model.layers) - full
        kept = full * width + selective * selective_block + (model.layers - full - selective) * plain_block + 4 * width
        tile_share = (tile or tokens) / tokens
        transient = max(tile_share * 3 * model.hidden, attention)
        if level >= model.layers:  # otherwise the last blocks' activations are freed before the first are recomputed
            transient += tile_share * (dense + extra) if selective else plain_block
        return size * tokens * kept - self._offloaded_bytes(length), size * tokens * transient

    def seconds_at(self, length: int) -> float:
        work, setup, gpu, model = self.work, self.setup, self.gpu, self.work.model
        (micro_batches, tokens), local_tokens = setup.accumulation(length, work.tokens), work.tokens // setup.ranks
        cp_size, level = setup.ranks_at(length), min(2, setup.recompute.get(length, 0) / model.layers)
        blocks, trained_blocks = model.layers * model.block_parameters, model.layers * work.trained.block
        trained = trained_blocks + work.trained.root

        # Narrow blocks spend more of their time on norms and activations, and small micro-batches on kernel launches.
        tile = setup.tile(length) or tokens
        throughput = gpu.flops * gpu.dense * model.width / (model.width + 300) * tile / (tile + 500)
        dense = ((4 + 2 * min(level, 1)) * blocks + 2 * trained_blocks) / (1.25 if work.fp8 else 1)
        dense += 4 * model.vocab_size * model.width + 2 * work.trained.head
        dense += 2 * model.parameters * bool(work.distill and length < work.longest)  # the teacher's forward pass
        heads, kv_heads = heads_per_rank(model.heads, model.kv_heads, cp_size)
        attention = (12 + 4 * max(0, level - 1)) * model.layers * cp_size * heads * model.head_size
        attention_seconds = attention * (work.context(length) + 1) / (gpu.flops * gpu.attention)
        compute = local_tokens * (dense / throughput + attention_seconds)

        # Context parallelism has two all-to-alls in each block and direction, and no compute overlaps them.
        sent = local_tokens * gpu.itemsize * (cp_size - 1) * 2 * (heads + kv_heads) * model.head_size
        link = gpu.link_among(cp_size) if cp_size <= gpu.node else min(gpu.link, NETWORK)
        all_to_all = sent / link + 2 * micro_batches * HOP_LATENCY * (cp_size - 1)
        all_to_all *= model.layers * (2 + max(0, level - 1))

        # Compute overlaps at most four fifths of FSDP's communication.
        group, replicas = setup.shard_group, setup.ranks // setup.shard_group
        gathers, times = (1, 1) if setup.keep_unsharded else (2, micro_batches)
        within = gpu.link_among(group) if group <= gpu.node else min(gpu.link, gpu.node * NETWORK / 2)
        between_nodes = min(gpu.link, NETWORK * max(1, gpu.node / group / 2))
        across = gpu.link_among(setup.ranks) if setup.ranks <= gpu.node else between_nodes
        in_group = (gathers * gpu.itemsize * model.parameters + 4 * trained) * (1 - 1 / group) / within
        in_group += (gathers + 1) * model.layers * HOP_LATENCY * (group - 1)
        all_reduce = 8 * trained / group * (1 - 1 / replicas) / across
        all_reduce += 2 * model.layers * HOP_LATENCY * math.log2(replicas)  # it runs on a tree
        waits = (in_group, times - 1), (in_group + all_reduce, 1)
        exposed = sum(max(wait / 5, wait - compute / micro_batches) * count for wait, count in waits)

        # AdamW is memory-bound, and takes as long as this many FLOPs would. Muon's five iterations are matmuls.
        update = (10_000 * trained + work.muon * 50 * model.width * blocks) / group / gpu.flops
        # Offloaded activations travel to the host and back, and no compute overlaps that.
        offload = 2 * micro_batches * self._offloaded_bytes(length) / HOST_LINK
        return compute + all_to_all + exposed + update + offload


def choose(work: Work, gpu: Gpu, ranks: int, site: Site) -> Estimate:
    """The fastest parallelism plan that fits and follows the site's settings. If none fits, the smallest.

    A plan that offloads is the last resort, since the host's memory is unknown here.
    """
    found = []
    for setup in _candidates(work, gpu, ranks, site):
        for micro_batch in _micro_batches(work, gpu, setup, site):
            estimate = _with_checkpointing(Estimate(work, gpu, replace(setup, micro_batch=micro_batch)), site)
            found.append(estimate)
            if estimate.fits and not estimate.setup.recompute:
                break
    if feasible := [estimate for estimate in found if estimate.fits]:
        return min(feasible, key=lambda estimate: (estimate.host_memory > 0, estimate.seconds))
    return min(found, key=lambda estimate: estimate.memory)


def _candidates(work: Work, gpu: Gpu, ranks: int, site: Site) -> Iterator[Setup]:
    """Every combination of context-parallel size and FSDP settings, still without a micro-batch size."""
    longest = work.longest
    most = 1 if work.model.transformers else math.gcd(ranks, longest)
    # A smaller size would leave a rank without a row, or with more of one than the site's micro-batch allows.
    fewest = max(ranks // math.gcd(ranks, work.tokens // longest), site.ranks_per_row or 1)
    fewest = min(most, max(fewest, -(-longest // (site.micro_batch or longest))))
    cp_sizes = [size for size in divisors(most) if size >= fewest]
    groups = [site.shard_group] if site.shard_group else divisors(ranks)[::-1]
    compiled = gpu.cuda if site.compile is None else site.compile
    for cp_size, group, keep_unsharded in itertools.product(cp_sizes, groups, [True, False] if ranks > 1 else [False]):
        yield Setup(ranks, group, keep_unsharded, longest // cp_size, 0, compiled)


def _micro_batches(work: Work, gpu: Gpu, setup: Setup, site: Site) -> list[int]:
    """Micro-batch sizes, largest first: multiples of the longest local row that divide a step, then its divisors."""
    local_tokens, longest = work.tokens // setup.ranks, setup.max_local_length
    if site.micro_batch:
        return [min(local_tokens, max(site.micro_batch, setup.local_length(min(work.steps))))]
    most = LARGEST_MICRO_BATCH if gpu.cuda else CPU_MICRO_BATCH * (2 if setup.compiled and gpu.itemsize == 2 else 1)
    sizes = {count * longest for count in divisors(local_tokens // longest)} | set(divisors(longest))
    least = min(SMALLEST_MICRO_BATCH, longest)
    return sorted((size for size in sizes if least <= size <= most), reverse=True)


def _with_checkpointing(estimate: Estimate, site: Site) -> Estimate:
    """Adds the least activation checkpointing that each length needs.

    A micro-batch of several rows gets none, since it is faster to make it smaller, unless the site fixes its size.
    """
    setup, layers, room = estimate.setup, estimate.work.model.layers, estimate.gpu.room
    least, most = 2 * layers * site.recompute, (3 if estimate.gpu.cuda else 2) * layers  # a CPU has nowhere to offload

    def with_(recompute: dict[int, int]) -> Estimate:
        return replace(estimate, setup=replace(setup, recompute=recompute))

    def needed(length: int) -> int:
        if estimate.memory_at(length) <= room or (setup.rows_at(length) > 1 and not site.micro_batch):
            return least
        return bisect.bisect_left(range(most), True, least, key=lambda n: with_({length: n}).memory_at(length) <= room)

    return with_({length: level for length in estimate.work.steps if (level := needed(length))})


def no_room(estimate: Estimate, site: Site) -> str:
    """Explains that the work does not fit in memory, and what would."""
    work, gpu, ranks = estimate.work, estimate.gpu, estimate.setup.ranks
    free, ways = Site(compile=site.compile), []
    flags = " and ".join(
        f"--{name.replace('_', '-')}" for name in ("micro_batch", "shard_group") if getattr(site, name)
    )
    with_lora = replace(work, lora_rank=DEFAULT_LORA_RANK, muon=False)
    if work.pretrained and not work.lora_rank and choose(with_lora, gpu, ranks, free).fits:
        ways.append("`train.weights: lora`")
    counts = [count for count in divisors(work.tokens) if ranks < count <= 4096] if gpu.cuda else []
    if work.model.transformers:
        counts = [count for count in counts if keeps_rows_whole(work.tokens, work.longest, count)]
    if counts and choose(work, gpu, counts[-1], free).fits:
        ways.append(f"{next(count for count in counts if choose(work, gpu, count, free).fits)} such GPUs")
    by_memory = sorted(GPUS.values(), key=lambda kind: kind.memory)
    larger = [kind for kind in by_memory if gpu.cuda and kind.memory > gpu.memory]
    larger = [kind.in_fp32() if gpu.itemsize == 4 else kind for kind in larger]
    if other := next((kind for kind in larger if choose(work, kind, ranks, free).fits), None):
        ways.append(f"{ranks} x {other.name}")
    for length in divisors(work.longest)[-2::-1]:
        if length >= 256 and choose(replace(work, steps={length: 1}), gpu, ranks, free).fits:
            ways.append(f"a layout.max_length of {length}")
            break
    remedy = f"{f'Without {flags}, any' if flags else 'Any'} of these would fit: {'; '.join(ways)}."
    if flags and choose(work, gpu, ranks, free).fits:
        remedy = f"It would fit without {flags}."
    elif not ways:
        remedy = "Use more GPUs or a smaller model."
    return (
        f"training {work.model.parameters:,} parameters{' with LoRA' * bool(work.lora_rank)} on rows of {work.longest} "
        f"tokens does not fit in memory on {ranks} x {gpu.name}. It takes an estimated "
        f"{estimate.memory / 1e9:,.1f} GB on each, where {gpu.room / 1e9:,.1f} GB can be used. " + remedy
    )
