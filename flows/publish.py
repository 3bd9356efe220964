"""Uploads a trained run's files, scores and model from the store to MLflow. This needs no GPU."""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ddpipe.errors import UserError
from ddpipe.flows import artifacts
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import current_flow_run, run_as_task
from ddpipe.flows.tracking import open_mlflow_run, retry_mlflow
from ddpipe.jobs.export import export_model
from ddpipe.recipe import Site
from ddpipe.report.context import verdict
from ddpipe.report.results import Results
from ddpipe.runs.run import Outcome, Run, evaluation_id
from ddpipe.runs.settings import scores_before
from ddpipe.services.environment import redact
from ddpipe.store.files import Store
from ddpipe.train.launch import TrainResult, finished_result

if TYPE_CHECKING:
    from ddpipe.tracking.runs import TrackedRun

log = logging.getLogger(__name__)


def final_model(run: Run, site: Site) -> TrainResult:
    if not (result := finished_result(run, site)):
        raise UserError(f"{run.name} has no final model. Train it first, or give a checkpoint to `ddpipe eval`.")
    return result


def publish_run(
    run: Run, site: SiteFlags, mlflow_parent: str | None, export: bool, more_tasks: bool = False
) -> Outcome:
    """Log, export and register a run. Each step is idempotent, so this is safe to interrupt and call again."""
    from ddpipe.tracking import metrics, registry
    from ddpipe.tracking.relay import Relay

    worker_site = site.resolve()
    store, result = Store.of(worker_site), final_model(run, worker_site)
    results, settings = Results.load(run, worker_site), run.recipe.eval
    # Send any metrics that MLflow lacks, because the run was trained without a server or during an outage.
    connect = functools.partial(
        open_mlflow_run, run, worker_site, site.tracking_url(), mlflow_parent, current_flow_run()[1].id
    )
    tracked = retry_mlflow(Relay(connect, result.run_dir, results.plan.max_length).send)
    scores = metrics.of_scores(results.scores if settings.tasks or scores_before(run.recipe) or more_tasks else {})
    run_as_task("log", lambda: _log_results(tracked, results, scores, worker_site, result))
    scores = {name: score for name, score in scores.items() if not name.startswith("score_errors/")}

    @functools.cache
    def exported() -> Path:
        run_as_task(
            "export", lambda: export_model(result.checkpoint, result.run_dir / "export", worker_site, llama_cpp=None)
        )
        return result.run_dir / "export"

    name, provenance = run.recipe.name, {"run": run.name, "dataset": run.snapshot, "plan": run.plan}
    version = retry_mlflow(lambda: registry.find_version(tracked, name))
    if export:
        if not version:
            exported()  # export first, so that Prefect shows it as a separate task
        register = functools.partial(registry.register, tracked, name, exported, result.steps, provenance)
        version = run_as_task("register", lambda: retry_mlflow(register))
    if version:
        retry_mlflow(lambda: registry.attach_scores(tracked, version, [*scores, "held_out/loss"]))

    outcome = Outcome(
        steps=result.steps,
        checkpoint=str(result.checkpoint.relative_to(result.run_dir)),
        mlflow_run_id=tracked.id,
        mlflow_link=redact(tracked.ui_url() or "") or None,
        held_out_loss=results.final.get("loss"),
        scores={name.partition("/")[2]: score for name, score in scores.items()},
        evaluation=evaluation_id(run),
        model_version=str(version.version) if version else None,
    )
    outcome.save(store, run)
    return outcome


def _log_results(
    tracked: "TrackedRun", results: Results, scores: dict[str, float], site: Site, result: TrainResult
) -> None:
    from ddpipe.tracking import metrics

    run, store = results.run, Store.of(site)
    tags = {f"trainer.{key}": value for key, value in results.trainer.items() if key != "format"}
    if sentence := verdict(results):
        log.info(sentence)
        tags["context"] = sentence
    retry_mlflow(lambda: tracked.describe(tags=tags))
    retry_mlflow(lambda: tracked.log_metrics(scores, result.steps))
    if Outcome.find(store, run):  # the relay sends a step only once, and the last may have been scored again
        final = metrics.of_held_out(results.final, len(str(results.plan.max_length)))
        retry_mlflow(lambda: tracked.log_metrics(final, result.steps))
    for length, values in metrics.by_length(results.models).items():
        retry_mlflow(functools.partial(tracked.log_metrics, values, length))
    retry_mlflow(lambda: tracked.set_status("FINISHED"))
    if rows := [
        {"task": name, **{key: row.get(key) for key in ("score", "stderr", "examples", "shots", "truncated")}}
        for name, row in results.tasks_and_means.items()
    ]:
        artifacts.show(f"scores-{run.recipe.name}", rows, "Each task's score, from 0 to 1.", "table")

    files = artifacts.report_run(run, site)
    files |= {key.removeprefix(f"{run.key}/"): store.read(key) for key in store.sizes(f"{run.key}/eval")}
    files |= {path.name: path for path in result.run_dir.glob("*.jsonl")}
    if not Outcome.find(store, run):
        files |= {f"checkpoint/{path.name}": path for path in result.checkpoint.iterdir() if path.is_file()}
    retry_mlflow(lambda: tracked.log_files(files))
