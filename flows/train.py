"""The training deployment."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import orjson
from prefect import flow, tags
from prefect.client.schemas.objects import State
from prefect.states import Completed

from ddpipe.errors import UserError
from ddpipe.eval.tasks import check_tasks
from ddpipe.flows import artifacts
from ddpipe.flows.artifacts import report_run
from ddpipe.flows.evaluate import evaluate, load_run
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import current, patiently, stage, supervised
from ddpipe.flows.tracked import insistently, open_tracked, take_up
from ddpipe.recipe import Site
from ddpipe.runs.metrics import TRAINER
from ddpipe.runs.run import Run
from ddpipe.services import flow_runs
from ddpipe.store.files import Store
from ddpipe.train.launch import TrainResult, launch

if TYPE_CHECKING:
    from ddpipe.tracking.runs import TrackedRun


@flow(flow_run_name="{run}", persist_result=False)
@supervised
def train(
    run: str,
    site: SiteFlags = SiteFlags(),  # noqa: B008
    mlflow_parent: str | None = None,
    export: bool = True,
) -> State[Any]:
    """Train a prepared run on this worker's GPUs, from its last checkpoint, then evaluate it.

    Args:
        run: The run's name, as under `runs/` in the store.
        site: Where to run it. What is left empty comes from the worker.
        mlflow_parent: The id of an MLflow run to nest this one under.
        export: Export the model, and add it to MLflow's registry.
    """
    from ddpipe.tracking.relay import Relay  # only here does MLflow's slow import pay off

    client, flow_run = current()
    here, url = site.here(), site.tracking_url()
    store = Store.of(here)
    record = load_run(store, run)
    if record.recipe.eval.tasks:
        stage("check tasks", lambda: check_tasks(record.recipe.eval, here))

    def connect() -> "TrackedRun":
        tracked = open_tracked(record, store, url, mlflow_parent, flow_run.id)
        take_up(tracked, flow_run.id)
        if link := tracked.link():  # apart, so that an absent Prefect does not hold up the metrics
            threading.Thread(target=artifacts.show_link, args=(client, flow_run.id, link), daemon=True).start()
        return tracked

    # If this raises, the watchdog gives the run in MLflow the state that this flow run ends in.
    with Relay(connect, record.folder(here)) as relay:
        with artifacts.live_progress() as progress:
            result = stage("train", lambda: launch(record, here, progress, apart=True))
        stage("log", lambda: _log_result(insistently(relay.send), record, here, result))

    # In this process: as a deployment it would wait behind whatever else wants the GPUs.
    patiently(client.hello)
    with tags(flow_runs.TAG):
        state = evaluate(run, site, export=export, mlflow_parent=mlflow_parent, return_state=True)
    if not state.is_completed():
        raise UserError(
            f"{run} is trained, and its checkpoint is kept at {result.checkpoint}, "
            f"but its evaluation failed: {state.message}"
        )
    return Completed(message=f"Trained {result.steps:,} steps.")


def _log_result(tracked: "TrackedRun", run: Run, site: Site, result: TrainResult) -> None:
    files = report_run(run, site)
    files |= {f"checkpoint/{path.name}": path for path in result.checkpoint.iterdir() if path.is_file()}
    files |= {path.name: path for path in result.run_dir.glob("*.jsonl")}
    facts = {}
    with suppress(FileNotFoundError):
        facts = orjson.loads((result.run_dir / TRAINER).read_bytes())
    facts = {f"trainer.{key}": value for key, value in facts.items() if key != "format"}
    insistently(lambda: tracked.describe(tags=facts))
    insistently(lambda: tracked.log_files(files))
    insistently(lambda: tracked.set_status("FINISHED"))
