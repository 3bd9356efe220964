"""`ddpipe check`: this machine's kernels against fp32, and the trainer's speed. It needs no data and no network.

`Checker.parts` is the order. A paid machine may be cut off, so the figures that matter most come first, and each
is told as soon as it is known. A CPU runs the same code at a toy size.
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
from ddpipe.model.config import PRESETS, ModelConfig
from ddpipe.model.loss import head_loss
from ddpipe.model.transformer import first_weights
from ddpipe.ranks import parallel
from ddpipe.ranks.world import World
from ddpipe.recipe import Site, parse_recipe
from ddpipe.recipe.schedule import PAPER_MIXTURES
from ddpipe.runs import metrics
from ddpipe.train import fitting
from ddpipe.train.calibrate import mixture_edges
from ddpipe.train.estimate import choose
from ddpipe.train.fitting import fit, made_up_batch, trial_batch
from ddpipe.train.loader import Loader
from ddpipe.train.meter import Meter, peak_flops
from ddpipe.train.plain import PlainLoop
from ddpipe.train.precision import fastest_dtype
from ddpipe.train.setup import Work, check_ranks
from ddpipe.train.stepper import Stepper, this_machine

TARGETS = {"160m": 420_000, "1b": 54_000}
"""Tokens/s on one H100, on the paper's natural mixture."""
LONG_OVER_SHORT, DATA_WAIT = 1.03, 0.01
"""Targets too: a decomposed 8k step over a concat 2k step, and the share of the time spent waiting for data."""
NODE = 8
"""A preset that is not timed is checked at the micro-batch that it would have on so many of these GPUs."""


