"""The six layouts at equal training time, and the search for the decomposed recipe that takes part.

    python benchmarks/layouts.py search CORPUS    # one seed
    python benchmarks/layouts.py confirm CORPUS   # other seeds; writes docs/figures/baselines.png

Each folder of CORPUS is a source. This is `ddpipe compare` on one thread and with no servers, which would share the
cores. It resumes.
"""

import argparse
import json
import logging
from pathlib import Path

import torch
from common import describe_machine

from ddpipe.cli.output import out, render_report
from ddpipe.eval.evaluate import evaluate
from ddpipe.eval.tasks import Evaluation, check_tasks
from ddpipe.jobs.comparison import arm_recipes, design
from ddpipe.jobs.pipeline import pipeline
from ddpipe.ranks.world import ALONE
from ddpipe.recipe import Site, load_recipe
from ddpipe.recipe.recipe import BUILT_IN_ARMS
from ddpipe.report.comparison import comparison_report, load_arms
from ddpipe.runs.run import Comparison, Run, StoredRun
from ddpipe.store.files import Store
from ddpipe.train.loop import train

MASKED = BUILT_IN_ARMS["concat-masked"]


def decomposed(shares: list[int], steps: int, cycles: int = 12, **more: str) -> dict[str, object]:
    """The shares end at 1,024. So many steps take about as long as the baseline's 100."""
    mixture = {1024 >> at: share for at, share in enumerate(reversed(shares))}
    settings = {"layout.min_length": min(mixture), "schedule.mixture": mixture, "schedule.cycles": cycles}
    return settings | {"schedule.steps": steps} | {key.replace("_", "."): value for key, value in more.items()}


SHORT = [2, 2, 2, 2, 1, 1]
SEARCH = {
    "concat-masked": {},
    "masked at 0.016": MASKED | {"train.lr": 0.016},
    "masked at 0.064": MASKED | {"train.lr": 0.064},
    "masked cooling 0.5": MASKED | {"train.cooldown": 0.5},
    "skyladder": {},
    "natural": {"schedule.steps": 106},
    "equal from 64": decomposed([1] * 5, 120, 10) | {"schedule.mixture": "equal"},
    "short": decomposed(SHORT, 135),
    "short in 5 cycles": decomposed(SHORT, 135, 5),
    "short and uniform": decomposed(SHORT, 135, 1, schedule_curriculum="uniform"),
    "short led by start": decomposed(SHORT, 135, layout_lead="start"),
    "short from 16": decomposed([1, *SHORT], 138),
}
WINNER = "short"


def run_all(comparison: Comparison, site: Site, gains: bool) -> None:
    store = Store.of(site)
    for arm, name in comparison.in_order():
        result = train(run := Run.load(store, name), site, ALONE)
        if gains and not (result.run_dir / "eval/scores.json").exists():
            tasks, folder = check_tasks(run.recipe.eval, site), result.run_dir / "eval"
            evaluate(Evaluation(str(result.checkpoint), tasks, folder, StoredRun(store, run)), ALONE)
        print(f"{arm}, seed {run.recipe.seed}: done", flush=True)


def main(mode: str, corpus: Path, seeds: int, site: Site) -> None:
    sources = [{"path": str(path)} for path in sorted(corpus.iterdir()) if path.is_dir()]
    changes = {"data.sources": sources, "compare.arms": SEARCH, "compare.seeds": 1}
    if mode == "confirm":
        arms = dict.fromkeys(BUILT_IN_ARMS) | {"decompose": SEARCH[WINNER]}
        changes |= {"compare.arms": arms, "compare.seeds": seeds, "seed": 1, "train.cooldown": 0.5, "eval.every": 50}
    sets = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
    recipe = load_recipe(Path(__file__).with_suffix(".yaml"), sets)
    print(describe_machine())
    with pipeline(site, spawn=False) as stages:
        planned = design(recipe, arm_recipes(recipe), stages)
        if mode == "confirm":
            run_all(pilots := planned.pilots(stages).start(stages), site, gains=False)
            planned = planned.in_equal_time(pilots, stages)
        print(planned.summary(site), flush=True)
        comparison = planned.start(stages)
    run_all(comparison, site, gains=mode == "confirm")
    report = comparison_report(comparison, load_arms(comparison, site))
    for item in render_report(report, "Verdict", "Results", "Long context", "Mix of sources"):
        out.print(item)
    print(report.save(site.workspace / "reports" / f"{mode}.html"))
    if mode == "confirm":
        (Path(__file__).parents[1] / "docs/figures/baselines.png").write_bytes(report.figures["long-context"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["search", "confirm"])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--seeds", type=int, default=15)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    main(arguments.mode, arguments.corpus.resolve(), arguments.seeds, Site.load())
