"""Reads the metrics, scores and samples that a run has written so far."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import orjson
from pydantic import BaseModel

from ddpipe.recipe import Site
from ddpipe.recipe.ids import content_id
from ddpipe.runs import metrics
from ddpipe.runs.run import Run
from ddpipe.runs.verdicts import Standing, Verdict, problem_of, standing_of
from ddpipe.schedule.plan import Plan
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

_PER_STEP = ("step", "length", "loss", "seconds", "cpu_seconds", "tokens_per_s", "data_wait", "skipped")
BEFORE = "before", "untrained"
"""The model that a run starts from: as it is, and with the run's RoPE settings."""


@dataclass(frozen=True)
class Results:
    run: Run
    plan: Plan
    steps: dict[str, Array]
    held_out: list[dict[str, Any]]
    trainer: dict[str, Any]
    scores: dict[str, Any]
    samples: list[dict[str, str]]
    before: dict[str, dict[str, Any]]
    """The starting model's scores, by the names in `BEFORE`."""
    standing: Standing
    problem: str | None
    """Why it was rejected or has diverged, with the remedy."""
    verdict: Verdict | None

    @classmethod
    def load(cls, run: Run, site: Site) -> Self:
        store = Store.of(site)

        def lines(name: str) -> Iterator[bytes]:
            for holder, key in ((Store(str(run.folder(site))), name), (store, f"{run.key}/{name}")):
                if holder.exists(key):
                    with io.BufferedReader(holder.open(key), 2**22) as file:
                        yield from file
                    return

        rows = (tuple(map(line.get, _PER_STEP)) for line in metrics.records(lines(metrics.METRICS)))
        table = np.fromiter(rows, np.dtype((float, len(_PER_STEP))))
        return cls(
            run,
            Plan.load(store, run.plan),
            dict(zip(_PER_STEP, table.T, strict=True)),
            list(metrics.records(lines(metrics.HELD_OUT))),
            orjson.loads(b"".join(lines(metrics.TRAINER)) or b"{}"),
            orjson.loads(b"".join(lines("eval/scores.json")) or b"{}"),
            orjson.loads(b"".join(lines(metrics.SAMPLES)) or b"[]"),
            {name: orjson.loads(data) for name in BEFORE if (data := b"".join(lines(f"eval/{name}/scores.json")))},
            standing_of(store, run),
            problem_of(store, run),
            Verdict.find(store, run),
        )

    @property
    def id(self) -> str:
        """Changes whenever any field does."""

        def plain(value: BaseModel | Array) -> Any:
            return value.model_dump(mode="json") if isinstance(value, BaseModel) else content_id(value.tobytes())

        return content_id(orjson.dumps(self, default=plain))

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        return self.before | {"after": self.scores}

    @property
    def tokens(self) -> int:
        return len(self.steps["step"]) * self.plan.tokens_per_step

    @property
    def seconds(self) -> float:
        """Time in training steps, without scoring and saving."""
        return float(self.steps["seconds"].sum())

    @property
    def skipped(self) -> list[int]:
        """The steps whose updates were left out."""
        return [int(step) for step in self.steps["step"][self.steps["skipped"] == 1]]

    @property
    def state(self) -> str:
        if self.standing == "unfinished":
            return f"{len(self.steps['step']):,} of {self.plan.steps:,}"
        if self.standing == "accepted":
            return "accepted by hand" if self.verdict and self.verdict.overruled else "finished"
        return self.standing

    @property
    def final(self) -> dict[str, Any]:
        """The latest held-out scoring, if any."""
        return self.held_out[-1] if self.held_out else {}

    @property
    def tasks_and_means(self) -> dict[str, Any]:
        return dict(self.scores.get("tasks", {}) | self.scores.get("means", {}))

    def curve(self, validation: str | None = None) -> tuple[Array, Array]:
        """Tokens, its ancestors' included, and the loss at each scoring: held-out, or on a validation set."""
        lines = (line for line in self.held_out if line["step"] <= len(self.steps["step"]))
        scored = {
            line["step"]: line.get("validation", {}).get(validation, {}) if validation else line for line in lines
        }
        steps, losses = (
            np.array([(step, result["loss"]) for step, result in scored.items() if "loss" in result]).reshape(-1, 2).T
        )
        return self.run.tokens_before + steps * self.plan.tokens_per_step, losses

    def by_position(self) -> tuple[list[int], list[float]]:
        """The latest loss by position, against the end of each range of positions."""
        ranges = [span for span in self.final.get("by_position", ()) if span["tokens"]]
        return [span["end"] for span in ranges], [span["loss"] for span in ranges]

    def step_seconds(self) -> dict[int, float]:
        """The median step time, by length."""
        lengths = self.steps["length"]
        return {int(n): float(np.median(self.steps["seconds"][lengths == n])) for n in np.unique(lengths)}


def step_times(runs: Sequence[Results]) -> tuple[list[Array], str]:
    """Returns each run's step times and their unit: CPU time if all runs have it, and otherwise wall time."""
    if all(np.isfinite(run.steps["cpu_seconds"]).all() for run in runs):
        return [run.steps["cpu_seconds"] for run in runs], "CPU seconds"
    return [run.steps["seconds"] for run in runs], "seconds"
