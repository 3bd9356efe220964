"""The `evaluate` flow: scores a trained run, and adds its model to MLflow's registry."""

from pathlib import Path
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed

from ddpipe.eval.tasks import files_id
from ddpipe.flows import artifacts
from ddpipe.flows.publish import final_model, publish_run
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import run_as_task, run_name, supervised
from ddpipe.jobs.evaluation import score_run
from ddpipe.recipe import Site
from ddpipe.runs.migration import migrate
from ddpipe.runs.run import Run
from ddpipe.runs.settings import scores_before
from ddpipe.store.files import Store
from ddpipe.train.launch import TrainResult


@flow(flow_run_name=run_name(lambda parameters: parameters["run"]), persist_result=False)
@supervised
def evaluate(
    run: str,
    site: SiteFlags = SiteFlags(),  # noqa: B008
    more_tasks: list[str] = [],  # noqa: B006
    export: bool = True,
    mlflow_parent: str | None = None,
    publish: bool = True,
) -> State[Any]:
    """Score a trained run on its recipe's tasks, export it, and log both to its run in MLflow.

    Args:
        run: The run's name, which is its folder under `runs/` in the store.
        site: The machine settings. Empty fields take the worker's values.
        more_tasks: Tasks to score in addition to the recipe's: names, groups or JSON lines files.
        export: Export the model, and add it to MLflow's registry.
        mlflow_parent: The id of the MLflow run that this one is nested under.
        publish: Log and export in this flow. If false, the scores stay in the store for the caller to publish.
    """
    worker_site = site.resolve()
    record = load_run(worker_site, run)
    if (tasks := list(dict.fromkeys(record.recipe.eval.tasks + more_tasks))) or scores_before(record.recipe):
        run_as_task("score", lambda: _score(record, worker_site, final_model(record, worker_site), tasks))
    if publish:
        publish_run(record, site, mlflow_parent, export, bool(more_tasks))
    return Completed(
        message=f"Scored {', '.join(Path(task).name for task in tasks)}." if tasks else "No tasks to score."
    )


def load_run(site: Site, name: str) -> Run:
    migrate(site)
    return Run.named(Store.of(site), name, "Workers on several machines need a --store that all of them reach.")


def _score(run: Run, site: Site, result: TrainResult, tasks: list[str]) -> None:
    if (task_files := files_id(run.recipe.eval)) != run.task_files:  # they have changed since the run was prepared
        run.task_files = task_files
        run.save(Store.of(site))
    with artifacts.live_progress() as progress:
        score_run(run, site, result.checkpoint, tasks, progress)
    for path in filter(Path.is_file, (result.run_dir / "eval").rglob("*")):
        Store.of(site).upload(f"{run.key}/{path.relative_to(result.run_dir)}", path)
