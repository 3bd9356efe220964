"""The `train` flow: trains a prepared run, and sends its metrics to MLflow meanwhile."""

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
from ddpipe.flows.publish import publish_divergence
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import current_flow_run, retry_prefect, run_as_task, run_name, supervised
from ddpipe.flows.tracking import check_mlflow, experiment_of, mark_running, open_mlflow_run
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.divergence import Diverged
from ddpipe.schedule.plan import Plan
from ddpipe.services import flow_runs
from ddpipe.store.files import Store
from ddpipe.train.launch import finished_result, launch

if TYPE_CHECKING:
    from ddpipe.tracking.runs import TrackedRun


@flow(flow_run_name=run_name(lambda parameters: parameters["run"]), persist_result=False, validate_parameters=False)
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
        run: The run's name, which is its folder under `runs/` in the store.
        site: The machine settings. Empty fields take the worker's values.
        mlflow_parent: The id of an MLflow run to nest this one under.
        export: Export the model, and add it to MLflow's registry.
        publish: Upload and export in this flow. The main job does that itself, once the GPUs are free.
    """
    from ddpipe.tracking.relay import Relay  # MLflow is slow to import, so only flows that use it load it

    client, flow_run = current_flow_run()
    worker_site, url = site.resolve(), site.tracking_url()
    store = Store.of(worker_site)
    record = load_run(worker_site, run)
    already_trained = finished_result(record, worker_site) is not None
    if record.recipe.eval.tasks:
        run_as_task("check tasks", lambda: check_tasks(record.recipe.eval, worker_site))
    if not record.finished and not Checkpoints(record, worker_site).steps():  # MLflow never blocks a resume
        check_mlflow(url, record.recipe.name, export, experiment_of(record, store))

    def connect() -> "TrackedRun":
        tracked = open_mlflow_run(record, worker_site, url, mlflow_parent, flow_run.id)
        mark_running(tracked, flow_run.id)
        if link := tracked.ui_url():  # in a thread, so that a Prefect outage does not delay the metrics
            threading.Thread(target=artifacts.show_link, args=(client, flow_run.id, link), daemon=True).start()
        return tracked

    # If this raises, the watchdog closes the MLflow run to match this flow run's final state.
    with Relay(connect, record.folder(worker_site), Plan.load(store, record.plan).max_length) as relay:
        try:
            with artifacts.live_progress() as progress:
                result = run_as_task("train", lambda: launch(record, worker_site, progress, apart=True))
        except Diverged:
            publish_divergence(record, site, relay)
            raise
        with suppress(Exception):  # `publish_run` waits for MLflow later, and sends what is left
            relay.send().set_status("FINISHED")

    # Evaluate in this process, because a deployment would queue behind other work for the GPUs.
    parent = retry_prefect(lambda: flow_runs.parent_of(client, flow_run))
    publish = publish or not parent or flow_runs.has_ended(parent)  # no parent waits after a Retry in the UI
    with tags(flow_runs.TAG):
        state = evaluate(run, site, export=export, mlflow_parent=mlflow_parent, publish=publish, return_state=True)
    if state.name == flow_runs.REJECTED:
        return flow_runs.rejected_state(str(state.message))
    if not state.is_completed():
        raise UserError(
            f"{run} is trained, and its checkpoint is kept at {result.checkpoint}, "
            f"but its evaluation failed: {state.message}"
        )
    if already_trained:
        return Completed(message=f"Nothing was trained: {run} had already finished its {result.steps:,} steps.")
    return Completed(message=f"Trained {result.steps:,} steps.")
