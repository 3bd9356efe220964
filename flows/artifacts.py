"""What a flow run shows in Prefect: live progress, reports and links."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

import httpx
import orjson
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate

from ddpipe.flows.harness import current, patiently
from ddpipe.progress import Progress
from ddpipe.services.redact import redact

UPDATE_SECONDS = 2
_PROGRESS = re.compile(r"(.+): ([\d,]+) of ([\d,]+)")


def show(key: str, data: Any, description: str, kind: str = "markdown") -> None:
    """Add an artifact. Prefect lists those of one key as versions of one thing."""
    client, flow_run = current()
    artifact = ArtifactCreate(
        key=re.sub(r"[^a-z0-9]+", "-", key.lower()).strip("-"),
        type=kind,
        data=data if isinstance(data, str) else orjson.dumps(data).decode(),
        description=description,
        flow_run_id=flow_run.id,
    )
    patiently(lambda: client.create_artifact(artifact))


def show_link(client: SyncPrefectClient, flow_run: UUID, url: str) -> None:
    text = f"[Open this run in MLflow]({redact(url)})"
    artifact = ArtifactCreate(key="mlflow-run", type="markdown", data=text, description=text, flow_run_id=flow_run)
    patiently(lambda: client.create_artifact(artifact))


def parse_progress(description: str) -> tuple[str, int, int] | None:
    if match := _PROGRESS.fullmatch(description):
        return match[1], int(match[2].replace(",", "")), int(match[3].replace(",", ""))
    return None


@contextmanager
def live_progress() -> Iterator[Progress]:
    """A progress artifact for each stage. A thread sends them, so work never waits for Prefect."""
    client, flow_run = current()
    latest: dict[str, tuple[int, int]] = {}
    shown: dict[str, tuple[int, int]] = {}
    artifacts: dict[str, UUID] = {}
    over = threading.Event()

    def send(stage: str, done: int, total: int) -> None:
        percent = 100 * done / total if total else 100.0
        values: dict[str, Any] = {"data": percent, "description": f"{stage}: {done:,} of {total:,}"}
        if stage in artifacts:  # directly, since the client's method would also store an event each time
            client.request("PATCH", "/artifacts/{id}", path_params={"id": artifacts[stage]}, json=values)
        else:
            artifact = ArtifactCreate(type="progress", flow_run_id=flow_run.id, **values)
            artifacts[stage] = client.create_artifact(artifact).id
        shown[stage] = done, total

    def keep_sending() -> None:
        last = False
        while not last:
            last = over.wait(UPDATE_SECONDS)
            for stage, counts in list(latest.items()):
                if shown.get(stage) != counts:
                    with suppress(httpx.HTTPError):
                        send(stage, *counts)

    thread = threading.Thread(target=keep_sending, daemon=True)
    thread.start()
    try:
        yield lambda stage, done, total: latest.__setitem__(stage, (done, total))
    finally:
        over.set()
        thread.join(5)
