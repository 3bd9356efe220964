import numpy as np
import pytest
from scipy import stats

from ddpipe.cluster import Cluster
from ddpipe.comparison import arm_recipes, plan_comparison
from ddpipe.errors import UserError
from ddpipe.model.from_recipe import model_config
from ddpipe.pipeline import plan_recipe, tokenize
from ddpipe.progress import silent
from ddpipe.recipe import Site, load_recipe
from ddpipe.recipe.files import packaged_recipes
from ddpipe.report.verdict import Arm, difference
from ddpipe.runs import Run
from ddpipe.schedule.plan import Plan
from ddpipe.storage import Store
from tests.helpers import recipe_for, write

PAPER = [name for name in packaged_recipes() if name.startswith("paper/")]


def plans_of(recipe, site, *choice):
    store, cluster = Store.of(site), Cluster(site, spawn=False)
    snapshot = tokenize(recipe, site, cluster, silent).snapshot
    comparison = plan_comparison(recipe, arm_recipes(recipe, *choice), site, snapshot, cluster, silent)
    return {arm: [Plan.load(store, Run.load(store, run).plan) for run in runs] for arm, runs in comparison.arms.items()}


def test_all_arms_get_the_largest_budget_that_fits_each_and_the_same_holdout(corpus, site):
    recipe = recipe_for(corpus, data__holdout=0.1)
    plans = plans_of(recipe, site, (), 2)
    every = [plan for own in plans.values() for plan in own]
    assert list(plans) == ["decompose", "concat", "concat-masked", "best-fit", "skyladder"]
    assert {plan.steps for plan in every} == {plan_recipe(recipe, site).steps}
    assert len({plan.id for plan in every}) == 10
    assert (
        len({plan.ledger.held_out for plan in every})
        == len({tuple(p.seed for p in own) for own in plans.values()})
        == 1
    )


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
    plans = plans_of(small, web[1])
    assert all(plan.steps <= 400 and not plan.ledger.repeated for [plan] in plans.values())
    for size, fits in ((small, lambda count: count < 2e6), (load_recipe(name, [corpus]), lambda count: count > 1e8)):
        recipes = [recipe for [recipe] in arm_recipes(size).values()]
        assert len({recipe.key for recipe in recipes}) == len(recipes) > 1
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
