"""What `run` and `demo` print at the end."""

import shlex
from typing import TYPE_CHECKING, Any

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.runs import Run
from ddpipe.storage import Store
from ddpipe.train.journal import METRICS

if TYPE_CHECKING:
    from prefect.client.schemas.objects import FlowRun

    from ddpipe.services.session import Services


def summarize(flow_run: "FlowRun", site: Site, found: "Services", seconds: float) -> tuple[dict[str, Any], str]:
    """The result as JSON, and for a person."""
    from ddpipe.flows.outcome import REPORT, Outcome
    from ddpipe.services import flow_runs

    store = Store.of(site)
    run = Run.load(store, str(flow_run.labels[flow_runs.RUN]))
    if not (outcome := Outcome.find(store, run)):
        raise UserError(f"{store.path(run.key)} lacks the outcome of {flow_runs.link(flow_run.id)}. Run again.")
    folder = run.folder(site)
    if store.remote:  # the trainer may have been on another machine
        store.download(f"{run.key}/{REPORT}", folder / REPORT)
        if not (folder / METRICS).exists():
            store.download(f"{run.key}/{METRICS}", folder / METRICS)
    checkpoint = folder / outcome.checkpoint
    idle = flow_run.state_name != "Completed"
    result = {
        "run": run.name,
        "run_dir": folder,
        "steps": outcome.steps,
        "checkpoint": checkpoint if checkpoint.exists() else store.path(f"{run.key}/{outcome.checkpoint}"),
        "mlflow_run_id": outcome.mlflow_run_id,
        "report": folder / REPORT,
        "flow_run_id": flow_run.id,
        "nothing_to_do": idle,
        "held_out_loss": outcome.held_out_loss,
        "scores": outcome.scores,
        "model_version": outcome.model_version,
    }
    scores = (
        outcome.scores if outcome.held_out_loss is None else {"Held-out loss": outcome.held_out_loss} | outcome.scores
    )
    rows = {name: f"{score:.4f}" for name, score in scores.items()} | {
        "Checkpoint": result["checkpoint"],
        "Model": f"{run.recipe.name}, version {outcome.model_version}, in MLflow's registry",
        "Report": result["report"],
        "Prefect": flow_runs.link(flow_run.id),
        "MLflow": outcome.mlflow_link or outcome.mlflow_run_id,
    }
    width = max(map(len, rows))
    done = f"Trained {run.name}: {outcome.steps:,} steps. This command took {seconds:.0f} s."
    lines = ["", str(flow_run.state.message) if idle and flow_run.state else done]
    lines += [f"  {name:{width}}  {value}" for name, value in rows.items()]
    if found.temporary:
        lines.append(f"To open both UIs: ddpipe up --workspace {shlex.quote(str(site.workspace))}")
    return result, "\n".join(lines)
