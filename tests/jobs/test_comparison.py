import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from ddpipe.errors import UserError
from ddpipe.jobs.comparison import arm_recipes, design
from ddpipe.jobs.pipeline import pipeline, plan_recipe
from ddpipe.recipe import Site, load_recipe
from ddpipe.recipe.defaults import identity
from ddpipe.recipe.files import packaged_recipes
from ddpipe.report.arms import Arm, arm_summaries, load_arms
from ddpipe.report.comparison import comparison_report
from ddpipe.report.findings import difference, verdict
from ddpipe.runs.models import model_config
from ddpipe.runs.run import Run
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train import compiling, loop
from tests.helpers import recipe_for, write
from tests.train.runs import CPU, DEFAULTS, lines, small_recipe

PAPER = [name for name in packaged_recipes() if name.startswith("paper/")]


def comparison_of(recipe, site, *choice):
    with pipeline(site, spawn=False) as stages:
        return design(recipe, arm_recipes(recipe, *choice), stages).start(stages)


def plans_of(recipe, site, *choice):
    store, arms = Store.of(site), comparison_of(recipe, site, *choice).arms
    return {arm: [Plan.load(store, Run.load(store, run).plan) for run in runs] for arm, runs in arms.items()}


def test_all_arms_get_the_largest_budget_that_fits_each_and_the_same_holdout(corpus, site):
    recipe = recipe_for(corpus, data__holdout=0.1)
    plans = plans_of(recipe, site, (), 2)
    every = [plan for arm in plans.values() for plan in arm]
    assert list(plans) == ["decompose", "concat", "concat-masked", "best-fit", "skyladder"]
    assert {plan.steps for plan in every} == {plan_recipe(recipe, site).steps}
    assert len({plan.id for plan in every}) == 10
    assert (
        len({plan.ledger.held_out for plan in every})
        == len({tuple(p.seed for p in arm) for arm in plans.values()})
        == 1
    )


def test_all_arms_and_their_pilots_compile_or_not_as_the_baseline_does(corpus, site, monkeypatch):
    recipe = small_recipe(corpus, data__holdout=0.1, compare__match="time")
    with pipeline(site, spawn=False) as stages:
        planned = design(recipe, arm_recipes(recipe, ["decompose", "concat"], 1), stages)
        comparisons = planned.start(stages), planned.pilots(stages).start(stages)
    asked = []
    monkeypatch.setattr(compiling, "by_default", lambda work, *_: asked.append((work.compile_as, work.workload)))
    monkeypatch.setattr(loop, "fit", lambda *_: 1 / 0)
    for _, name in [pair for comparison in comparisons for pair in comparison.in_order()]:
        with pytest.raises(ZeroDivisionError):
            loop.train(Run.load(Store.of(site), name), site, CPU)
    assert asked[0][1] < asked[1][1] and [used for used, _ in asked] == [asked[1][1]] * 4


def test_an_arm_that_cannot_be_planned_is_named_before_any_run_exists(corpus, site):
    arms = {"decompose": None, "greedy": {"schedule.steps": 10**6}}
    with pytest.raises(UserError, match="arm greedy: a budget of 1,000,000 steps"):
        plans_of(recipe_for(corpus, data__holdout=0.1, compare__arms=arms), site)
    assert not (site.workspace / "runs").exists()
    with pytest.raises(UserError, match="there is no arm 'typo'"):
        arm_recipes(recipe_for(corpus), ["concat", "typo"])
    with pytest.raises(UserError, match="so that losses compare"):
        recipe_for(corpus, compare__arms={"other": {"data.tokenizer": "gpt2"}})


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """25 million tokens in documents as long as web pages, and a workspace for them."""
    folder, rng = tmp_path_factory.mktemp("web"), np.random.default_rng(0)
    sizes = 2 + rng.lognormal(6.2, 1.4, 20_000).astype(int)
    write(folder / "web.ds.index", np.cumsum(sizes).astype("<u8").tobytes())
    return write(folder / "web.ds", rng.integers(1, 4096, sizes.sum(), "<u2").tobytes()), Site(workspace=folder / "w")


