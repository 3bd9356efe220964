"""What follows a training and needs no GPU: its files, scores and model, from the store to MLflow."""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ddpipe.errors import UserError
from ddpipe.flows import artifacts
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import current, stage
from ddpipe.flows.tracked import insistently, open_tracked
from ddpipe.jobs.evaluation import export_model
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


def final_model(run: Run, site: Site) -> TrainResult:
    if not (result := finished_result(run, site)):
        raise UserError(f"{run.name} has no final model. Train it first, or give a checkpoint to `ddpipe eval`.")
    return result


def publish_run(
    run: Run, site: SiteFlags, mlflow_parent: str | None, export: bool, more_tasks: bool = False
) -> Outcome:
    """Every part looks for what is there already, so this can be cut off anywhere and called again."""
    from ddpipe.tracking import metrics, registry
    from ddpipe.tracking.relay import Relay

    here = site.here()
    store, result = Store.of(here), final_model(run, here)
    results, settings = Results.load(run, here), run.recipe.eval
    # A run that was trained with no server, or through an outage, gets its curves here.
    connect = functools.partial(open_tracked, run, here, site.tracking_url(), mlflow_parent, current()[1].id)
    tracked = insistently(Relay(connect, result.run_dir, results.plan.max_length).send)
    scores = metrics.of_scores(results.scores if settings.tasks or settings.before or more_tasks else {})
    stage("log", lambda: _log(tracked, results, scores, here, result))
    scores = {name: score for name, score in scores.items() if not name.startswith("score_errors/")}

    @functools.cache
    def exported() -> Path:
        stage("export", lambda: export_model(result.checkpoint, result.run_dir / "export", here))
        return result.run_dir / "export"

    name, facts = run.recipe.name, {"run": run.name, "dataset": run.snapshot, "plan": run.plan}
    version = insistently(lambda: registry.registered(tracked, name))
    if export:
        if not version:
            exported()  # a stage of its own, before the next
        register = functools.partial(registry.register, tracked, name, exported, result.steps, facts)
        version = stage("register", lambda: insistently(register))
    if version:
        insistently(lambda: registry.attach_scores(tracked, version, [*scores, "held_out/loss"]))

    outcome = Outcome(
        steps=result.steps,
        checkpoint=str(result.checkpoint.relative_to(result.run_dir)),
        mlflow_run_id=tracked.id,
        mlflow_link=redact(tracked.link() or "") or None,
        held_out_loss=results.final.get("loss"),
        scores={name.partition("/")[2]: score for name, score in scores.items()},
        evaluation=evaluation_id(run),
        model_version=str(version.version) if version else None,
    )
    outcome.save(store, run)
    return outcome


def _log(tracked: "TrackedRun", results: Results, scores: dict[str, float], site: Site, result: TrainResult) -> None:
    from ddpipe.tracking import metrics

    run, store = results.run, Store.of(site)
    tags = {f"trainer.{key}": value for key, value in results.trainer.items() if key != "format"}
    if sentence := verdict(results):
        log.info(sentence)
        tags["context"] = sentence
    insistently(lambda: tracked.describe(tags=tags))
    insistently(lambda: tracked.log_metrics(scores, result.steps))
    for length, values in metrics.by_length(results.models).items():
        insistently(functools.partial(tracked.log_metrics, values, length))
    insistently(lambda: tracked.set_status("FINISHED"))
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
    insistently(lambda: tracked.log_files(files))
