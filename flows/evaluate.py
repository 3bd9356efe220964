"""The evaluation deployment: scores, and the model in MLflow's registry."""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed

from ddpipe.errors import UserError
from ddpipe.flows import artifacts
from ddpipe.flows.artifacts import report_run
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import current, stage, supervised
from ddpipe.flows.tracked import insistently, open_tracked
from ddpipe.jobs.evaluation import export_model, score_run
from ddpipe.recipe import Site
from ddpipe.report.context import verdict
from ddpipe.report.results import Results
from ddpipe.runs.run import Outcome, Run, evaluation_id
from ddpipe.services.environment import redact
from ddpipe.store.files import Store
from ddpipe.train.launch import TrainResult, finished_result

if TYPE_CHECKING:
    from ddpipe.tracking.runs import TrackedRun

log = logging.getLogger(__name__)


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
    if (tasks := list(dict.fromkeys(record.recipe.eval.tasks + more_tasks))) or record.recipe.eval.before:
        scores = metrics.of_scores(stage("score", lambda: _score(record, here, result, tasks, tracked)))
        insistently(lambda: tracked.log_metrics(scores, result.steps))
        scores = {name: score for name, score in scores.items() if not name.startswith("score_errors/")}
    held_out = insistently(lambda: tracked.client.get_run(tracked.id)).data.metrics.get("held_out/loss")

    @functools.cache
    def exported() -> Path:
        stage("export", lambda: export_model(result.checkpoint, result.run_dir / "export", here))
        return result.run_dir / "export"

    name, facts = record.recipe.name, {"run": run, "dataset": record.snapshot, "plan": record.plan}
    version = insistently(lambda: registry.registered(tracked, name))
    if export:
        if not version:
            exported()  # a stage of its own, before the next
        register = functools.partial(registry.register, tracked, name, exported, result.steps, facts)
        version = stage("register", lambda: insistently(register))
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
    return Run.named(store, name, "Workers on several machines need a --store that all of them reach.")


def _score(run: Run, site: Site, result: TrainResult, tasks: list[str], tracked: "TrackedRun") -> Any:
    from ddpipe.tracking import metrics

    with artifacts.live_progress() as progress:
        scores = score_run(run, site, result.checkpoint, tasks, progress)

    files: dict[str, bytes | Path] = {}
    for path in filter(Path.is_file, (result.run_dir / "eval").rglob("*")):
        name = str(path.relative_to(result.run_dir))
        Store.of(site).upload(f"{run.key}/{name}", path)
        files[name] = path
    files |= report_run(run, site)
    insistently(lambda: tracked.log_files(files))
    results = Results.load(run, site)
    for length, values in metrics.by_length(results.models).items():
        insistently(functools.partial(tracked.log_metrics, values, length))
    if sentence := verdict(results):
        log.info(sentence)
        insistently(lambda: tracked.describe(tags={"context": sentence}))
    rows = [
        {"task": name, **{key: row.get(key) for key in ("score", "stderr", "examples", "shots", "truncated")}}
        for name, row in (scores["tasks"] | scores.get("means", {})).items()
    ]
    if rows:
        artifacts.show(f"scores-{run.recipe.name}", rows, "Each task's score, from 0 to 1.", "table")
    return scores
