"""The training deployment."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from prefect import flow, tags
from prefect.client.schemas.objects import State
from prefect.states import Completed

from ddpipe.errors import UserError
from ddpipe.eval.tasks import check_tasks
from ddpipe.flows import artifacts
from ddpipe.flows.evaluate import evaluate, load_run
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import current, named, patiently, stage, supervised
from ddpipe.flows.tracked import check_tracking, open_tracked, take_up
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.schedule.plan import Plan
from ddpipe.services import flow_runs
from ddpipe.store.files import Store
from ddpipe.train.launch import launch

if TYPE_CHECKING:
    from ddpipe.tracking.runs import TrackedRun


@flow(flow_run_name=named(lambda given: given["run"]), persist_result=False)
@supervised
def train(
    run: str,
    site: SiteFlags = SiteFlags(),  # noqa: B008
    mlflow_parent: str | None = None,
    export: bool = True,
    publish: bool = True,
) -> State[Any]:
    """Train a prepared run on this worker's GPUs, from its last checkpoint, then evaluate it.

    Args:
        run: The run's name, as under `runs/` in the store.
        site: Where to run it. What is left empty comes from the worker.
        mlflow_parent: The id of an MLflow run to nest this one under.
        export: Export the model, and add it to MLflow's registry.
        publish: Upload and export here. The main job does that itself, once the GPUs are free.
    """
    from ddpipe.tracking.relay import Relay  # only here does MLflow's slow import pay off

    client, flow_run = current()
    here, url = site.here(), site.tracking_url()
    store = Store.of(here)
    record = load_run(store, run)
    if record.recipe.eval.tasks:
        stage("check tasks", lambda: check_tasks(record.recipe.eval, here))
    if not record.finished and not Checkpoints(record, here).steps():  # MLflow stops no training that has begun
        check_tracking(url, record.recipe.name, export)

    def connect() -> "TrackedRun":
        tracked = open_tracked(record, here, url, mlflow_parent, flow_run.id)
        take_up(tracked, flow_run.id)
        if link := tracked.link():  # apart, so that an absent Prefect does not hold up the metrics
            threading.Thread(target=artifacts.show_link, args=(client, flow_run.id, link), daemon=True).start()
        return tracked

    # If this raises, the watchdog gives the run in MLflow the state that this flow run ends in.
    with Relay(connect, record.folder(here), Plan.load(store, record.plan).max_length) as relay:
        with artifacts.live_progress() as progress:
            result = stage("train", lambda: launch(record, here, progress, apart=True))
        with suppress(Exception):  # whoever publishes the run waits for MLflow, and sends what is left
            relay.send().set_status("FINISHED")

    # In this process: as a deployment it would wait behind whatever else wants the GPUs.
    parent = patiently(lambda: flow_runs.parent_of(client, flow_run))
    publish = publish or not parent or flow_runs.ended(parent)  # as after Retry in the UI
    with tags(flow_runs.TAG):
        state = evaluate(run, site, export=export, mlflow_parent=mlflow_parent, publish=publish, return_state=True)
    if not state.is_completed():
        raise UserError(
            f"{run} is trained, and its checkpoint is kept at {result.checkpoint}, "
            f"but its evaluation failed: {state.message}"
        )
    return Completed(message=f"Trained {result.steps:,} steps.")
