"""Where a run starts in another: by `train.branch`, or at the end of the last by `on_new_data: continue`. And
advice for a recipe that starts from nothing where it could have branched.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec, resolve_tokenizer
from ddpipe.errors import UserError
from ddpipe.layout.holdout import longest_held_out
from ddpipe.recipe import Recipe, Site, override
from ddpipe.recipe.data import Source
from ddpipe.recipe.training import Branch
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.models import model_config, peak_lr, pretrained_config, run_config, with_positions
from ddpipe.runs.run import Run, all_runs, find_run
from ddpipe.schedule.plan import Ancestor, Plan
from ddpipe.schedule.rates import in_steps, rates_of
from ddpipe.store.files import Store


class Origin(NamedTuple):
    parent: str
    step: int
    tokens_before: int
    ancestors: list[Ancestor]
    """The oldest first."""


def origin_in(store: Store, parent: Run, step: int | None = None, skip: int = 0) -> Origin:
    """By default, at the parent's end."""
    plan = Plan.load(store, parent.plan)
    at_branch, step = bool(step), step or plan.steps
    earlier = plan.ancestors
    if parent.continues and not earlier:  # its plan was stored before plans named their ancestors
        *later, first = parent.lineage(store)
        if first.continues and at_branch:
            raise UserError(
                f"{first.name} continues {first.continues}, which is gone, so the tokens that it used are unknown "
                "and a branch might repeat them. To accept that, start from the weights with model.from_pretrained."
            )
        plans = (store.find(f"plans/{run.plan}.json", Plan) for run in [*later, first][:0:-1])
        earlier = [Ancestor(plan=own.id, steps=own.steps) for own in plans if own]
    ancestors = [*earlier, Ancestor(plan=plan.id, steps=min(plan.steps, step + skip))]
    return Origin(parent.name, step, parent.tokens_before + step * plan.tokens_per_step, ancestors)


def origin_of(recipe: Recipe, site: Site) -> Origin | None:
    """Where `train.branch` points. That stays as it was at the recipe's first run, however its parent goes on."""
    if not (branch := recipe.train.branch):
        return None
    store = Store.of(site)
    first = min(
        (run for run in all_runs(store) if run.recipe.key == recipe.key), key=lambda run: run.created, default=None
    )
    if first and first.continues and first.parent_step and (plan := store.find(f"plans/{first.plan}.json", Plan)):
        return Origin(first.continues, first.parent_step, first.tokens_before, plan.ancestors)
    parent = Run.named(store, branch.run, "train.branch.run takes a name from `ddpipe runs`.", besides=recipe)
    step = _step(parent, branch, site)
    _check_alike(recipe, parent, site)
    _check_read_alike(recipe, parent.lineage(store))
    return origin_in(store, parent, step, branch.skip)


def _step(parent: Run, branch: Branch, site: Site) -> int:
    steps = Checkpoints(parent, site).with_state()
    if steps and branch.step in (None, *steps):
        return branch.step or steps[0]
    at = f" at step {branch.step}" if branch.step else ""
    choices = f"These steps have: {', '.join(map(str, steps[::-1]))}. " if steps else ""
    raise UserError(
        f"train.branch: {parent.name} has no checkpoint with optimizer state{at}. {choices}A run keeps that state "
        "at its train.milestones, and at its end if it has `lr_schedule: wsd` and `cooldown: 0`. To start from "
        "weights alone, give a checkpoint to model.from_pretrained."
    )


def _check_alike(recipe: Recipe, parent: Run, site: Site) -> None:
    store, remedy = Store.of(site), "Give the branch its parent's settings, as `extends` does."
    if recipe.train.optimizer != parent.recipe.train.optimizer:
        raise UserError(
            f"train.branch: {parent.name} has the optimizer {parent.recipe.train.optimizer}, whose state "
            f"{recipe.train.optimizer} cannot use. {remedy} Or take its weights alone, with model.from_pretrained."
        )
    if recipe.train.weights != parent.recipe.train.weights:
        raise UserError(
            f"train.branch: {parent.name} has `train.weights: {parent.recipe.train.weights}`, and optimizer state for "
            f"just those. {remedy} Or take its weights alone, with model.from_pretrained."
        )
    spec: TokenizerSpec = Plan.load(store, parent.plan).tokenizer
    if resolve_tokenizer(recipe.data, store) != spec:
        raise UserError(
            f"train.branch: {parent.name} has another tokenizer or other markers ({parent.recipe.data.tokenizer}, "
            f"ending texts with id {spec.eos}). {remedy}"
        )
    positions = {"rope_base", "rope_scaling"}
    if recipe.model.model_dump(exclude=positions) != parent.recipe.model.model_dump(exclude=positions):
        ours, theirs = model_config(recipe.model, spec.vocab_size, 1), run_config(parent, site)
        shape = {key: own for key, own in theirs if key not in {*positions, "max_length", "chat_template", "base"}}
        if differing := [
            f"{key} {own}, not {getattr(ours, key)}" for key, own in shape.items() if getattr(ours, key) != own
        ]:
            raise UserError(
                f"train.branch: {parent.name} is a model of another shape: {'; '.join(differing)}. {remedy}"
            )


