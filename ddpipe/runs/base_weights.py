"""The models that a run needs beside its checkpoints: LoRA's base, and the teacher to distil from. Needs no torch."""

from pathlib import Path

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.manifest import BaseWeights, Lora
from ddpipe.runs.run import Run, all_runs, initial_weights_id
from ddpipe.store.files import Store


def check_base(base: BaseWeights) -> None:
    """On other weights an adapter would load without an error, and give a worse model."""
    problem = f"this LoRA checkpoint holds only what was trained, and needs its base model, {base.name}"
    try:
        found = initial_weights_id(base.name)
    except UserError as error:
        cause = "Put it back there." if Path(base.name).is_absolute() else f"The cause: {error}"
        raise UserError(f"{problem}, which is missing. {cause}") from None
    if found != base.id:
        raise UserError(f"{problem}, whose weights or config have changed since. Put the original files back.")


def saved_lora(run: Run, site: Site) -> Lora | None:
    """What the run's newest checkpoint records, or else its parent's."""
    for holder in run.lineage(Store.of(site))[:2]:
        checkpoints = Checkpoints(holder, site)
        if saved := next(filter(None, map(checkpoints.manifest, checkpoints.steps(marked=True))), None):
            return saved.lora
    return None


def base_weights(run: Run, site: Site) -> BaseWeights | None:
    """The checked base of a LoRA run: the one that it or its parent was trained on, or else its pretrained model."""
    if run.recipe.train.weights != "lora" or not run.source:
        return None
    if saved := saved_lora(run, site):
        check_base(saved.base)
        return saved.base
    name = str(Path(run.source).resolve()) if Path(run.source).exists() else run.source
    return BaseWeights(name=name, id=initial_weights_id(name))


def teacher_of(run: Run, store: Store) -> str | None:
    """A branch, and a model that is continued each night, keep their first ancestor's teacher."""
    return (run.lineage(store)[-1].source or run.source) if run.recipe.train.distill else None


def dependents_of(run: Run, site: Site) -> dict[str, int]:
    """The store's runs whose LoRA base or teacher is a checkpoint of this run, each with that checkpoint's step.

    A finished run counts too, since a branch from it reads the same teacher.
    """
    checkpoints, found = Checkpoints(run, site), {}
    steps = {checkpoints.folder(step).resolve(): step for step in checkpoints.steps(marked=True)}
    for other in all_runs(checkpoints.store):
        model = other.source if other.recipe.train.weights == "lora" else teacher_of(other, checkpoints.store)
        if model and (step := steps.get(Path(model).resolve())):
            found[other.name] = step
    return found
