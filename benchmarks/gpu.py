"""Checks and speeds on one GPU. It needs no data and no network.

    python benchmarks/gpu.py [--presets 160m,1b] [--attention auto] [--profile]
    python benchmarks/gpu.py --rehearse        # the same code on a CPU at a toy size; its times mean nothing

It checks every attention backend and a training step against fp32, then times the trainer beside a plain
eager loop. The status is 1 if a check fails; a missed speed target is only printed.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from plain import PlainLoop

from ddpipe.model import backends
from ddpipe.model.attention import Segments, attend
from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import first_weights
from ddpipe.pipeline import plan_recipe
from ddpipe.recipe import Site, parse_recipe
from ddpipe.recipe.schedule import PAPER_MIXTURES
from ddpipe.train import journal
from ddpipe.train.calibrate import mixture_edges
from ddpipe.train.fitting import fit, made_up_batch
from ddpipe.train.loader import Loader
from ddpipe.train.meter import Meter, peak_flops
from ddpipe.train.parallel import fill
from ddpipe.train.stepper import Stepper
from ddpipe.train.world import World, local_device

TARGETS = {"160m": 350_000, "1b": 45_000}  # tokens/s on one H100


class Bench:
    def __init__(self, arguments, folder):
        self.world, self.started, self.failures = World(local_device()), time.perf_counter(), []
        self.device, self.cuda = self.world.device, self.world.device.type == "cuda"
        self.site, self.profile = Site(workspace=folder, attention=arguments.attention), arguments.profile
        shrink = 32 if arguments.rehearse else 1
        self.mixture = {length // shrink: share for length, share in PAPER_MIXTURES["paper-natural"].items()}
        self.longest, self.vocabulary = max(self.mixture), 4096 if arguments.rehearse else 50_277
        self.tokens = 65_536 // shrink // (1 + 3 * arguments.rehearse)  # a GPU's share of the paper's step

    def say(self, text):
        print(f"[{time.perf_counter() - self.started:4.0f} s] {text}", flush=True)

    def check(self, passed, text):
        self.say(f"{'ok' if passed else 'FAILED'}: {text}")
        if not passed:
            self.failures.append(text)

    def seconds(self, step, *arguments, repeats=2):
        for count in (1, repeats):  # the first round warms up
            self.wait()
            start = time.perf_counter()
            for _ in range(count):
                step(*arguments)
        self.wait()
        return (time.perf_counter() - start) / repeats

    def wait(self):
        if self.cuda:
            torch.cuda.synchronize()

    def release(self):
        gc.collect()
        torch.cuda.empty_cache()

    def mean(self, seconds):
        return sum(seconds[length] * share for length, share in self.mixture.items()) / sum(self.mixture.values())

    def batch(self, length, edges=None):
        return made_up_batch(self.tokens // length, length, self.vocabulary, edges)

    def attention(self):
        plain = ModelConfig.preset("1b" if self.cuda else "tiny", self.vocabulary, self.longest)
        grouped = plain.model_copy(update={"heads": 9, "kv_heads": 3, "head_size": 64})
        for name in backends.NAMES:
            try:
                self.backend(backends.load(name, self.device), plain, grouped)
            except backends.UnavailableError as error:
                self.say(f"skipped: {name}: {error}")
            except Exception as error:
                self.check(False, f"{name}: {error!r}")

    def backend(self, backend, plain, grouped):
        ends = min(self.mixture), self.longest
        for masked in (False, True):
            error = np.max([
                backends.error_of(backend, config, length, masked, self.device, torch.bfloat16)
                for config in (plain, grouped)
                for length in ends
            ])  # fmt: skip
            rows = "masked" if masked else "plain"
            self.check(error < backends.TOLERANCE, f"{backend.name}, {rows} rows: off from fp32 by {error:.4f}")
            if self.cuda:
                each = {n: backends.seconds_of(backend, plain, n, masked, self.device) for n in self.mixture}
                self.say(f"    a layer of 1b on the mixture: {1e9 * self.mean(each):.0f} ns a token")
        parts = torch.randn(3, 512, 4, 64, device=self.device, dtype=torch.bfloat16)
        segments = Segments(np.array([0, 100, 301, 512]), self.device)
        before = attend(*parts, backend=backend, within=segments)
        parts[:, 100:301] *= -2
        changed = (before != attend(*parts, backend=backend, within=segments)).flatten(1).any(1)
        inside = [100 <= place < 301 for place in range(512)]
        self.check(changed.tolist() == inside, f"{backend.name}: editing a document changes no other")

    def preset(self, name, with_reference):
        config = ModelConfig.preset(name, self.vocabulary, self.longest)
        stepper = Stepper(config, self.site, self.world, dtype=torch.bfloat16 if self.cuda else None)
        fill(stepper.weights(), first_weights(stepper.model, 0, self.device), self.world)
        fit(stepper, self.site, self.mixture, self.tokens, masked=False)
        self.say(f"{name}: attention {stepper.model.backend.name}, micro-batch {stepper.micro_batch:,} tokens")
        if with_reference:
            self.against_fp32(stepper)
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        ours = {length: self.seconds(stepper.step, self.batch(length), 1e-4) for length in self.mixture}
        self.without_waiting(stepper, self.batch(self.longest))
        waiting = self.waiting_for_data(stepper)
        if self.profile:
            with torch.profiler.profile() as profile:
                self.seconds(stepper.step, self.batch(self.longest // 8), 1e-4, repeats=1)
            order = "self_cuda_time_total" if self.cuda else "self_cpu_time_total"
            print(profile.key_averages().table(order, row_limit=30, max_name_column_width=70))

        same_size = self.site.model_copy(update={"micro_batch": stepper.micro_batch})
        fit(stepper, same_size, {self.longest: 1}, self.tokens, masked=True)
        documents = self.batch(self.longest, mixture_edges(self.mixture, self.tokens))
        masked = self.seconds(stepper.step, documents, 1e-4)
        self.without_waiting(stepper, documents)
        compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
        self.check(not compiled, f"{name}: {compiled} compilations after the warm-up")
        del stepper
        self.release()
        self.report(name, config, ours, self.plain(config), masked, waiting)
        self.release()

    def against_fp32(self, stepper):
        batch = made_up_batch(max(1, stepper.micro_batch // self.longest) * 8, self.longest // 8, self.vocabulary)
        loss = stepper.accumulate(batch)
        exact = PlainLoop(stepper.model.config, self.device, self.longest // 2)
        exact.model.load_state_dict(stepper.weights())
        exact_loss = exact.backward(batch.inputs.to(self.device), batch.targets.to(self.device))
        errors = [
            (stepper.parameters[name].grad - weight.grad).norm() / weight.grad.norm()
            for name, weight in exact.model.named_parameters()
        ]
        stepper.clear()
        off, worst = abs(float(loss - exact_loss)), float(torch.stack(errors).max())
        self.check(off < 0.01 and worst < 0.1, f"against fp32: loss off by {off:.5f}, worst gradient by {worst:.4f}")

    def without_waiting(self, stepper, batch):
        if not self.cuda:
            return
        torch.cuda.set_sync_debug_mode("error")
        try:
            stepper.step(batch, 1e-4)
            self.check(True, "the host never waits in a step")
        except RuntimeError as error:
            self.check(False, f"the host waits in a step: {error}")
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def waiting_for_data(self, stepper, steps=16):
        """Real steps through the real loader, on made-up text. The first step fills the queue."""
        corpus, metrics = self.site.workspace / "corpus.jsonl", self.site.workspace / "metrics.jsonl"
        if not corpus.exists():
            random, words = np.random.default_rng(0), ["the", "of", "to", "in", "is", "that", "for", "it"]
            texts = (" ".join(random.choice(words, size)) for size in random.integers(1, 2 * self.longest, 400))
            corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        recipe = {
            "data": {"tokenizer": "builtin-4k", "holdout": 0, "sources": [{"path": str(corpus)}]},
            "layout": {"min_length": min(self.mixture), "max_length": self.longest},
            "schedule": {"tokens_per_step": self.tokens, "steps": steps, "mixture": "equal", "max_repeats": 100},
        }
        metrics.unlink(missing_ok=True)
        with ExitStack() as stack:
            loader = stack.enter_context(Loader(plan_recipe(parse_recipe(recipe), self.site), self.site))
            meter, asked = Meter(metrics, stepper.model.config, self.world), time.perf_counter()
            for batch in loader.iterate(pin=self.cuda):
                waited = time.perf_counter() - asked
                meter.record(batch, stepper.step(batch, 3e-4), 3e-4, waited)
                asked = time.perf_counter()
            meter.flush()
        first, *rest = journal.read(metrics)
        self.check(rest[-1]["loss"] < first["loss"], f"the loss falls: {first['loss']:.2f} to {rest[-1]['loss']:.2f}")
        return sum(line["data_wait"] for line in rest) / sum(line["seconds"] for line in rest)

    def plain(self, config):
        try:
            loop, seconds = PlainLoop(config, self.device, self.longest, bf16=self.cuda), {}
            for length in self.mixture:
                batch = self.batch(length)
                tensors = batch.inputs.to(self.device), batch.targets.to(self.device)
                seconds[length] = self.seconds(loop.step, *tensors, repeats=1)
            return seconds
        except torch.OutOfMemoryError:
            self.say("the plain loop does not fit in memory")
            return dict.fromkeys(self.mixture, float("nan"))

    def report(self, name, config, ours, plain, masked, waiting):
        peak = peak_flops(self.world.device_name) or float("nan")
        contexts = {length: (length - 1) / 2 for length in self.mixture}
        rows = [(length, ours[length], plain[length], contexts[length]) for length in self.mixture]
        rows.append(("natural mixture", self.mean(ours), self.mean(plain), self.mean(contexts)))
        print(f"\n| {name}: length | Step, ms | Tokens/s | MFU | Plain loop, tokens/s |\n|--:|--:|--:|--:|--:|")
        for label, seconds, eager, context in rows:
            speed = self.tokens / seconds
            mfu = speed * config.flops_per_token(context) / peak
            print(f"| {label} | {1000 * seconds:.0f} | {speed:,.0f} | {mfu:.1%} | {self.tokens / eager:,.0f} |")
        short, speed = ours[self.longest // 4], self.tokens / self.mean(ours)
        verdict = {True: "met", False: "MISSED"}
        if name in TARGETS:
            print(f"\nTarget on an H100, {TARGETS[name]:,} tokens/s: {verdict[speed >= TARGETS[name]]}", end="")
        print(
            f"\nAgainst a concat 2k step: decomposed 8k {self.mean(ours) / short:.3f} "
            f"(target 1.03: {verdict[self.mean(ours) / short <= 1.03]}), "
            f"plain 8k {ours[self.longest] / short:.3f}, masked 8k {masked / short:.3f}"
            f"\nWaiting for data: {waiting:.2%} (target 1%: {verdict[waiting < 0.01]})\n",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", default="160m,1b")
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--profile", action="store_true", help="print each preset's costliest kernels")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.rehearse):
        sys.exit("There is no GPU here. --rehearse runs the script at a toy size.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments, Path(folder))
        bench.say(f"{bench.world.device_name}, torch {torch.__version__}, {bench.tokens:,} tokens a step")
        bench.attention()
        for number, name in enumerate(["tiny"] if arguments.rehearse else arguments.presets.split(",")):
            bench.preset(name, with_reference=number == 0 and name in ("tiny", "160m", "410m"))
    sys.exit("\n".join(["These checks failed:", *bench.failures]) if bench.failures else 0)


if __name__ == "__main__":
    main()