def check(
    site: Site, presets: list[str], precision: str, profile: bool, world: World, tell: Callable[[str], None]
) -> dict[str, Any]:
    backends.check_name(site.attention)
    checker = Checker(site, presets, precision, profile, world, tell)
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
        self, site: Site, presets: list[str], precision: str, profile: bool, world: World, tell: Callable[[str], None]
    ) -> None:
        self.world, self.device, self.cuda = world, world.device, world.device.type == "cuda"
        self.site = site.model_copy(update={"compile": site.compile is not False})
        self.fp8, self.dtype = precision == "fp8", fastest_dtype(precision, world)
        self.profile, self.tell, self.started = profile, tell, time.perf_counter()
        self.presets = presets or (list(TARGETS) if self.cuda else ["tiny"])
        natural = PAPER_MIXTURES["paper-natural"]
        self.mixture = {length // (1 if self.cuda else 32): int(share) for length, share in natural.items()}
        self.longest = max(self.mixture)
        # On a GPU: its share of the paper's step, and GPT-NeoX's vocabulary.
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
            f"Steps have {self.tokens:,} tokens for each rank, and speeds are one rank's.{size}"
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
        self.tell(f"[{time.perf_counter() - self.started:4.0f} s] {text}")

    def judge(self, passed: bool, text: str) -> None:
        """A check fails if it does so on any rank."""
        failures = [own for own in self.world.gather(None if passed else text) if own]
        self.say(f"FAILED: {failures[0]}" if failures else f"ok: {text}")
        self.result["failures"] += failures[:1]

    def target(self, met: bool, value: str) -> str:
        """A miss is no failure: the machine computes rightly."""
        return f" (target {value}: {'met' if met else 'MISSED'})" if "H100" in self.world.device_name else ""

    def collectives(self) -> None:
        """Those that FSDP2, a step and a shared row use. Every element's right value is known, and exact in fp32."""
        ranks, count = self.world.size, 2**24 if self.cuda else 2**12
        places = torch.arange(ranks * count, device=self.device)
        pattern, owner = (places % 1021).float(), (places // count + 1).float()
        own, total = pattern * (self.world.rank + 1), pattern * (ranks * (ranks + 1) // 2)
        mine = slice(self.world.rank * count, (self.world.rank + 1) * count)
        cases: dict[str, tuple[Callable[[torch.Tensor], Any], torch.Tensor]] = {
            "all-reduce": (lambda found: dist.all_reduce(found.copy_(own)), total),
            "all-gather": (lambda found: dist.all_gather_into_tensor(found, own[mine]), pattern * owner),
            "reduce-scatter": (lambda found: dist.reduce_scatter_tensor(found, own), total[mine]),
            "all-to-all": (lambda found: dist.all_to_all_single(found, own), pattern[mine].repeat(ranks) * owner),
        }
        for name, (collective, expected) in cases.items():
            found = torch.zeros_like(expected)
            collective(found)
            rate = own.nbytes / self.seconds(partial(collective, found)) / 1e9
            self.judge(torch.equal(found, expected), f"{name} over {ranks} ranks, at {rate:.3g} GB/s")

    def trainer(self, name: str) -> None:
        stepper, figures = self.stepper(self.work(name)), self.result["presets"][name]
        fit(stepper, self.site.attention)
        self.timed.append(name)
        micro_batch, longest = stepper.setup.micro_batch, trial_batch(stepper, self.longest)
        figures |= {"attention": stepper.model.backend.name, "micro_batch": micro_batch}
        self.say(f"{name}: {stepper.precision}, {figures['attention']}, micro-batch {micro_batch:,} tokens")
        for fact in stepper.setup.facts(stepper.work):
            self.say(f"{name}: {fact}")
        self.verified(name, stepper, micro_batch)
        with self.no_compilation(name):
            if self.cuda:
                torch.cuda.reset_peak_memory_stats()
            stepper.step(longest, 0.0)  # the first update allocates
            self.speeds(name, stepper)
            self.head(name, stepper)
            if self.cuda:
                self.without_waiting(name, partial(stepper.step, longest, 0.0))
                peak, memory = torch.cuda.max_memory_allocated() / 1e9, self.world.memory / 1e9
                self.say(
                    f"{name}: {peak:.1f} GB at the peak, of {memory:.1f}; estimated {stepper.estimate.memory / 1e9:.1f}"
                )
            if self.profile:
                self.costliest_kernels(stepper)
            if name == self.presets[0] and 48 * stepper.model.config.parameters < stepper.estimate.gpu.memory:
                self.against_fp32(name, stepper)
            self.through_the_loader(name, stepper)

    def speeds(self, name: str, stepper: Stepper) -> None:
        """With no learning rate, so that the weights stay the first ones."""
        speeds = self.result["tokens_per_s"][name] = {}
        config, peak = stepper.model.config, peak_flops(self.world.device_name)

        def described(speed: float, length: float) -> str:
            mfu = f", MFU {speed * config.flops_per_token((length - 1) / 2) / peak:.1%}" if peak else ""
            return f"{speed:,.0f} tokens/s, {1000 * self.tokens / speed:,.0f} ms a step{mfu}"

        for length in self.mixture:
            speeds[length] = self.tokens / self.seconds(partial(stepper.step, trial_batch(stepper, length), 0.0))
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

    def head(self, name: str, stepper: Stepper) -> None:
        """The time of the output projection and the loss, in both passes."""
        config, tokens = stepper.model.config, stepper.setup.micro_batch
        hidden = torch.randn(tokens, config.width, device=self.device, dtype=self.dtype)
        weight = hidden.new_empty(config.vocab_size, config.width).normal_(0, config.width**-0.5).requires_grad_()
        targets, size = torch.zeros(tokens, dtype=torch.int64, device=self.device), config.loss_chunk(self.cuda)
        with torch.no_grad():  # its forward pass computes the gradients
            work = partial(head_loss, hidden, weight, targets, stepper.z_loss, stepper.model.loss_chunk, size)
            self.share_of_a_step(name, "head", "the head and the loss", self.seconds(work) * self.tokens / tokens)

    def muon(self, name: str) -> None:
        """One update along random gradients, against torch's own Muon on a whole matrix, and the time of an update."""
        stepper = self.stepper(replace(self.work(name), muon=True))
        matrix = list(stepper.model.matrices())[-1]
        true = torch.nn.Parameter(torch.zeros(stepper.parameters[matrix].shape, device=self.device))
        true.grad = torch.randn(true.shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        for weight in stepper.parameters.values():
            weight.grad = torch.zeros_like(weight)
            parallel.local(weight.grad).normal_()
        rows, found = stepper.shards.rows(len(true)), stepper.weights()[matrix].zero_()
        parallel.local(stepper.parameters[matrix].grad).copy_(true.grad[rows.start : rows.stop])
        update = partial(stepper.optimizer.update, 0.01, torch.ones((), device=self.device))
        update()
        torch.optim.Muon([true], 0.01, adjust_lr_fn="match_rms_adamw").step()
        expected = true.detach()[rows.start : rows.stop]
        off = float((found - expected).norm() / expected.norm())
        self.judge(off < 0.05, f"{name}, Muon: an update is off from torch's own by {off:.2g}")
        self.share_of_a_step(name, "muon", "Muon's update", self.seconds(update))
        if self.cuda:
            self.without_waiting(f"{name}, Muon", update)

    def share_of_a_step(self, name: str, key: str, part: str, seconds: float) -> None:
        figures = self.result["presets"][name]
        figures[f"{key}_seconds"], share = seconds, seconds * figures["tokens_per_s"] / self.tokens
        self.say(f"{name}, {part}: {1000 * seconds:,.1f} ms, or {share:.1%} of a step with AdamW")

    def against_fp32(self, name: str, stepper: Stepper) -> None:
        """A pass with other rows on each rank, against the plain loop on all of them. Pairs of ranks share theirs."""
        world, setup, shared_by = self.world, stepper.setup, math.gcd(self.world.size, 2)
        held, teams = min(self.longest // 8, setup.piece), world.size // shared_by
        length = held * shared_by
        whole = made_up_batch(teams * setup.rows_at(held), length, self.vocabulary)
        inputs, targets = (part.chunk(teams)[world.rank // shared_by] for part in (whole.inputs, whole.targets))
        own = stepper.accumulate(replace(whole, inputs=inputs, targets=targets, shared_by=shared_by))
        loss = sum(world.gather(float(own)))
        exact = PlainLoop(stepper.model.config, self.device, length)
        off = abs(loss - float(exact.backward(whole.inputs.to(self.device), whole.targets.to(self.device))))
        found = {name: parallel.local(weight.grad) for name, weight in stepper.parameters.items()}
        true = {name: torch.empty_like(gradient) for name, gradient in found.items()}
        parallel.fill(
            true, ((name, parallel.local(w.grad)) for name, w in exact.model.named_parameters()), stepper.shards
        )
        worst = float(torch.stack([(found[name] - true[name]).norm() / true[name].norm() for name in true]).max())
        stepper.clear()
        passed = off < 0.01 and worst < {"float32": 1e-3, "bfloat16": 0.1, "fp8": 0.5}[stepper.precision]
        self.judge(passed, f"{name}, against fp32: the loss is off by {off:.2g}, and the worst gradient by {worst:.2g}")

    def without_waiting(self, name: str, step: Callable[[], object]) -> None:
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = [f", at {own.filename}:{own.lineno}" for own in caught if "synchronizing" in str(own.message)]
        self.judge(not waits, f"{name}: the host waits {len(waits)} times in a step{''.join(waits[:1])}")

    def costliest_kernels(self, stepper: Stepper) -> None:
        with torch.profiler.profile() as profile:
            self.seconds(partial(stepper.step, trial_batch(stepper, self.longest // 8), 0.0), repeats=1)
        order = "self_cuda_time_total" if self.cuda else "self_cpu_time_total"
        self.tell(profile.key_averages().table(order, row_limit=30, max_name_column_width=70))

    def through_the_loader(self, name: str, stepper: Stepper, steps: int = 8) -> None:
        """Real steps, on made-up text. The first one fills the loader's queue."""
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
                "layout": {"min_length": min(self.mixture), "max_length": self.longest},
                "schedule": schedule | {"mixture": "equal"},
            }
            site = Site(workspace=Path(folder, "workspace"))
            plan = plan_recipe(parse_recipe(recipe), site, spawn=False)
            with Loader(plan, site, world.rank, world.size, stepper.setup) as loader:
                meter, asked = Meter(path, stepper.model.config, world), time.perf_counter()
                for batch in loader.iterate(pin=self.cuda):
                    waited = time.perf_counter() - asked
                    meter.record(batch, stepper.step(batch, 1e-4), 1e-4, waited)
                    asked = time.perf_counter()
                meter.flush()
                again = stepper.step(loader.batch(0), 0.0)  # the same rows, since the loss moves with the length
            first, *rest = world.first(partial(list[dict[str, Any]], metrics.read(path)))
        losses = first["loss"], float(again[0])
        self.judge(
            losses[1] < losses[0], f"{name}: in {steps} steps the first one's loss goes from %.2f to %.2f" % losses
        )
        wait = sum(line["data_wait"] for line in rest) / sum(line["seconds"] for line in rest)
        self.result["presets"][name]["data_wait"] = wait
        self.say(f"{name}: {wait:.2%} of the time goes on waiting for data{self.target(wait < DATA_WAIT, '1%')}")

    def plain_loop(self, name: str) -> None:
        """Each rank's own, with no exchange between them."""
        config, speeds, ours = self.config(name), {}, self.result["tokens_per_s"][name]
        try:
            loop = PlainLoop(config, self.device, self.longest, bf16=self.dtype == torch.bfloat16)
            for length in self.mixture:
                batch = made_up_batch(self.tokens // length, length, self.vocabulary)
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
        """The masked baseline's step, on documents of the mixture's lengths."""
        stepper = self.stepper(replace(self.work(name), steps={self.longest: 1}, masked_context=self.longest / 8))
        edges = mixture_edges(self.mixture, self.tokens * stepper.setup.ranks_at(self.longest))
        batch = trial_batch(stepper, self.longest, edges=edges)
        fit(stepper, self.site.attention, [batch])
        label = f"{name}, masked rows on {stepper.model.backend.name}"
        with self.no_compilation(label):
            stepper.step(batch, 0.0)
            speed = self.tokens / self.seconds(partial(stepper.step, batch, 0.0))
            if self.cuda:
                self.without_waiting(label, partial(stepper.step, batch, 0.0))
        self.result["presets"][name] |= {"masked_attention": stepper.model.backend.name, "masked_tokens_per_s": speed}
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
            documents = made_up_batch(self.tokens // self.longest, self.longest, self.vocabulary, edges)
            kinds["masked"] = fitting.masked_trials([documents], self.device)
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
        """One layer of a preset is enough, since all its layers share their graphs."""
        work, tokens, ranks = self.work(name), self.longest, max(NODE, self.world.size)
        if self.cuda:
            gpu = this_machine(self.world, self.dtype)._replace(node=NODE)
            site = Site(micro_batch=self.site.micro_batch, recompute=self.site.recompute)
            tokens = choose(replace(work, tokens=self.tokens * ranks), gpu, ranks, site).setup.micro_batch
        stepper = self.stepper(replace(work, model=work.model.model_copy(update={"layers": 1, "vocab_size": 256})))
        stepper.verify({tokens})
        self.verified(name, stepper, tokens)

    def verified(self, name: str, stepper: Stepper, tokens: int) -> None:
        """`Stepper.verify` has raised if the two do not agree."""
        if stepper.compiled_error is not None:
            self.say(
                f"ok: {name}, compiled block of {tokens:,} tokens: off from eager by "
                f"{stepper.compiled_error:.2g}{', with mix-order reductions off' * stepper.mix_order_off}"
            )

    @contextmanager
    def no_compilation(self, label: str) -> Iterator[None]:
        counts = torch._dynamo.utils.counters["stats"]
        before = counts["unique_graphs"]
        yield
        late = counts["unique_graphs"] - before
        self.judge(not late, f"{label}: {late} compilations after the warm-up")

    def config(self, name: str) -> ModelConfig:
        return ModelConfig.preset(name, self.vocabulary, self.longest)

    def work(self, name: str) -> Work:
        return Work(self.config(name), self.tokens * self.world.size, self.mixture, fp8=self.fp8)

    def stepper(self, work: Work) -> Stepper:
        stepper = Stepper(work, self.site, self.world, dtype=self.dtype)
        stepper.fill(first_weights(stepper.model, 0, self.device))
        return stepper

    def seconds(self, work: Callable[[], object], repeats: int = 2) -> float:
        start = clock(self.device)
        for _ in range(repeats):
            work()
        return (clock(self.device) - start) / repeats

    def mixed(self, speeds: Mapping[int, float]) -> float:
        """The speed on the mixture, from those by length."""
        return sum(self.mixture.values()) / sum(share / speeds[length] for length, share in self.mixture.items())


def _beside(speed: float, ours: float) -> str:
    return f"{speed:,.0f} tokens/s, {ours / speed:.2f} times the trainer's time"


def _isolates(backend: Backend, config: ModelConfig, segments: Segments) -> bool:
    parts = backends.Problem(config, segments, segments.device).parts[:3]
    start, end = segments.edges[segments.sizes.argmax() :][:2]

    def result() -> torch.Tensor:  # with gradients, as in training, or flex would be compiled again
        return attend(*(part.detach().requires_grad_() for part in parts), backend=backend, within=segments)

    before = result()
    for part in parts:
        part[start:end] *= -2
    changed = (before != result()).flatten(1).any(1).nonzero().flatten()
    return changed.tolist() == list(range(start, end))
