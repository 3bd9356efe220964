"""The evaluation deployment: scores, and the model in MLflow's registry."""

import functools
import os
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed

from ddpipe.errors import UserError
from ddpipe.flows import artifacts
from ddpipe.flows.harness import current, stage, supervised
from ddpipe.flows.outcome import Outcome, evaluation_id
from ddpipe.flows.reports import report_run
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.tracked import insistently, open_tracked
from ddpipe.recipe import Site
from ddpipe.runs import Run, all_runs
from ddpipe.services.environment import site_variables
from ddpipe.services.redact import redact
from ddpipe.services.tether import tethered
from ddpipe.storage import Store
from ddpipe.train.launch import TrainResult, finished_result

if TYPE_CHECKING:
    from ddpipe.tracking.runs import TrackedRun


@flow(flow_run_name="{run}", persist_result=False)
@supervised
def evaluate(
    run: str,
    site: SiteFlags = SiteFlags(),  # noqa: B008
    more_tasks: list[str] = [],  # noqa: B006
    export: bool = True,
    mlflow_parent: str | None = None,
) -> State[Any]:
    """Score a trained run on its recipe's tasks, export it, and log both to its run in MLflow.

    Args:
        run: The run's name, as under `runs/` in the store.
        site: Where to run it. What is left empty comes from the worker.
        more_tasks: Tasks to score beyond the recipe's: names, groups or JSON lines files.
        export: Export the model, and add it to MLflow's registry.
        mlflow_parent: The id of the MLflow run that this one is nested under.
    """
    from ddpipe.tracking import metrics, registry
    from ddpipe.tracking.relay import Relay

    here, url = site.here(), site.tracking_url()
    store = Store.of(here)
    record = load_run(store, run)
    if not (result := finished_result(record, here)):
        raise UserError(f"{run} has no final model. Train it first, or give a checkpoint to `ddpipe eval`.")
    # A run that was trained with no server gets its curves here.
    connect = functools.partial(open_tracked, record, store, url, mlflow_parent, current()[1].id)
    tracked = insistently(Relay(connect, result.run_dir).send)

    scores: dict[str, float] = {}
    if tasks := list(dict.fromkeys(record.recipe.eval.tasks + more_tasks)):
        scores = metrics.of_scores(stage("score", lambda: _score(record, here, result, tasks, tracked)))
        insistently(lambda: tracked.log_metrics(scores, result.steps))
        scores = {name: score for name, score in scores.items() if not name.startswith("score_errors/")}
    held_out = insistently(lambda: tracked.client.get_run(tracked.id)).data.metrics.get("held_out/loss")

    version = insistently(lambda: registry.registered(tracked))
    if export and not version:
        folder = result.run_dir / "export"
        stage("export", lambda: _command(here, "export", result.checkpoint, folder))
        facts = {"run": run, "dataset": record.snapshot, "plan": record.plan}
        name = record.recipe.name
        version = stage(
            "register", lambda: insistently(lambda: registry.register(tracked, name, folder, result.steps, facts))
        )
    if version:
        insistently(lambda: registry.attach_scores(tracked, version, [*scores, "held_out/loss"]))
    insistently(lambda: tracked.set_status("FINISHED"))

    Outcome(
        steps=result.steps,
        checkpoint=str(result.checkpoint.relative_to(result.run_dir)),
        mlflow_run_id=tracked.id,
        mlflow_link=redact(tracked.link() or "") or None,
        held_out_loss=held_out,
        scores={name.partition("/")[2]: score for name, score in scores.items()},
        evaluation=evaluation_id(record),
        model_version=str(version.version) if version else None,
    ).save(store, record)
    return Completed(
        message=f"Scored {', '.join(Path(task).name for task in tasks)}." if tasks else "No tasks to score."
    )


def load_run(store: Store, name: str) -> Run:
    if "/" in name or not store.exists(f"runs/{name}/run.json"):
        known = ", ".join(run.name for run in all_runs(store)[-5:]) or "none"
        raise UserError(
            f"this worker finds no run {name!r} in {store.address}; the newest there are: {known}. "
            "Workers on several machines need a --store that all of them reach."
        )
    return Run.load(store, name)


def _score(run: Run, site: Site, result: TrainResult, tasks: list[str], tracked: "TrackedRun") -> Any:
    settings, out = run.recipe.eval, result.run_dir / "eval"
    options = {"data": settings.data, "shots": settings.shots, "limit": settings.limit, "run": run.name, "out": out}
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    _command(site, "eval", result.checkpoint, *(f"--tasks={task}" for task in tasks), *flags)
    scores = orjson.loads((out / "scores.json").read_bytes())

    files: dict[str, bytes | Path] = {}
    for path in filter(Path.is_file, out.rglob("*")):
        name = str(path.relative_to(result.run_dir))
        Store.of(site).upload(f"{run.key}/{name}", path)
        files[name] = path
    files |= report_run(run, site)
    insistently(lambda: tracked.log_files(files))
    rows = [
        {"task": name, **{key: row.get(key) for key in ("score", "stderr", "examples", "shots", "truncated")}}
        for name, row in (scores["tasks"] | scores.get("means", {})).items()
    ]
    artifacts.show(f"scores-{run.recipe.name}", rows, "Each task's score, from 0 to 1.", "table")
    return scores


def _command(site: Site, *arguments: object) -> None:
    """In a process of its own, which gives the GPUs' memory back and cannot take the flow down."""
    done = subprocess.run(
        tethered(*arguments), env=os.environ | site_variables(site), capture_output=True, text=True, errors="replace"
    )
    if done.returncode == 2:
        raise UserError(done.stderr.rpartition("Error: ")[2].strip())
    if done.returncode:
        raise RuntimeError(f"`ddpipe {arguments[0]}` ended with status {done.returncode}: {done.stderr[-2000:]}")
