"""Estimates what a plan costs beside concat-and-chunk: in FLOPs, in hours measured here, and on other GPUs."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ddpipe.data.histogram import Histogram
from ddpipe.layout.kinds import is_masked, window_of
from ddpipe.recipe import Recipe, Site
from ddpipe.report.numbers import duration, in_units, percent, rounded
from ddpipe.report.page import Section
from ddpipe.runs.models import model_config
from ddpipe.schedule.plan import Outlook, Plan
from ddpipe.store.files import Store
from ddpipe.train.estimate import Estimate, choose, no_room
from ddpipe.train.gpus import Gpu, recognise
from ddpipe.train.setup import Work, check_whole_rows

_METHODS = {"plan": "This plan", "concat": "Concat-and-chunk", "concat-masked": "Concat-and-chunk, masked"}


class Rental(NamedTuple):
    gpus: int
    gpu: Gpu


def masked_context(histogram: Histogram, length: int) -> float:
    """The average context when documents are joined, cut at `length` and masked.

    A document's token `i` sees `min(i, u)` others, for a uniform `u` below `length`. Each bin of the
    histogram stands in with its mean length, so this is an estimate.
    """
    documents, tokens = (np.sum(list(counts.values()), 0) for counts in (histogram.documents, histogram.tokens))
    size = tokens / np.maximum(documents, 1)
    head = np.minimum(size, length)
    seen = head**2 / 2 - head**3 / (6 * length) + (size - head) * length / 2
    return float(documents @ seen / tokens.sum())


@dataclass(frozen=True)
class CostEstimate:
    works: Mapping[str, Work]
    """By method. All have the same number of tokens."""
    site: Site
    rental: Rental | None = None
    measured: Mapping[str, Any] | None = None
    """The result of `calibrate`."""
    fp32: bool = False

    @classmethod
    def of(cls, recipe: Recipe, plan: Plan | Outlook, site: Site, rental: Rental | None = None) -> Self:
        histogram = Histogram.load(Store.of(site), plan.snapshot)
        longest = max(plan.bucket_steps)
        model = model_config(recipe.model, plan.tokenizer.vocab_size, longest)
        concat = Work.of(recipe, model, {longest: sum(plan.bucket_steps.values())})
        masked = replace(concat, masked_context=masked_context(histogram, longest))
        if isinstance(plan, Plan):
            planned = Work.planned(recipe, model, plan)
        elif window := window_of(recipe.layout):
            windows = [window.at(step, 100, longest) for step in range(100)]
            contexts = [
                masked_context(histogram, size) if is_masked(recipe.layout) else (size - 1) / 2 for size in windows
            ]
            planned = replace(concat, masked_context=float(np.mean(contexts)))
        else:
            planned = replace(concat, steps=plan.bucket_steps)
            if is_masked(recipe.layout):
                by_length = {length: masked_context(histogram, length) for length in plan.bucket_steps}
                planned = replace(planned, masked_context=by_length[min(by_length)], masked_lengths=by_length)
        works = {"plan": planned, "concat": concat, "concat-masked": masked}
        return cls(works, site, rental, fp32=recipe.train.precision == "fp32")

    @functools.cached_property
    def estimates(self) -> dict[str, Estimate]:
        if not (rental := self.rental):
            return {}
        work = self.works["plan"]
        check_whole_rows(work.model, work.tokens, work.longest, rental.gpus, self.site)
        timed_in_fp32 = bool(self.measured and self.calibrated and self.measured.get("precision") == "float32")
        gpu = rental.gpu.in_fp32() if self.fp32 or timed_in_fp32 else rental.gpu
        return {name: choose(work, gpu, rental.gpus, self.site) for name, work in self.works.items()}

    @property
    def calibrated(self) -> bool:
        """Whether steps were timed on the kind of GPU that is asked about."""
        return bool(self.rental and self.measured and recognise(self.measured["device"]) == self.rental.gpu)

    def seconds_at(self, estimate: Estimate, length: int) -> float:
        """A measurement replaces the assumed throughput. Only the change to another number of GPUs is then
        estimated."""
        seconds = estimate.seconds_at(length)
        if self.measured and self.calibrated:
            times = self.measured, self.measured["estimated"]
            seconds *= _step(times[0], estimate.work, length) / _step(times[1], estimate.work, length)
        return seconds

    def summary(self) -> dict[str, Any]:
        """The figures as JSON."""
        found = {"cost": {name: self._cost(work) for name, work in self.works.items()}, "calibration": self.measured}
        if self.rental:
            planned, *others = map(self._figures, self.estimates.values())
            about = {"gpus": self.rental.gpus, "gpu": self.rental.gpu.name, "calibrated": self.calibrated}
            found["estimate"] = about | planned | {"baselines": dict(zip(list(self.works)[1:], others, strict=True))}
        return found

    def _cost(self, work: Work) -> dict[str, Any]:
        steps, measured = work.steps.items(), self.measured
        flops = sum(n * work.tokens * work.flops_per_token(work.context(length)) for length, n in steps)
        return {
            "context": sum(count * work.context(length) for length, count in steps) / sum(work.steps.values()),
            "flops": flops if work.model.parameters else None,
            "hours": measured and sum(count * _step(measured, work, length) for length, count in steps) / 3600,
        }

    def _figures(self, estimate: Estimate) -> dict[str, Any]:
        work, setup = estimate.work, estimate.setup
        steps, layers = sum(work.steps.values()), work.model.layers
        seconds = sum(count * self.seconds_at(estimate, length) for length, count in work.steps.items())
        figures = {
            "fits": estimate.fits,
            "memory": estimate.memory,
            "host_memory": estimate.host_memory,
            "tokens_per_s": steps * work.tokens / seconds,
            "hours": seconds / 3600,
            "gpu_hours": setup.ranks * seconds / 3600,
            "shard_group": setup.shard_group,
            "micro_batch": setup.micro_batch,
            "shared_steps": sum(count for length, count in work.steps.items() if setup.ranks_at(length) > 1) / steps,
            "lengths": {
                length: {
                    "ranks_per_row": setup.ranks_at(length),
                    "recomputed_blocks": min(layers, setup.recompute.get(length, 0)),
                    "memory": estimate.memory_at(length),
                    "seconds": self.seconds_at(estimate, length),
                }
                for length in work.steps
            },
        }
        return figures if estimate.is_known else dict.fromkeys(figures)

    def sections(self) -> list[Section]:
        if not self.rental:
            return [self._cost_section()]
        if self.estimates["plan"].is_known:
            return [self._cost_section(), self._rental_section(), self._lengths_section()]
        text = (
            "Memory and time are unknown, since transformers runs this model. On such GPUs, --calibrate measures the "
            "time, and the trainer tries the memory before its first step."
        )
        return [self._cost_section(), Section(f"On {self.rental.gpus} x {self.rental.gpu.name}", [text])]

    def _cost_section(self) -> Section:
        costs, measured = {name: self._cost(work) for name, work in self.works.items()}, self.measured
        planned, rows = costs["plan"], []
        for name, cost in costs.items():
            flops, hours = cost["flops"], cost["hours"]
            time = (
                [duration(hours * 3600, planned["hours"] * 3600), f"{hours / planned['hours']:.2f}×"] if hours else []
            )
            work = [in_units(flops, "FLOPs"), f"{flops / planned['flops']:.2f}×"] if flops else ["unknown", None]
            rows.append([_METHODS[name], round(cost["context"]), *work, *time])
        note = "For hours, give `ddpipe plan` --gpus and --gpu, or --calibrate." * (not self.rental)
        if measured:
            note = f"Step times were measured on {measured['ranks']} x {measured['device']}."
        header = [
            "Method",
            "Average context",
            "Compute",
            "Against this plan",
            *["Time", "Against this plan"] * bool(measured),
        ]
        text = f"For the same number of tokens; the masked context is an estimate. {note}"
        return Section("Cost", [text.strip()], header=header, rows=rows)

    def _rental_section(self) -> Section:
        assert self.rental
        (count, gpu), figures = (
            self.rental,
            {name: self._figures(estimate) for name, estimate in self.estimates.items()},
        )
        hours, rows = figures["plan"]["hours"], []
        for name, figure in figures.items():
            time = [
                round(figure["tokens_per_s"]),
                duration(figure["hours"] * 3600, hours * 3600),
                _gpu_hours(figure["gpu_hours"]),
            ]
            time = [*time, f"{figure['hours'] / hours:.2f}×"] if figure["fits"] else [None] * 4
            rows.append(
                [
                    _METHODS[name],
                    "yes" if figure["fits"] else "no",
                    _memory(figure["memory"]),
                    *time,
                    percent(figure["shared_steps"]),
                ]
            )
        basis = (
            "Times follow from the steps that were measured here."
            if self.calibrated
            else "These are estimates, which no GPU has confirmed. Times rest on published runs, whose attention "
            "kernels were slower than today's; --calibrate on such a GPU measures them."
        )
        room = _memory(gpu.room)
        return Section(
            f"On {count} x {gpu.name}",
            [f"{basis} Compiling, saving and scoring are left out. Each GPU has room for {room}."],
            header=[
                "Method",
                "Fits",
                "Memory per GPU",
                "Tokens/s",
                "Time",
                "GPU-hours",
                "Against this plan",
                "Context-parallel steps",
            ],
            rows=rows,
        )

    def _lengths_section(self) -> Section:
        estimate = self.estimates["plan"]
        work, setup, host = estimate.work, estimate.setup, estimate.host_memory
        return Section(
            "How the GPUs divide this plan",
            [
                f"Each has {work.tokens // setup.ranks:,} tokens of a step, in micro-batches of {setup.micro_batch:,}. "
                f"FSDP shards the weights in groups of {setup.shard_group}."
                + f" Each offloads up to {_memory(host)} of activations to host memory."
                * bool(host)
            ],
            header=["Length", "Steps", "Context parallel ranks", "Checkpointed blocks", "Memory per GPU", "Step"],
            rows=[
                [
                    str(length),
                    steps,
                    setup.ranks_at(length),
                    setup.recomputed(length, work.model.layers),
                    _memory(estimate.memory_at(length)),
                    f"{rounded(1000 * self.seconds_at(estimate, length), 0)} ms",
                ]
                for length, steps in work.steps.items()
            ],
        )

    def warnings(self) -> Iterator[str]:
        if not (model := self.works["plan"].model).parameters:
            yield (
                f"{model.model_type} runs on transformers, which is not installed here, so its size is unknown and its "
                "settings are unchecked. It needs ddpipe's `transformers` extra where it trains."
            )
        if not self.rental or not self.estimates["plan"].is_known:
            return
        estimate = self.estimates["plan"]
        sharing, heads = estimate.setup.ranks_at(estimate.work.longest), estimate.work.model.heads
        if not estimate.fits:
            yield f"T{no_room(estimate, self.site)[1:]}"
        elif sharing > heads:
            yield (
                f"{sharing} context parallel ranks split a longest row, and the model has {heads} heads, so the others "
                "wait during attention. A larger schedule.tokens_per_step, or fewer GPUs, would cost fewer GPU-hours."
            )
        if self.measured and not self.calibrated:
            yield f"Steps were timed on {self.measured['device']}, so the times on {estimate.gpu.name} stay estimates."


def _step(times: Mapping[str, Any], work: Work, length: int) -> float:
    """Masked rows are timed at the longest length only. On shorter ones a mask makes little difference."""
    return float(times["masked"] if work.is_masked(length) and length == work.longest else times["seconds"][length])


def _memory(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else in_units(size, "B")


def _gpu_hours(hours: float) -> str:
    return "< 0.01" if hours < 0.01 else f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
