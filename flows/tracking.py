"""Describes a training run to MLflow, and retries MLflow calls during an outage."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

import yaml
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_fixed

from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.recipe.defaults import decides_weights
from ddpipe.report.page import escape_markdown
from ddpipe.report.results import Results
from ddpipe.runs.metrics import HELD_OUT, METRICS
from ddpipe.runs.models import settings_used
from ddpipe.runs.run import Run
from ddpipe.schedule.plan import Plan
from ddpipe.services import flow_runs
from ddpipe.store.files import Store

if TYPE_CHECKING:
    from ddpipe.tracking.runs import TrackedRun

log = logging.getLogger(__name__)

RETRY_SECONDS = 600
"""How long a flow waits for MLflow once training has finished."""

_AXIS_TAG = "ddpipe.tokens_per_step"
"""Only runs that have the metrics `by_tokens/*` have this tag."""

_CAUSE_TAG = "ddpipe.cause"
_LONGEST_CAUSE = 2000  # MLflow limits a tag's length, and the description is a tag

Result = TypeVar("Result")


def open_mlflow_run(run: Run, site: Site, url: str, parent: str | None, flow_run: UUID) -> "TrackedRun":
    """Find or create the run's MLflow run, and log its settings, recipe and dataset."""
    from ddpipe.tracking.runs import TrackedRun

    store = Store.of(site)
    recipe, plan, snapshot = run.recipe, Plan.load(store, run.plan), Snapshot.load(store, run.snapshot)
    tracked = TrackedRun.open(url, experiment_of(run, store), run.name, parent, flow_run, run.continues)
    used = settings_used(run, site)
    settings = {name: used[name] for name in ("seed", "data", "layout", "schedule", "model")}
    settings["data"]["sources"] = ", ".join(source.name for source in recipe.data.sources)
    settings["data"]["weights"] = recipe.data.weights
    settings["train"] = {key: used["train"][key] for key in used["train"] if decides_weights(f"train.{key}")}
    settings["plan"] = {
        "steps": plan.steps,
        "tokens": plan.steps * plan.tokens_per_step,
        "average_context_length": round(plan.average_context_length, 1),
    }
    settings["ledger"] = plan.ledger.columns()
    tags = {"recipe": recipe.name, "dataset": run.snapshot, "plan": run.plan, "layout": recipe.layout.kind}
    if run.continues:
        tags |= {
            "continues": run.continues,
            "parent_step": str(run.parent_step),
            "tokens_before": str(run.tokens_before),
        }
        if earlier := TrackedRun.find(url, run.continues):
            tags["parent_run_id"] = earlier.id
            if recipe.train.branch and not parent:  # the UI then links the two, and nests them
                tracked.describe(tags={"mlflow.parentRunId": earlier.id})
    tags = {f"ddpipe.{key}": value for key, value in tags.items()} | {_AXIS_TAG: str(plan.tokens_per_step)}
    tracked.describe(dict(_flatten(settings)), tags)
    profile = {"documents": snapshot.documents, "tokens": snapshot.tokens}
    tracked.log_dataset(recipe.name, run.snapshot, store.address, profile)
    tracked.log_files({"recipe.yaml": yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False).encode()})
    return _with_token_axis(tracked, run, plan)


def experiment_of(run: Run, store: Store) -> str:
    """A run's experiment is named after the recipe of its first ancestor."""
    first = run.lineage(store)[-1]
    return first.continues.rpartition("-")[0] if first.continues else first.recipe.name


def _with_token_axis(tracked: "TrackedRun", run: Run, plan: Plan) -> "TrackedRun":
    from ddpipe.tracking.runs import TokenAxis

    return replace(tracked, tokens=TokenAxis(run.tokens_before, plan.tokens_per_step))


