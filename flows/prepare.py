"""The main job."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import FlowRun, State
from prefect.states import Completed
from pydantic import ValidationError

from ddpipe.flows import artifacts
from ddpipe.flows.artifacts import report_data
from ddpipe.flows.follow import train_on_gpu
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import current, named, patiently, stage, supervised
from ddpipe.flows.tracked import check_tracking
from ddpipe.jobs.pipeline import pipeline, plainly
from ddpipe.recipe import Recipe
from ddpipe.runs.run import is_done
from ddpipe.services import flow_runs
from ddpipe.store.files import Store


def recipe_name(parameters: Mapping[str, Any]) -> str:
    """Of the flow run that is starting, whose recipe may not be parsed yet."""
    recipe = parameters["recipe"]
    return str(recipe.name if isinstance(recipe, Recipe) else recipe.get("name", "ddpipe"))


@flow(flow_run_name=named(recipe_name), persist_result=False)
@supervised
def prepare(recipe: Recipe, site: SiteFlags = SiteFlags(), fresh: bool = False) -> State[Any]:  # noqa: B008
    """Prepare what is new in a corpus, then have the "gpu" pool train and evaluate a model.

    Args:
        recipe: The experiment. Give paths in full, as the worker sees them.
        site: Where to run it. What is left empty comes from the worker.
        fresh: Train on today's corpus, even if a run is unfinished or little is new.
    """
    client, flow_run = current()
    here = site.here()
    store = Store.of(here)
    if earlier := patiently(lambda: _earlier_run(recipe, store)):
        patiently(lambda: client.update_flow_run_labels(flow_run.id, {flow_runs.YIELDED_TO: str(earlier.id)}))
        return flow_runs.skipped()

    with artifacts.live_progress() as progress, pipeline(here, progress, stage, always=True) as stages:
        run, reason = stages.choose_run(recipe, fresh)
        patiently(lambda: client.update_flow_run_labels(flow_run.id, {flow_runs.RUN: run.name}))
        if is_done(store, run):
            return Completed(name="Nothing to do", message=f"Nothing to do. {reason}")
        stage("report", lambda: report_data(run, replace(stages, stage=plainly)))

    if url := site.known_tracking_url():
        check_tracking(url, recipe.name)
    outcome = train_on_gpu(run, site.model_copy(update={"store": store.address}))
    if outcome.mlflow_link:
        artifacts.show_link(client, flow_run.id, outcome.mlflow_link)
    loss = "" if outcome.held_out_loss is None else f" Held-out loss: {outcome.held_out_loss:.4f}."
    return Completed(message=f"Trained {run.name}.{loss}")


def _earlier_run(recipe: Recipe, store: Store) -> FlowRun | None:
    """A flow run of this recipe on this store that started first, and is still going or paused.

    A deployment's concurrency limit would miss runs from the terminal, and its lease would end
    a run whenever the server is away for some minutes.
    """
    client, mine = current()
    going = [run for run in flow_runs.find(client, "RUNNING", "CANCELLING", "PAUSED") if run.flow_id == mine.flow_id]
    for other in sorted(going, key=lambda run: (run.state.timestamp if run.state else run.created, run.id)):
        if other.id == mine.id:
            break
        with suppress(ValidationError):  # parameters from another version of ddpipe
            key = Recipe.model_validate(other.parameters["recipe"]).key
            address = Store.of(SiteFlags.model_validate(other.parameters.get("site")).here()).address
            paused = other.state and other.state.is_paused()
            if (key, address) == (recipe.key, store.address) and (paused or not flow_runs.known_dead(other)):
                return other
    return None