def _check_read_alike(recipe: Recipe, ancestors: list[Run]) -> None:
    """Documents are recognised by their content, which another way of cutting the same files would change."""
    for run in ancestors:
        known = {(source.path, source.reading) for source in run.recipe.data.sources}
        paths_by_cut: dict[tuple[object, ...], list[str]] = {}
        for source in run.recipe.data.sources:
            paths_by_cut.setdefault(_cut(source), []).append(source.path)
        for source in (source for source in recipe.data.sources if (source.path, source.reading) not in known):
            cut_otherwise = (path for cut, paths in paths_by_cut.items() if cut != _cut(source) for path in paths)
            if any(_may_hold(path, source.path) or _may_hold(source.path, path) for path in cut_otherwise):
                raise UserError(
                    f"train.branch: source {source.name!r} cuts files that {run.name} trained on into other documents, "
                    "by its `separator`, `format` or grouping, so their used tokens cannot be told. Read them as that "
                    "run did, or start from its weights with model.from_pretrained."
                )


def _cut(source: Source) -> tuple[object, ...]:
    """The settings that decide where a source's documents begin and end."""
    return source.separator, source.format == "lines", source.group_by, source.order_by


def _may_hold(outer: str, inner: str) -> bool:
    """Whether one source's path lies within another's, as far as that has no wildcard."""
    return f"{inner}/".startswith(f"{outer}/".partition("*")[0].partition("?")[0])


def warnings_on(recipe: Recipe, plan: Plan, site: Site) -> list[str]:
    """The plan's own, and those that depend on how it is trained. Raises if the learning rates do not fit it."""
    return [
        *plan.warnings,
        *_on_training(recipe, plan),
        *_on_context(recipe, plan, site),
        *_on_earlier_runs(recipe, plan, site),
    ]


def _on_training(recipe: Recipe, plan: Plan) -> Iterator[str]:
    train = recipe.train
    cooling, asked = rates_of(recipe, plan, peak_lr(recipe)).cooling, in_steps(train.cooldown, plan.steps)
    if cooling and abs(cooling - asked) > max(1, asked / 2):
        yield (
            f"The cool-down takes {cooling:,} steps and not {asked:,}, since it spans whole cycles of the curriculum. "
            "Raise schedule.cycles to come closer."
        )
    if train.warmup >= plan.steps > 1:
        yield f"The warm-up of {train.warmup:,.0f} steps is as long as the run, which never holds its peak rate."
    if cooling is None and train.cooldown != type(train)().cooldown:
        yield "train.cooldown has no effect without `train.lr_schedule: wsd`."
    if late := [str(step) for step in train.milestones if step > plan.steps and not train.branch]:
        yield f"The run ends at step {plan.steps:,}, before the milestones {', '.join(late[:9])}."


def _on_context(recipe: Recipe, plan: Plan, site: Site) -> Iterator[str]:
    store, model, longest = Store.of(site), recipe.model, plan.max_length
    if (
        plan.ledger.held_out
        and (reach := longest_held_out(store, plan.snapshot, recipe.data.holdout, longest)) < longest
    ):
        yield (
            f"The longest held-out document found has {reach:,} tokens, so no score shows what rows of {longest} "
            "teach. Raise data.holdout, or add long documents to eval.validation."
        )
    if origin := origin_of(recipe, site):
        old, name = run_config(Run.load(store, origin.parent), site), origin.parent
    elif model.from_pretrained and not plan.ancestors:
        old, name = pretrained_config(model.from_pretrained), model.from_pretrained
    else:
        return
    new = with_positions(old, model, longest)
    stretch = [(own.rope_scaling or {}).get("factor", 1) for own in (old, new)]
    covered = old.max_length * stretch[1] / stretch[0]
    if longest > covered and new.rope_base < 0.9 * (base := old.base_for(round(longest * old.max_length / covered))):
        yield (
            f"Rows of {longest} outgrow the {old.max_length} positions of {name}, and its RoPE is not "
            f"stretched to fit. Set model.rope_base to {float(f'{base:.2g}'):.0f} or more, or give model.rope_scaling."
        )


