"""A set-up's memory and time on a kind of GPU, and the choice among set-ups. Needs no torch.

The trainer and `ddpipe plan` both call `choose`. Memory is counted, tensor by tensor. Time rests on fitted rates.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ddpipe.model.config import divisors
from ddpipe.recipe import Site
from ddpipe.train.gpus import GPUS, NETWORK, Gpu
from ddpipe.train.setup import Setup, Work

LARGEST_MICRO_BATCH = 2**15
"""More tokens make no kernel faster, and twice as many rows of one token overflow a CUDA grid."""
CPU_MICRO_BATCH = 2048
"""Eager kernels slow down once their tensors outgrow the cache. Compiled bf16 gains from twice as many tokens."""
SMALLEST_MICRO_BATCH = 512
ERROR = 0.15
"""The most that the count of memory is off by, as far as the tests know."""
HOP = 1e-5
"""An assumed latency, in seconds for each rank in a collective."""


@dataclass(frozen=True)
class Estimate:
    work: Work
    gpu: Gpu
    setup: Setup

    @property
    def memory(self) -> int:
        """Bytes on one device, at the peak of the step that takes most."""
        return max(map(self.memory_at, self.work.steps))

    @property
    def fits(self) -> bool:
        return self.memory <= self.gpu.room

    @property
    def seconds(self) -> float:
        """Of all steps."""
        return sum(steps * self.seconds_at(length) for length, steps in self.work.steps.items())

    def memory_at(self, length: int) -> int:
        work, setup, model, size = self.work, self.setup, self.work.model, self.gpu.itemsize
        whole, block, table = model.parameters, model.block_parameters, model.vocab_size * model.width
        root, share = whole - model.layers * block, whole / setup.shard_group
        passes, tokens = setup.passes(length, work.tokens)

        state = 12 * share - 4 * work.muon * model.layers * block / setup.shard_group
        if setup.ranks == 1:
            copies, reducing = size * whole * (size < 4), 0.0
        else:  # A block's weights are gathered into one buffer and copied out of it, while the next are on their way.
            copies = size * (whole if setup.gathered else root + 2 * block * (setup.shard_group > 1))
            reducing = 4 * (root + block)
        # Gradients are fp32. Only a later pass meets those of an earlier one.
        gradients = 4 * whole if setup.gathered and passes > 1 else 4 * share
        earlier = gradients * (passes > 1)

        kept, passing = self._activations(length, tokens)
        # The logits of a chunk, with their gradient; and the head's gradient, before and after it is scaled.
        chunk = min(model.loss_chunk(self.gpu.cuda), setup.tile(length) or tokens) * model.vocab_size
        logits = chunk * (2 * size + 4 * (not self.gpu.cuda) if setup.compiled else 4 + 2 * size * (size < 4))
        at_the_loss = earlier + kept + max(logits + (4 + size * (size < 4)) * table, (8 + size * (size < 4)) * table)
        in_a_block = earlier + kept + passing + size * (table + block) + 4 * block * (setup.ranks > 1)
        at_the_end = gradients + size * root + reducing
        return int(state + copies + max(at_the_loss, in_a_block, at_the_end))

    def _activations(self, length: int, tokens: int) -> tuple[float, float]:
        """The bytes that a pass keeps for its backward pass, and those that one block adds while that runs."""
        setup, model, size = self.setup, self.work.model, self.gpu.itemsize
        width, ranks, tile = model.width, setup.ranks_at(length), setup.tile(length)
        queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
        heads, kv_heads = (ranks * count * model.head_size for count in model.heads_of_one(ranks))
        # Attention's operands and result. Masked rows may be gathered and padded, or need keys for every head.
        attention = 2 * heads + 2 * (heads if self.work.masked else kv_heads)
        # A CPU's own kernel works on fp32 copies of them.
        on_sdpa = not self.gpu.cuda and not (setup.compiled and size < 4)
        attention *= 4 // size if on_sdpa else 1
        # The input of the output matrix is attention's own result, unless it was moved or cast in between.
        moved = queries * (ranks > 1 or (on_sdpa and (self.work.masked or size < 4)))
        # The norms' inputs, the matmuls' inputs and the gate's two halves. A norm of queries keeps the values too.
        normed = 2 * width + model.qk_norm * (queries + keys)
        dense = normed + 2 * width + (2 + model.gated) * model.hidden + model.qk_norm * keys * bool(ranks > 1 or tile)
        # Unfused, the gate keeps its result too, and a norm keeps fp32 copies.
        extra = 0 if setup.compiled else model.hidden + normed * ((4 if model.norm == "layer" else 8) / size - 1)
        full, light = attention + moved + dense + extra, attention + moved + width

        again = setup.recompute.get(length, 0)
        wholly = max(0, again - model.layers)
        partly = min(again, model.layers) - wholly
        kept = wholly * width + partly * light + (model.layers - wholly - partly) * full + 4 * width
        run = (tile or tokens) / tokens
        passing = max(run * 3 * model.hidden, attention)
        if again >= model.layers:  # else the last blocks' activations are freed before the first are recomputed
            passing += run * (dense + extra) if partly else full
        return size * tokens * kept, size * tokens * passing

    def seconds_at(self, length: int) -> float:
        work, setup, gpu, model = self.work, self.setup, self.gpu, self.work.model
        (passes, tokens), own = setup.passes(length, work.tokens), work.tokens // setup.ranks
        ranks, again = setup.ranks_at(length), setup.recompute.get(length, 0) / model.layers
        blocks = model.layers * model.block_parameters

        # Narrow blocks spend more on norms and gates, and small passes on starting kernels.
        run = setup.tile(length) or tokens
        rate = gpu.flops * gpu.dense * model.width / (model.width + 300) * run / (run + 500)
        dense = (6 + 2 * min(again, 1)) * blocks / (1.25 if work.fp8 else 1) + 6 * model.vocab_size * model.width
        heads, kv_heads = model.heads_of_one(ranks)
        attention = (12 + 4 * max(0, again - 1)) * model.layers * ranks * heads * model.head_size
        compute = own * (dense / rate + attention * (work.context(length) + 1) / (gpu.flops * gpu.attention))

        # Nothing hides a row's exchanges: two in each block and direction.
        sent = own * gpu.itemsize * (ranks - 1) * 2 * (heads + kv_heads) * model.head_size
        link = gpu.link_among(ranks) if ranks <= gpu.node else min(gpu.link, NETWORK)
        rows = sent / link + 2 * passes * HOP * (ranks - 1)
        rows *= model.layers * (2 + max(0, again - 1))

        # A pass hides four fifths of the weights' and gradients' exchange at best.
        group, replicas = setup.shard_group, setup.ranks // setup.shard_group
        gathers, times = (1, 1) if setup.gathered else (2, passes)
        within = gpu.link_among(group) if group <= gpu.node else min(gpu.link, gpu.node * NETWORK / 2)
        between_nodes = min(gpu.link, NETWORK * max(1, gpu.node / group / 2))
        across = gpu.link_among(setup.ranks) if setup.ranks <= gpu.node else between_nodes
        each = (gathers * gpu.itemsize + 4) * model.parameters * (1 - 1 / group) / within
        each += (gathers + 1) * model.layers * HOP * (group - 1)
        once = 8 * model.parameters / group * (1 - 1 / replicas) / across
        once += 2 * model.layers * HOP * math.log2(replicas)  # an all-reduce runs on a tree
        exposed = sum(max(wait / 5, wait - compute / passes) * n for wait, n in ((each, times - 1), (each + once, 1)))

        # AdamW waits for memory as long as this many FLOPs take. Muon's five iterations are matmuls.
        update = (10_000 * model.parameters + work.muon * 50 * model.width * blocks) / group / gpu.flops
        return compute + rows + exposed + update


def choose(work: Work, gpu: Gpu, ranks: int, site: Site) -> Estimate:
    """The fastest set-up that fits and keeps to the site's settings. If none fits, the smallest."""
    found = []
    for setup in _divisions(work, gpu, ranks, site):
        for micro_batch in _micro_batches(work, gpu, setup, site):
            estimate = _recomputing(Estimate(work, gpu, replace(setup, micro_batch=micro_batch)), site)
            found.append(estimate)
            if estimate.fits and not estimate.setup.recompute:
                break
    fitting = [estimate for estimate in found if estimate.fits]
    return min(fitting, key=lambda own: own.seconds) if fitting else min(found, key=lambda own: own.memory)