@pytest.mark.parametrize("name", PAPER)
def test_each_of_the_papers_experiments_plans_at_the_small_size_and_loads_at_the_full_one(name, web):
    corpus = f"data.sources.0.path={web[0]}"
    small = load_recipe(name, [corpus, "size=cpu"])
    plans = plans_of(small, web[1], [name for name in small.compare.arms if name != "iclm"])  # which is slow
    assert all(plan.steps <= 400 and not plan.ledger.repeated for [plan] in plans.values())
    for size, fits in ((small, lambda count: count < 2e6), (load_recipe(name, [corpus]), lambda count: count > 1e8)):
        recipes = [recipe for [recipe] in arm_recipes(size).values()]
        assert len({json.dumps(identity(recipe)) for recipe in recipes}) == len(recipes) > 1
        assert all(
            fits(model_config(recipe.model, 50_277 if size is not small else 4096, 8192).parameters)
            for recipe in recipes
        )


def test_the_interval_is_that_of_a_paired_t_test():
    ours, theirs = np.array([3.0, 3.2, 3.1]), np.array([3.05, 3.22, 3.19])
    gap = difference(ours, theirs)
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx(
        stats.ttest_rel(ours, theirs).confidence_interval()
    )
    assert difference(ours[:1], theirs[:1]).margin is None


def test_the_time_to_reach_a_loss_is_interpolated():
    arm = Arm([], np.array([100, 200, 300]), np.array([[1.0, 2, 4]]), np.array([[5.0, 4, 3]]))
    assert [arm.to_reach(loss) for loss in (6, 3.5, 3, 2.9)] == [(100, 1), (250, 3), (300, 4), None]


@pytest.mark.parametrize("seeds", [3, 8])
def test_all_intervals_hold_together_95_percent_of_the_time_even_if_one_arm_is_noisy(seeds):
    rng, noise = np.random.default_rng(0), np.array([1, 1, 1, 1, 1, 4])[:, None]
    trials = rng.normal(size=(400, 1, seeds)) * 10 + rng.normal(size=(400, 6, seeds)) * noise

    def coverage(among):
        gaps = ([difference(arm, losses[0], among) for arm in losses[1:]] for losses in trials)
        return np.mean([all(abs(gap.mean) <= gap.margin for gap in trial) for trial in gaps])

    assert 0.93 < coverage(5) < 0.985
    assert coverage(1) < 0.88


def test_the_seeds_that_it_asks_for_would_just_settle_the_verdict():
    def gaps(seeds):
        return 1 + stats.zscore(np.arange(seeds), ddof=1)

    more = difference(gaps(3), 0, 4).more_seeds
    assert difference(gaps(3 + more), 0, 4).margin < 1 < difference(gaps(2 + more), 0, 4).margin


def test_a_poor_design_is_warned_of_before_training_and_the_mix_can_be_held(corpus, site):
    def summary(seeds, **changes):
        recipe = recipe_for(*corpus.iterdir(), data__holdout=0.1, layout__min_length=128, **changes)
        with pipeline(site, spawn=False) as stages:
            return design(recipe, arm_recipes(recipe, ["decompose", "concat"], seeds), stages).summary(site)

    poor = summary(2, schedule__steps=20)
    assert (poor["runs"], poor["tokens"]) == (4, 4 * 20 * 1024)
    assert poor["flops"] == pytest.approx(6 * 393_000 * poor["tokens"], rel=0.15)  # the embedding costs none
    for warning, cause in zip(poor["warnings"], ["4 of its longest", "20 steps", "3 seeds", "mixes"], strict=True):
        assert cause in warning
    sound = {"schedule__steps": 100, "schedule__tokens_per_step": 2048, "schedule__max_repeats": 99}
    assert summary(3, **sound, compare__same_mix=True)["warnings"] == []
    assert not (site.workspace / "runs").exists()


def test_matching_by_time_gives_each_arm_the_steps_that_its_pilot_allows(corpus, site):
    recipe = recipe_for(corpus, data__holdout=0.1, schedule__steps=40, compare__match="time")
    with pipeline(site, spawn=False) as stages:
        planned = design(recipe, arm_recipes(recipe, ["decompose", "concat"], 2), stages)
        pilots = planned.pilots(stages).start(stages)
        for arm, name in pilots.in_order():
            run, speed = Run.load(stages.store, name), {"decompose": 1, "concat": 2}[arm]
            lengths = Plan.load(stages.store, run.plan).lengths.tolist()
            steps = [{"step": n, "length": length, "seconds": speed if n else 99} for n, length in enumerate(lengths)]
            write(run.folder(site) / "metrics.jsonl", "".join(f"{json.dumps(step)}\n" for step in steps))
        summary = planned.in_equal_time(pilots.arms, stages).summary(site)
    assert (summary["steps"], summary["seconds"]) == ({"decompose": 80, "concat": 40}, 4 * 80)