def _on_changed_documents(plan: Plan, earlier: list[Plan]) -> Iterator[str]:
    """The parent's ledger counts the tokens of its own ancestors, as far as it found them."""
    parent, steps = earlier[-1], plan.ancestors[-1].steps
    distinct = np.minimum(parent.taken_by(steps), [bucket.supply for bucket in parent.buckets])
    known = int(distinct.sum(1) @ [bucket.length for bucket in parent.buckets]) - parent.ledger.padding
    same_sources = parent.sources.keys() <= plan.sources.keys() and parent.snapshot != plan.snapshot
    if same_sources and (lost := known + parent.ledger.ancestors * (not parent.replays) - plan.ledger.ancestors) > 0:
        yield (
            f"{lost:,} tokens that its ancestors trained on are in documents that have since been removed, edited or "
            "held out. An edited document counts as new, so its old text may be trained on again."
        )


def _going_on(run: Run, site: Site) -> str:
    checkpoints = Checkpoints(run, site)
    if checkpoints.with_state()[:1] == checkpoints.steps(marked=True)[:1]:
        return f"`train.branch: {{run: {run.name}}}` goes on from it, with unseen tokens and schedule.steps more steps."
    return (
        f"`train.branch: {{run: {run.name}}}` goes on with unseen tokens, but needs a checkpoint with optimizer state, "
        "which its last has not. `ddpipe runs` shows any earlier ones; `train.milestones` keeps them."
    )


def _on_earlier_runs(recipe: Recipe, plan: Plan, site: Site) -> Iterator[str]:
    store, source = Store.of(site), recipe.model.from_pretrained
    if plan.ancestors:
        earlier, branch = [Plan.load(store, own.plan) for own in plan.ancestors], recipe.train.branch
        origin = origin_of(recipe, site) if branch and not branch.step else None
        parent = origin and store.find(f"runs/{origin.parent}/run.json", Run)
        if origin and parent and parent.finished and origin.step < earlier[-1].steps:
            yield (
                f"This branch starts at step {origin.step:,} of {parent.name}'s {earlier[-1].steps:,}: its last with "
                "optimizer state. If its rate had fallen by then, give the branch a train.warmup or a lower train.lr."
            )
        if recipe.train.branch and not plan.replays:
            yield from _on_changed_documents(plan, earlier)
        shares = [own.ledger.held_out / own.ledger.read for own in earlier if own.snapshot == plan.snapshot]
        if any(share < plan.ledger.held_out / plan.ledger.read for share in shares):
            yield "data.holdout is above an ancestor's, which has trained on some of the documents that are held out."
        return
    if source and (found := find_run(source, None, site)):
        theirs = found.store.find(f"snapshots/{found.run.snapshot}.json", Snapshot)
        ours = {shard.id for shard in Snapshot.load(store, plan.snapshot).shards}
        paths = {own.path for own in recipe.data.sources} & {own.path for own in found.run.recipe.data.sources}
        if paths or (theirs and ours & {shard.id for shard in theirs.shards}):
            yield (
                f"model.from_pretrained is a model of {found.run.name}, which was trained on this corpus too, so its "
                f"data will be replayed. {_going_on(found.run, site.model_copy(update={'store': found.store.address}))}"
            )
    runs, unbounded = all_runs(store), {"schedule.steps": None, "schedule.tokens": None}
    if any(run.recipe.key == recipe.key for run in runs):
        return
    for run in (run for run in reversed(runs) if run.recipe.name == recipe.name):
        shorter = run.recipe.schedule.budget
        if shorter and shorter < plan.steps and override(run.recipe, unbounded).key == override(recipe, unbounded).key:
            yield (
                f"{run.name} is this recipe with {shorter:,} steps, and a larger budget starts again at step 0. "
                + _going_on(run, site)
            )
            return