def _divisions(work: Work, gpu: Gpu, ranks: int, site: Site) -> Iterator[Setup]:
    """The ways to divide weights and rows, each still to get its micro-batch."""
    longest = work.longest
    most = math.gcd(ranks, longest)
    # Fewer would leave a rank without a row, or with more of one than the site allows in a pass.
    fewest = max(ranks // math.gcd(ranks, work.tokens // longest), site.ranks_per_row or 1)
    fewest = min(most, max(fewest, -(-longest // (site.micro_batch or longest))))
    sharing = [count for count in divisors(most) if count >= fewest]
    groups = [site.shard_group] if site.shard_group else divisors(ranks)[::-1]
    compiled = gpu.cuda if site.compile is None else site.compile
    for count, group, gathered in itertools.product(sharing, groups, [True, False] if ranks > 1 else [False]):
        yield Setup(ranks, group, gathered, longest // count, 0, compiled)


def _micro_batches(work: Work, gpu: Gpu, setup: Setup, site: Site) -> list[int]:
    """From the largest down: whole pieces that divide a step, and then halves of one."""
    own, shortest = work.tokens // setup.ranks, setup.held(min(work.steps))
    if site.micro_batch:
        return [min(own, max(site.micro_batch, shortest))]
    most = LARGEST_MICRO_BATCH if gpu.cuda else CPU_MICRO_BATCH * (2 if setup.compiled and gpu.itemsize == 2 else 1)
    sizes = {count * setup.piece for count in divisors(own // setup.piece)} | set(divisors(setup.piece))
    least = min(SMALLEST_MICRO_BATCH, setup.piece)
    return sorted((size for size in sizes if least <= size <= most), reverse=True)


def _recomputing(estimate: Estimate, site: Site) -> Estimate:
    """With the least recomputation that each length needs. A pass of several rows should be made smaller instead."""
    setup, most, room = estimate.setup, 2 * estimate.work.model.layers, estimate.gpu.room

    def with_(recompute: dict[int, int]) -> Estimate:
        return replace(estimate, setup=replace(setup, recompute=recompute))

    def needed(length: int) -> int:
        if site.recompute:
            return most
        if estimate.memory_at(length) <= room or (setup.rows_at(length) > 1 and not site.micro_batch):
            return 0
        return bisect.bisect_left(range(most), True, key=lambda n: with_({length: n}).memory_at(length) <= room)

    return with_({length: blocks for length in estimate.work.steps if (blocks := needed(length))})


def no_room(estimate: Estimate, site: Site) -> str:
    """Why the work does not fit, and what would."""
    work, gpu, ranks = estimate.work, estimate.gpu, estimate.setup.ranks
    free, ways = Site(compile=site.compile), []
    flags = " and ".join(
        f"--{name.replace('_', '-')}" for name in ("micro_batch", "shard_group") if getattr(site, name)
    )
    counts = [count for count in divisors(work.tokens) if ranks < count <= 4096] if gpu.cuda else []
    if counts and choose(work, gpu, counts[-1], free).fits:
        ways.append(f"{next(count for count in counts if choose(work, gpu, count, free).fits)} such GPUs")
    larger = sorted((own for own in GPUS.values() if gpu.cuda and own.memory > gpu.memory), key=lambda own: own.memory)
    larger = [other.in_fp32() if gpu.itemsize == 4 else other for other in larger]
    if other := next((own for own in larger if choose(work, own, ranks, free).fits), None):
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
        f"training {work.model.parameters:,} parameters on rows of {work.longest} tokens does not fit in memory on "
        f"{ranks} x {gpu.name}. It takes an estimated {estimate.memory / 1e9:,.1f} GB on each, where "
        f"{gpu.room / 1e9:,.1f} GB can be used. " + remedy
    )
