"""`ddpipe check`: tests this machine's kernels against fp32, and measures the trainer's speed, with no data or network.

`Checker.parts` gives the order. A rented machine may be shut down at any time, so the most important figures come
first, and each is printed as soon as it is known. A CPU runs the same code at a toy size.
"""

import gc
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import torch
import torch.distributed as dist

from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import plan_recipe
from ddpipe.model import backends
from ddpipe.model.attention import Backend, Segments, attend
from ddpipe.model.backends import clock
from ddpipe.model.config import PRESETS, ModelConfig, loss_chunk_size
from ddpipe.model.execution import Execution
from ddpipe.model.loss import linear_cross_entropy
from ddpipe.ranks import fsdp
from ddpipe.ranks.world import World
from ddpipe.recipe import Site, parse_recipe
from ddpipe.recipe.schedule import PAPER_MIXTURES
from ddpipe.runs import metrics
from ddpipe.train import memory_probe
from ddpipe.train.calibrate import mixture_edges
from ddpipe.train.estimate import choose
from ddpipe.train.loader import Loader
from ddpipe.train.memory_probe import fit, probe_batch, synthetic_batch
from ddpipe.train.metrics_logger import MetricsLogger, peak_flops
from ddpipe.train.plain_loop import PlainLoop
from ddpipe.train.precision import fastest_dtype
from ddpipe.train.setup import Work, check_ranks
from ddpipe.train.train_step import TrainStep, this_machine

TARGETS = {"160m": 420_000, "1b": 54_000}
"""Target tokens/s on one H100, on the paper's natural mixture."""
LONG_OVER_SHORT, DATA_WAIT = 1.03, 0.01
"""Targets for the time of a decomposed 8k step over a concat 2k step, and for the share spent waiting for data."""
NODE = 8
"""A preset that is not timed is checked at the micro-batch that it would have on this many such GPUs."""


def check(
    site: Site, presets: list[str], precision: str, profile: bool, world: World, report: Callable[[str], None]
) -> dict[str, Any]:
    backends.check_name(site.attention)
    checker = Checker(site, presets, precision, profile, world, report)
    check_ranks(checker.tokens * world.size, checker.longest, world.size, site)
    for title, part in checker.parts():
        try:
            part()
        except Exception as error:
            if world.size > 1:  # the others may be waiting for this rank
                raise
            checker.judge(False, f"{title}: {error if isinstance(error, UserError) else repr(error)}")
        gc.collect()
        torch.cuda.empty_cache()
    return checker.result | {"seconds": time.perf_counter() - checker.started}