def test_the_verdict_tells_a_difference_from_noise_and_finds_the_strongest_rival():
    def arm(kind, seconds, *losses):
        runs = [SimpleNamespace(plan=Plan.model_construct(kind=kind))]
        return Arm(runs, np.array([100]), seconds + np.arange(-1, 2)[:, None], np.array(losses)[:, None])

    # Seeds differ by far more than arms do, so only pairing them shows anything.
    arms = {
        "decompose": arm("decompose", 6, 2.90, 3.91, 4.89),
        "concat": arm("concat", 12, 3, 4, 5),
        "best-fit": arm("best-fit", 8, 2.85, 3.95, 4.90),
        "concat-masked": arm("concat", 7, 3.10, 4.11, 5.09),
    }
    assert [line.split(" in held-out")[0] for line in verdict(arms, "concat")] == [
        "decompose is better than concat",
        "best-fit is within noise of concat",
        "concat-masked is worse than concat",
        "decompose is better than concat-masked",
        "decompose is within noise of best-fit",
    ]
    first = next(verdict(arms, "concat"))
    assert "; 100 seeds would not settle" in list(verdict(arms, "concat"))[-1]
    # Five pairs could have had a verdict, so the t is that of 99% with two degrees of freedom: 9.925.
    assert first.endswith("(-0.1000 ± 0.0573). It took 0.50 times as long to train (0.45 to 0.54 by seed).")


def test_arms_of_different_lengths_are_reported_on_the_positions_that_all_reach(corpus, site):
    arms = {"concat": None, "short": {"layout.max_length": 64}}
    recipe = small_recipe(corpus, data__holdout=0.1, eval__held_out_tokens=2048, eval__every=6, compare__arms=arms)
    comparison, store, expected = comparison_of(recipe, site, (), 2), Store.of(site), {"concat": [], "short": []}
    for arm, name in comparison.in_order():
        run_dir = loop.train(Run.load(store, name), site, CPU).run_dir
        spans = [span for span in lines(run_dir, "held_out.jsonl")[-1]["by_position"] if span["end"] <= 64]
        expected[arm].append(np.average([s["loss"] for s in spans], weights=[s["tokens"] for s in spans]))

    results = load_arms(comparison, site)
    for arm, summary in arm_summaries(results).items():
        assert summary["held_out_loss_by_seed"] == pytest.approx(expected[arm])
        assert len(set(summary["held_out_loss_by_seed"])) == 2
    page = comparison_report(comparison, results).html
    assert {summary["attention"] for summary in arm_summaries(results).values()} == {"sdpa"}
    assert page.count(">sdpa<") == len(results)
    assert "over the first 64 tokens" in page
    assert f"{np.mean(expected['short']) - np.mean(expected['concat']):+.4f} ± " in page


def test_a_slip_in_a_packaged_recipes_name_is_met_with_the_right_one():
    with pytest.raises(UserError, match=r"did you mean paper/curricula\?"):
        load_recipe("paper/curriculum")
    with pytest.raises(UserError, match="cannot read the recipe"):
        load_recipe("paper/curricula.yaml")


def test_each_arm_takes_its_best_candidate_by_a_seed_that_the_comparison_does_not_use(corpus, site):
    tune = {"train.lr": [1e-6, 0.01, 5]}
    recipe = small_recipe(corpus, data__holdout=0.1, eval__held_out_tokens=512, schedule__steps=6, compare__tune=tune)
    with pipeline(site, spawn=False) as stages:
        planned = design(recipe, arm_recipes(recipe, ["decompose"], 2), stages)
        assert planned.summary(site)["runs"] == 3 + 2
        sweep = planned.sweep(stages)
        trial = sweep.start(stages)
        swept = [Run.load(stages.store, name) for _, name in trial.in_order()]
        for run in swept[:2]:
            loop.train(run, site, CPU)
        with pytest.raises(UserError, match="diverged"):
            loop.train(swept[2], site, CPU)
        comparison = planned.tuned(sweep, trial, stages).start(stages)
        runs = [Run.load(stages.store, name) for _, name in comparison.in_order()]
    losses = [lines(run.folder(site), "held_out.jsonl")[-1]["loss"] for run in swept[:2]]
    assert list(comparison.tuning["decompose"].values()) == [*map(pytest.approx, losses), None]
    assert [run.recipe.train.lr for run in runs] == [0.01, 0.01]
    assert len({run.recipe.seed for run in runs + swept}) == 3
    for run in runs:
        loop.train(run, site, CPU)
    report = comparison_report(comparison, load_arms(comparison, site))
    assert (
        report.sections[0].text == ["decompose did best in the sweep with train.lr 0.01."] and "failed" in report.html
    )