def complete_token_axis(run: Run, store: Store, url: str) -> None:
    """Put the run's ancestors on the token axis too, if an earlier release logged them."""
    from ddpipe.tracking.relay import Relay
    from ddpipe.tracking.runs import TrackedRun

    lacking = []
    for ancestor in run.lineage(store)[1:]:
        tracked, plan = TrackedRun.find(url, ancestor.name), Plan.find(store, ancestor.plan)
        if not tracked or not plan or _AXIS_TAG in tracked.tags():
            break
        lacking.append((ancestor, tracked, plan))
    for ancestor, tracked, plan in reversed(lacking):  # oldest first, so that an interruption leaves no gap
        with TemporaryDirectory() as scratch:
            for name in (METRICS, HELD_OUT):
                if store.exists(key := f"{ancestor.key}/{name}"):
                    Path(scratch, name).write_bytes(store.read(key))
            Relay(partial(_with_token_axis, tracked, ancestor, plan), Path(scratch), plan.max_length).send()
        tracked.describe(tags={_AXIS_TAG: plan.tokens_per_step})


def check_mlflow(url: str, name: str, export: bool = True, experiment: str | None = None) -> None:
    """Fail before a GPU is taken if MLflow would refuse the run. An outage only causes a warning."""
    from ddpipe.tracking.preflight import check_server

    if outage := check_server(url, name, export, experiment):
        log.warning("MLflow does not answer, so it was not checked: %s", outage)


def mark_running(tracked: "TrackedRun", flow_run: UUID) -> None:
    """Mark the run as running under this flow run, with a link back to it. A finished run is only being scored."""
    from ddpipe.tracking.runs import FLOW_RUN_TAG

    if tracked.status() == "FINISHED":
        return
    url, tags = flow_runs.ui_url(flow_run), tracked.tags()
    # The description is the user's to edit. Only the link in it follows the flow run.
    note = tags.get("mlflow.note.content", f"[Open this run in Prefect]({url})")
    note = note.replace(tags.get("prefect.url", url), url)
    tracked.describe(tags={FLOW_RUN_TAG: str(flow_run), "prefect.url": url, "mlflow.note.content": note})
    tracked.set_status("RUNNING")


def describe_standing(tracked: "TrackedRun", results: Results) -> None:
    """Tag the run with its state, and show in its description why it was rejected or has diverged."""
    old, cause = tracked.tags(), (results.problem or "")[:_LONGEST_CAUSE]
    tags = {"ddpipe.state": "diverged" if cause and not results.run.finished else results.state}
    tags["ddpipe.skipped_steps"] = str(len(results.skipped))
    if cause != (earlier := old.get(_CAUSE_TAG, "")):  # the rest of the description is the user's
        note = old.get("mlflow.note.content", "").replace(_as_markdown(earlier), "")
        tags |= {_CAUSE_TAG: cause, "mlflow.note.content": _as_markdown(cause) + note}
    tracked.describe(tags=tags)


def _as_markdown(text: str) -> str:
    """Keeps line breaks and indentation, since a remedy may be YAML."""
    lines = (escape_markdown(line).replace("  ", "&nbsp;&nbsp;") for line in text.split("\n"))
    return "  \n".join(lines) + "\n\n" if text else ""


def retry_mlflow(call: Callable[[], Result]) -> Result:
    """Retry an MLflow call during an outage, for up to `RETRY_SECONDS`."""
    from ddpipe.tracking.runs import is_outage

    def warn_once(state: RetryCallState) -> None:
        if state.attempt_number == 1:
            log.warning("Waiting up to %d minutes for MLflow.", RETRY_SECONDS // 60)

    options: dict[str, Any] = {
        "wait": wait_fixed(3),
        "stop": stop_after_delay(RETRY_SECONDS),
        "before_sleep": warn_once,
    }
    try:
        return Retrying(retry=retry_if_exception(is_outage), reraise=True, **options)(call)
    except Exception as error:
        if not type(error).__module__.startswith(("mlflow", "requests", "urllib3", "boto")):
            raise
        raise UserError(
            f"MLflow did not take the run: {error}. The checkpoint and metrics are safe in the "
            "store, and the next run of this recipe logs them."
        ) from None


def _flatten(sections: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, section in sections.items():
        if isinstance(section, dict):
            yield from ((f"{name}.{key}", value) for key, value in section.items() if value is not None)
        else:
            yield name, section