class Checker:
    def __init__(
        self, site: Site, presets: list[str], precision: str, profile: bool, world: World, report: Callable[[str], None]
    ) -> None:
        self.world, self.device, self.cuda = world, world.device, world.device.type == "cuda"
        self.site = site.model_copy(update={"compile": site.compile is not False})
        self.fp8, self.dtype = precision == "fp8", fastest_dtype(precision, world)
        self.profile, self.report, self.started = profile, report, time.perf_counter()
        self.presets = presets or (list(TARGETS) if self.cuda else ["tiny"])
        natural = PAPER_MIXTURES["paper-natural"]
        self.mixture = {length // (1 if self.cuda else 32): int(share) for length, share in natural.items()}
        self.longest = max(self.mixture)
        # On a GPU: one rank's share of the paper's step, and GPT-NeoX's vocabulary.
        self.tokens, self.vocabulary = (65_536, 50_277) if self.cuda else (512, 4096)
        self.timed: list[str] = []
        self.result: dict[str, Any] = {
            "device": world.device_name,
            "ranks": world.size,
            "torch": str(torch.__version__),
            "tokens_per_step": self.tokens,
            "failures": [],
            "tokens_per_s": {},
            "presets": {name: {} for name in self.presets},
            "attention": {},
        }

    def parts(self) -> Iterator[tuple[str, Callable[[], None]]]:
        size = "" if self.cuda else " This is a toy size, whose speeds say nothing about a GPU."
        self.say(
            f"{self.world.size} x {self.world.device_name}, torch {torch.__version__}. "
            f"Steps have {self.tokens:,} tokens for each rank, and speeds are per rank.{size}"
        )
        if self.world.size > 1:
            yield "collectives", self.collectives
        for name in self.presets:
            yield name, partial(self.trainer, name)
        for name in list(self.timed):
            yield f"{name}, Muon", partial(self.muon, name)
            yield f"{name}, plain loop", partial(self.plain_loop, name)
            yield f"{name}, masked rows", partial(self.masked_rows, name)
        for name in backends.NAMES:
            yield name, partial(self.attention, name)
        others = list(PRESETS)[1:] if self.cuda else ["160m"]
        for name in [name for name in others if name not in self.presets and self.site.compile]:
            yield f"{name}, compiled block", partial(self.block, name)

    def say(self, text: str) -> None:
        self.report(f"[{time.perf_counter() - self.started:4.0f} s] {text}")

    def judge(self, passed: bool, text: str) -> None:
        """Records a check's result. A check fails if it fails on any rank."""
        failures = [failure for failure in self.world.all_gather(None if passed else text) if failure]
        self.say(f"FAILED: {failures[0]}" if failures else f"ok: {text}")
        self.result["failures"] += failures[:1]

    def target(self, met: bool, value: str) -> str:
        """A missed speed target is not a failure, since the machine still computes correctly."""
        return f" (target {value}: {'met' if met else 'MISSED'})" if "H100" in self.world.device_name else ""

    def collectives(self) -> None:
        """Tests those that FSDP2, a step and context parallelism use. Every expected value is exact in fp32."""
        ranks, count = self.world.size, 2**24 if self.cuda else 2**12
        places = torch.arange(ranks * count, device=self.device)
        pattern, owner = (places % 1021).float(), (places // count + 1).float()
        sent, total = pattern * (self.world.rank + 1), pattern * (ranks * (ranks + 1) // 2)
        shard = slice(self.world.rank * count, (self.world.rank + 1) * count)
        cases: dict[str, tuple[Callable[[torch.Tensor], Any], torch.Tensor]] = {
            "all-reduce": (lambda found: dist.all_reduce(found.copy_(sent)), total),
            "all-gather": (lambda found: dist.all_gather_into_tensor(found, sent[shard]), pattern * owner),
            "reduce-scatter": (lambda found: dist.reduce_scatter_tensor(found, sent), total[shard]),
            "all-to-all": (lambda found: dist.all_to_all_single(found, sent), pattern[shard].repeat(ranks) * owner),
        }
        for name, (collective, expected) in cases.items():
            found = torch.zeros_like(expected)
            collective(found)
            bandwidth = sent.nbytes / self.seconds(partial(collective, found)) / 1e9
            self.judge(torch.equal(found, expected), f"{name} over {ranks} ranks, at {bandwidth:.3g} GB/s")

    def trainer(self, name: str) -> None:
        train_step, figures = self.new_train_step(self.work(name)), self.result["presets"][name]
        fit(train_step, self.site.attention)
        self.timed.append(name)
        micro_batch, longest = train_step.setup.micro_batch, probe_batch(train_step, self.longest)
        figures |= {"attention": train_step.backend.name, "micro_batch": micro_batch}
        self.say(f"{name}: {train_step.precision}, {figures['attention']}, micro-batch {micro_batch:,} tokens")
        for sentence in train_step.setup.describe(train_step.work):
            self.say(f"{name}: {sentence}")
        self.verified(name, train_step, micro_batch)
        with self.check_no_compilation(name):
            if self.cuda:
                torch.cuda.reset_peak_memory_stats()
            train_step.step(longest, 0.0)  # the first update allocates
            self.speeds(name, train_step)
            self.head(name, train_step)
            if self.cuda:
                self.check_no_host_sync(name, partial(train_step.step, longest, 0.0))
                peak, memory = torch.cuda.max_memory_allocated() / 1e9, self.world.memory / 1e9
                estimated = train_step.estimate.memory / 1e9
                self.say(f"{name}: peak memory {peak:.1f} GB of {memory:.1f}; estimated {estimated:.1f}")
            if self.profile:
                self.costliest_kernels(train_step)
            if name == self.presets[0] and 48 * train_step.work.model.parameters < train_step.estimate.gpu.memory:
                self.compare_with_fp32(name, train_step)
            self.through_the_loader(name, train_step)

    def speeds(self, name: str, train_step: TrainStep) -> None:
        """Times each length. The learning rate is 0, so that the weights keep their initial values."""
        speeds = self.result["tokens_per_s"][name] = {}
        config, peak = train_step.work.model, peak_flops(self.world.device_name)

        def described(speed: float, length: float) -> str:
            mfu = f", MFU {speed * config.flops_per_token((length - 1) / 2) / peak:.1%}" if peak else ""
            return f"{speed:,.0f} tokens/s, {1000 * self.tokens / speed:,.0f} ms a step{mfu}"

        for length in self.mixture:
            speeds[length] = self.tokens / self.seconds(partial(train_step.step, probe_batch(train_step, length), 0.0))
            self.say(f"{name}, length {length}: {described(speeds[length], length)}")
        speed, length = self.mixed(speeds), np.average(list(self.mixture), weights=list(self.mixture.values()))
        ratio, goal = speeds[self.longest // 4] / speed, TARGETS.get(name)
        self.result["presets"][name] |= {"tokens_per_s": speed, "over_short_concat": ratio}
        verdict = self.target(speed >= goal, f"{goal:,}") if goal else ""
        self.say(f"{name}, natural mixture: {described(speed, length)}{verdict}")
        self.say(
            f"{name}: a decomposed step up to {self.longest} takes {ratio:.3f} of a concat step at {self.longest // 4}"
            + self.target(ratio <= LONG_OVER_SHORT, str(LONG_OVER_SHORT))
        )

    def head(self, name: str, train_step: TrainStep) -> None:
        """Times the output projection and the loss, forward and backward."""
        config, tokens = train_step.work.model, train_step.setup.micro_batch
        hidden = torch.randn(tokens, config.width, device=self.device, dtype=self.dtype)
        weight = hidden.new_empty(config.vocab_size, config.width).normal_(0, config.width**-0.5).requires_grad_()
        targets = torch.zeros(tokens, dtype=torch.int64, device=self.device)
        kernel = Execution(compiler=train_step.compiler).cross_entropy
        size = loss_chunk_size(config.vocab_size, config.width, self.cuda)
        with torch.no_grad():  # its forward pass computes the gradients
            work = partial(linear_cross_entropy, hidden, weight, targets, train_step.z_loss, kernel, size)
            self.share_of_a_step(name, "head", "the head and the loss", self.seconds(work) * self.tokens / tokens)

    def muon(self, name: str) -> None:
        """Compares one update on random gradients with torch's Muon on the unsharded matrix, and times an update."""
        train_step = self.new_train_step(replace(self.work(name), muon=True))
        matrix = list(train_step.model.parameter_groups().matrices)[-1]
        true = torch.nn.Parameter(torch.zeros(train_step.parameters[matrix].shape, device=self.device))
        true.grad = torch.randn(true.shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        for weight in train_step.parameters.values():
            weight.grad = torch.zeros_like(weight)
            fsdp.local_shard(weight.grad).normal_()
        rows, found = train_step.shard_group.shard_rows(len(true)), train_step.weights()[matrix].zero_()
        fsdp.local_shard(train_step.parameters[matrix].grad).copy_(true.grad[rows.start : rows.stop])
        update = partial(train_step.optimizer.update, 0.01, torch.ones((), device=self.device))
        update()
        torch.optim.Muon([true], 0.01, adjust_lr_fn="match_rms_adamw").step()
        expected = true.detach()[rows.start : rows.stop]
        off = float((found - expected).norm() / expected.norm())
        self.judge(off < 0.05, f"{name}, Muon: an update is off from torch's own by {off:.2g}")
        self.share_of_a_step(name, "muon", "Muon's update", self.seconds(update))
        if self.cuda:
            self.check_no_host_sync(f"{name}, Muon", update)

    def share_of_a_step(self, name: str, key: str, part: str, seconds: float) -> None:
        figures = self.result["presets"][name]
        figures[f"{key}_seconds"], share = seconds, seconds * figures["tokens_per_s"] / self.tokens
        self.say(f"{name}, {part}: {1000 * seconds:,.1f} ms, or {share:.1%} of a step with AdamW")

    def compare_with_fp32(self, name: str, train_step: TrainStep) -> None:
        """Compares a step's gradient with the plain loop's in fp32. Pairs of ranks use context parallelism."""
        world, setup, cp_size = self.world, train_step.setup, math.gcd(self.world.size, 2)
        local_length, groups = min(self.longest // 8, setup.max_local_length), world.size // cp_size
        length = local_length * cp_size
        whole = synthetic_batch(groups * setup.rows_at(local_length), length, self.vocabulary)
        inputs, targets = (part.chunk(groups)[world.rank // cp_size] for part in (whole.inputs, whole.targets))
        local_loss = train_step.accumulate(replace(whole, inputs=inputs, targets=targets, cp_size=cp_size))
        loss = sum(world.all_gather(float(local_loss)))
        exact = PlainLoop(train_step.work.model, self.device, length)
        off = abs(loss - float(exact.backward(whole.inputs.to(self.device), whole.targets.to(self.device))))
        found = {name: fsdp.local_shard(weight.grad) for name, weight in train_step.parameters.items()}
        true = {name: torch.empty_like(gradient) for name, gradient in found.items()}
        gradients = ((name, fsdp.local_shard(weight.grad)) for name, weight in exact.model.named_parameters())
        fsdp.copy_to_shards(true, gradients, train_step.shard_group)
        worst = float(torch.stack([(found[name] - true[name]).norm() / true[name].norm() for name in true]).max())
        train_step.zero_grad()
        passed = off < 0.01 and worst < {"float32": 1e-3, "bfloat16": 0.1, "fp8": 0.5}[train_step.precision]
        self.judge(passed, f"{name}, against fp32: the loss is off by {off:.2g}, and the worst gradient by {worst:.2g}")

    def check_no_host_sync(self, name: str, step: Callable[[], object]) -> None:
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        syncs = [f", at {one.filename}:{one.lineno}" for one in caught if "synchronizing" in str(one.message)]
        self.judge(not syncs, f"{name}: the host waits for the GPU {len(syncs)} times in a step{''.join(syncs[:1])}")

    def costliest_kernels(self, train_step: TrainStep) -> None:
        with torch.profiler.profile() as profile:
            self.seconds(partial(train_step.step, probe_batch(train_step, self.longest // 8), 0.0), repeats=1)
        order = "self_cuda_time_total" if self.cuda else "self_cpu_time_total"
        self.report(profile.key_averages().table(order, row_limit=30, max_name_column_width=70))

    def through_the_loader(self, name: str, train_step: TrainStep, steps: int = 8) -> None:
        """Trains real steps on synthetic text. The first one fills the loader's queue, so its wait is not counted."""
        world, random = self.world, np.random.default_rng(0)
        words = ["the", "of", "to", "in", "is", "that", "for", "it"]
        texts = (
            " ".join(random.choice(words, size)) for size in random.integers(1, 2 * self.longest, 100 + 4 * world.size)
        )
        with tempfile.TemporaryDirectory() as folder:
            corpus, path = Path(folder, "text.jsonl"), Path(folder, metrics.METRICS)
            corpus.write_bytes(b"".join(orjson.dumps({"text": text}) + b"\n" for text in texts))
            schedule = {"tokens_per_step": self.tokens * world.size, "steps": steps, "max_repeats": 1000}
            recipe = {
                "data": {"tokenizer": "builtin-4k", "holdout": 0, "sources": [{"path": str(corpus)}]},
                "layout": {"min_length": min(self.mixture), "max_length": self.longest, "remainder": "drop"},
                "schedule": schedule | {"mixture": "equal"},
            }
            site = Site(workspace=Path(folder, "workspace"))
            plan = plan_recipe(parse_recipe(recipe), site, spawn=False)
            with Loader(plan, site, world.rank, world.size, train_step.setup) as loader:
                metrics_logger = MetricsLogger(path, train_step.model.flops_per_token, world)
                asked = time.perf_counter()
                for batch in loader.iterate(pin=self.cuda):
                    waited = time.perf_counter() - asked
                    metrics_logger.record(batch, train_step.step(batch, 1e-4), 1e-4, waited)
                    asked = time.perf_counter()
                metrics_logger.flush()
                again = train_step.step(loader.batch(0), 0.0)  # the same rows, since the loss depends on length
            first, *rest = world.on_rank_0(partial(list[dict[str, Any]], metrics.read(path)))
        losses = first["loss"], float(again[0])
        self.judge(losses[1] < losses[0], f"{name}: {steps} steps take one batch's loss from %.2f to %.2f" % losses)
        wait = sum(line["data_wait"] for line in rest) / sum(line["seconds"] for line in rest)
        self.result["presets"][name]["data_wait"] = wait
        self.say(f"{name}: {wait:.2%} of the time is spent waiting for data{self.target(wait < DATA_WAIT, '1%')}")

    def plain_loop(self, name: str) -> None:
        """Times the plain loop on each rank separately, with no communication."""
        config, speeds, ours = self.config(name), {}, self.result["tokens_per_s"][name]
        try:
            loop = PlainLoop(config, self.device, self.longest, bf16=self.dtype == torch.bfloat16)
            for length in self.mixture:
                batch = synthetic_batch(self.tokens // length, length, self.vocabulary)
                tensors = batch.inputs.to(self.device), batch.targets.to(self.device)
                loop.step(*(part[: self.longest // length] for part in tensors))  # one micro-batch warms up
                speeds[length] = self.tokens / self.seconds(partial(loop.step, *tensors), repeats=1)
                self.say(f"{name}, length {length}, plain loop: {_beside(speeds[length], ours[length])}")
        except torch.OutOfMemoryError:
            self.say(f"{name}: the plain loop does not fit in memory")
            return
        self.result["presets"][name]["plain_tokens_per_s"] = self.mixed(speeds)
        self.say(f"{name}, natural mixture, plain loop: {_beside(self.mixed(speeds), self.mixed(ours))}")

    def masked_rows(self, name: str) -> None:
        """Times the masked baseline's step, on documents of the mixture's lengths."""
        work = replace(self.work(name), steps={self.longest: 1}, masked_context=self.longest / 8)
        train_step = self.new_train_step(work)
        edges = mixture_edges(self.mixture, self.tokens * train_step.setup.ranks_at(self.longest))
        batch = probe_batch(train_step, self.longest, edges=edges)
        fit(train_step, self.site.attention, [batch])
        label = f"{name}, masked rows on {train_step.backend.name}"
        with self.check_no_compilation(label):
            train_step.step(batch, 0.0)
            speed = self.tokens / self.seconds(partial(train_step.step, batch, 0.0))
            if self.cuda:
                self.check_no_host_sync(label, partial(train_step.step, batch, 0.0))
        self.result["presets"][name] |= {"masked_attention": train_step.backend.name, "masked_tokens_per_s": speed}
        self.say(f"{label}: {_beside(speed, self.mixed(self.result['tokens_per_s'][name]))}")

    def attention(self, name: str) -> None:
        try:
            backend = backends.load(name, self.device)
            if name == "tiled" and not (self.site.compile and self.dtype == torch.bfloat16):
                raise backends.UnavailableError("it is for compiled steps in bf16")
        except backends.UnavailableError as error:
            self.say(f"skipped: {name}: {error}")
            return
        config = self.config(self.presets[-1])
        grouped = config.model_copy(update={"heads": 9, "kv_heads": 3, "head_size": 64, "qk_norm": False})
        kinds: dict[str, backends.Trials] = {"plain": dict.fromkeys([min(self.mixture), self.longest], 1)}
        if name not in backends.PLAIN_ONLY:
            edges = np.array([*mixture_edges(self.mixture, self.tokens), 1, 2, 131])
            documents = synthetic_batch(self.tokens // self.longest, self.longest, self.vocabulary, edges)
            kinds["masked"] = memory_probe.masked_trials([documents], self.device)
        for rows, trials in kinds.items():
            off = float(np.max([backends.worst_error(backend, one, trials, self.device) for one in (config, grouped)]))
            seconds = backends.mean_seconds(backend, config, trials, self.device)
            self.result["attention"].setdefault(name, {})[rows] = {"error": off, "seconds_per_token": seconds}
            text = f"{name}, {rows} rows: off from fp32 by {off:.4f}, at {1e9 * seconds:,.0f} ns a token and layer"
            self.judge(off < backends.TOLERANCE, text)
        for segments in kinds.get("masked", ()):
            assert isinstance(segments, Segments)
            self.judge(_isolates(backend, config, segments), f"{name}: editing a document changes it and no other")

    def block(self, name: str) -> None:
        """Checks a compiled block. One layer of a preset is enough, since all its layers share their graphs."""
        work, tokens, ranks = self.work(name), self.longest, max(NODE, self.world.size)
        if self.cuda:
            gpu = this_machine(self.world, self.dtype)._replace(node=NODE)
            site = Site(micro_batch=self.site.micro_batch, recompute=self.site.recompute)
            tokens = choose(replace(work, tokens=self.tokens * ranks), gpu, ranks, site).setup.micro_batch
        one_layer = work.model.model_copy(update={"layers": 1, "vocab_size": 256})
        train_step = self.new_train_step(replace(work, model=one_layer))
        train_step.verify({tokens})
        self.verified(name, train_step, tokens)

    def verified(self, name: str, train_step: TrainStep, tokens: int) -> None:
        """Prints the error that `TrainStep.verify` found. It has already raised if that is too large."""
        if train_step.compiled_error is not None:
            self.say(
                f"ok: {name}, compiled block of {tokens:,} tokens: off from eager by "
                f"{train_step.compiled_error:.2g}{', with mix-order reductions off' * train_step.mix_order_off}"
            )

    @contextmanager
    def check_no_compilation(self, label: str) -> Iterator[None]:
        counts = torch._dynamo.utils.counters["stats"]
        before = counts["unique_graphs"]
        yield
        late = counts["unique_graphs"] - before
        self.judge(not late, f"{label}: {late} compilations after the warm-up")

    def config(self, name: str) -> ModelConfig:
        return ModelConfig.preset(name, self.vocabulary, self.longest)

    def work(self, name: str) -> Work:
        return Work(self.config(name), self.tokens * self.world.size, self.mixture, fp8=self.fp8)

    def new_train_step(self, work: Work) -> TrainStep:
        train_step = TrainStep(work, self.site, self.world, dtype=self.dtype)
        train_step.initialize(0)
        return train_step

    def seconds(self, work: Callable[[], object], repeats: int = 2) -> float:
        start = clock(self.device)
        for _ in range(repeats):
            work()
        return (clock(self.device) - start) / repeats

    def mixed(self, speeds: Mapping[int, float]) -> float:
        """The speed on the whole mixture, from the speeds at each length."""
        return sum(self.mixture.values()) / sum(share / speeds[length] for length, share in self.mixture.items())


def _beside(speed: float, ours: float) -> str:
    return f"{speed:,.0f} tokens/s, {ours / speed:.2f} times the trainer's time"


def _isolates(backend: Backend, config: ModelConfig, segments: Segments) -> bool:
    parts = backends.AttentionInputs(config, segments, segments.device).parts[:3]
    start, end = segments.edges[segments.sizes.argmax() :][:2]

    def result() -> torch.Tensor:  # with gradients, as in training, or flex would be compiled again
        return attend(*(part.detach().requires_grad_() for part in parts), backend=backend, within=segments)

    before = result()
    for part in parts:
        part[start:end] *= -2
    changed = (before != result()).flatten(1).any(1).nonzero().flatten()
    return changed.tolist() == list(range(start, end))