def test_arms_tune_settings_of_their_own_and_the_winners_whole_runs_set_the_steps(corpus, site):
    stages_to_try = [{"length": 32, "share": 0.5}, {"length": 64, "share": 0.5}]
    arms = {
        "concat": {"tune": {"layout.short_stage": stages_to_try}},
        "decompose": {"tune": {"schedule.curriculum": ["uniform", "grow-p100"]}},
    }
    recipe = recipe_for(corpus, data__holdout=0.1, schedule__steps=40, compare={"arms": arms, "match": "time"})

    def trial(comparison, may_fail=False):
        """Only in whole runs is decomposition twice as fast. Later candidates have lower losses."""
        for number, (arm, name) in enumerate(comparison.in_order()):
            plan = Plan.load(Store.of(site), (run := Run.load(Store.of(site), name)).plan)
            seconds = 1 if may_fail and arm.startswith("decompose") else 2
            steps = [
                {"step": n, "length": length, "seconds": seconds} for n, length in enumerate(plan.lengths.tolist())
            ]
            write(run.folder(site) / "metrics.jsonl", "".join(f"{json.dumps(step)}\n" for step in steps))
            scores = {"step": plan.steps, "by_position": [{"start": 0, "end": 16, "tokens": 1, "loss": 9 - number}]}
            write(run.folder(site) / "held_out.jsonl", f"{json.dumps(scores)}\n")
            run.finish(Store.of(site))

    with pipeline(site, spawn=False) as stages:
        settled = design(recipe, arm_recipes(recipe, seeds=1), stages).settled(stages, trial)
    [(concat, _)], [(decompose, _)] = settled.runs.values()
    assert (concat.layout.short_stage.length, decompose.schedule.curriculum) == (64, "grow-p100")
    assert settled.summary(site)["steps"] == {"concat": 40, "decompose": 80}


def test_candidates_that_differ_only_in_their_learning_rate_share_a_pilot_that_cannot_diverge(corpus, site):
    tune = {"schedule.tokens_per_step": [256, 1024], "train.lr": [0.001, 1e20]}
    recipe = small_recipe(corpus, data__holdout=0.1, compare__tune=tune, train__lr=0.01)
    with pipeline(site, spawn=False) as stages:
        sweep = design(recipe, arm_recipes(recipe, ["concat"], 1), stages).sweep(stages, for_timing=True)
        names = [name for _, name in sweep.pilots(stages).start(stages).in_order()]
    assert names[0] == names[1] != names[2] == names[3]
    assert {Run.load(Store.of(site), name).recipe.train.lr for name in names} == {0.01}


def test_candidates_of_another_batch_size_get_the_same_tokens_and_a_learning_rate_to_fit(corpus, site):
    recipe = small_recipe(
        corpus, data__holdout=0.1, compare__tune={"schedule.tokens_per_step": [256, 1024]}, **DEFAULTS
    )
    with pipeline(site, spawn=False) as stages:
        sweep = design(recipe, arm_recipes(recipe, ["decompose", "concat"], 1), stages).sweep(stages)
        runs = [Run.load(stages.store, name) for _, name in sweep.start(stages).in_order()]
    assert [plan.steps for [(_, plan)] in sweep.runs.values()] == [24, 6, 24, 6]
    assert runs[0].recipe.train.lr < runs[1].recipe.train.lr


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        ({"baseline": "best-fti"}, "no arm 'best-fti'. The arms are decompose, concat, "),
        ({"tune": {"data.holdout": [0.1]}}, "sets 'data.holdout'"),
        ({"tune": {"train.lr": []}}, "at least 1 item"),
        ({"tune": {"train.lr": [0.1, "fast"]}}, "train.lr"),
        ({"tune": {"train.lr": [1] * 9, "train.clip": [1] * 9}}, "81 combinations"),
        ({"arms": {"concat": None, "decompose": {"tune": {"train.lr": [1, 2]}}}}, "concat has 0, decompose has 2"),
        ({"arms": {"concat": {"tune": {"train.lr": 1}}}}, "needs a list of values"),
        ({"arms": {"concat": {"tune": {"data.holdout": [0.1]}}}}, "sets 'data.holdout'"),
    ],
)
def test_a_slip_in_a_comparisons_settings_is_refused_before_any_work(compare, message, corpus):
    with pytest.raises(UserError, match=message):
        arm_recipes(recipe_for(corpus, data__holdout=0.1, compare=compare))
