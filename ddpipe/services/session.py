"""Finds or starts the servers and workers that a command needs.

One command at a time owns a workspace's services, and records their addresses in `services/services.json`. Other
commands share them, and the owner keeps them running until those commands are done. Two file locks arrange this:
the owner holds `owner.lock`, and each other command holds a shared lock on `users.lock`.
"""

import fcntl
import logging
import os
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Literal

import psutil
from pydantic import BaseModel

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.recipe.ids import make_id, make_key
from ddpipe.services.environment import configure, services_folder, site_variables, without_login
from ddpipe.services.health import wait_for_server
from ddpipe.services.servers import DATABASE_VARIABLES, Server, is_loopback, listen
from ddpipe.services.supervisor import Child, Supervisor
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

RECORD = "services.json"

Purpose = Literal["manage", "run", "up"]
"""`manage` needs only Prefect. `run` also needs MLflow, and workers for its flow runs. The workers of `up` take
every flow run."""


class ServicesRecord(BaseModel):
    ports: dict[str, int] = {}
    """Reused at the next start, so that links between the two UIs keep working."""
    owner: int | None = None
    """The owner's process id, set once its services are ready."""
    urls: dict[str, str] = {}
    queue: str | None = None
    pools: tuple[str, str] = ("cpu", "gpu")


def _try_lock(file: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _acquire_or_share(stack: ExitStack, site: Site, users_lock: IO[str], purpose: Purpose) -> ServicesRecord | None:
    """Become the owner of the workspace's services and return None, or return the current owner's record."""
    owner_lock = stack.enter_context((services_folder(site) / "owner.lock").open("a"))
    waiting = False
    while not _try_lock(owner_lock):
        fcntl.flock(users_lock, fcntl.LOCK_SH)
        record = Store(str(services_folder(site))).find(RECORD, ServicesRecord)
        if record and record.owner and psutil.pid_exists(record.owner):
            if purpose != "up":
                return record
            if not record.queue:
                raise UserError(
                    f"{site.workspace} is already up (process {record.owner}): Prefect at "
                    f"{record.urls['prefect'].removesuffix('/api')}, MLflow at {record.urls['mlflow']}"
                )
        fcntl.flock(users_lock, fcntl.LOCK_UN)
        if not waiting:
            log.info("Waiting for another ddpipe command that is using this workspace's servers.")
            waiting = True
        time.sleep(0.5)
    return None


def _wait_for_other_commands(users_lock: IO[str], shared: ServicesRecord | None) -> None:
    if not shared and not _try_lock(users_lock):
        log.info("Keeping the servers up until the other commands that use them are done.")
        fcntl.flock(users_lock, fcntl.LOCK_EX)


_URL_VARIABLES: dict[Server, str] = {"prefect": "PREFECT_API_URL", "mlflow": "MLFLOW_TRACKING_URI"}


@dataclass
class Services:
    """The servers and workers that a command uses."""

    urls: dict[str, str] = field(default_factory=dict)
    queue: str | None = None
    """The only work queue that temporary workers poll, so that they take no other command's flow runs."""
    temporary: bool = False
    """Whether one of the servers stops when this command does."""
    mlflow_for_flows: str | None = None
    """The MLflow address to pass to flows as a parameter, when their workers may be set up for another server."""


@contextmanager
def services(
    site: Site, purpose: Purpose = "run", host: str = "127.0.0.1", ports: Mapping[str, int | None] = {}
) -> Iterator[Services]:
    """Point this process at Prefect and MLflow, and start whatever is missing.

    Import Prefect only inside the `with` block, because it reads its environment variables on import.
    """
    configure(site)
    _interrupt_on_signals()
    needed: list[Server] = ["prefect"] if purpose == "manage" else ["prefect", "mlflow"]
    external = {server: url.rstrip("/") for server in needed if (url := os.environ.get(_URL_VARIABLES[server]))}
    for server, url in external.items():
        wait_for_server(server, url)
    store = Store(str(services_folder(site)))
    with ExitStack() as stack:
        users_lock = stack.enter_context((services_folder(site) / "users.lock").open("a"))
        shared = _acquire_or_share(stack, site, users_lock, purpose)
        record = shared or store.find(RECORD, ServicesRecord) or ServicesRecord()
        running = Services(urls=(shared.urls if shared else {}) | external, queue=shared.queue if shared else None)
        supervisor = Supervisor(forever=purpose == "up")
        stack.callback(supervisor.stop)
        for server in needed:
            if server not in running.urls:
                listener = stack.enter_context(_listen(site, server, host, ports.get(server), record))
                running.urls[server] = _start_server(supervisor, site, server, listener)
                running.temporary = True
        os.environ.update({_URL_VARIABLES[server]: running.urls[server] for server in needed})

        shares_workers = shared is not None and shared.urls["prefect"] == without_login(running.urls["prefect"])
        if purpose != "manage":
            if shares_workers and record.pools != (site.cpu_pool, site.gpu_pool):
                raise UserError(
                    "this workspace's workers serve the pools {!r} and {!r}. ".format(*record.pools)
                    + "Give those as --cpu-pool and --gpu-pool, or use another --workspace."
                )
            if not shares_workers:
                _start_workers(supervisor, site, running, purpose, external_prefect="prefect" in external)
            workers_know_mlflow = len(supervisor.workers) == 2 or (shares_workers and "mlflow" not in external)
            # Prefect shows a flow's parameters, so an address that contains a login is never passed as one.
            if not workers_know_mlflow and running.urls["mlflow"] == without_login(running.urls["mlflow"]):
                running.mlflow_for_flows = running.urls["mlflow"]
                if "mlflow" not in external and not shares_workers:
                    log.warning("MLFLOW_TRACKING_URI is not set: only workers on this machine can track runs.")
        _wait_until_ready(supervisor, running)
        supervisor.keep_alive()

        if not shared:
            stack.callback(store.save, RECORD, ServicesRecord(ports=record.ports))
            if purpose != "manage":
                ready = ServicesRecord(
                    ports=record.ports,
                    owner=os.getpid(),
                    urls={server: without_login(url) for server, url in running.urls.items()},
                    queue=running.queue,
                    pools=(site.cpu_pool, site.gpu_pool),
                )
                store.save(RECORD, ready)
        try:
            yield running
        except KeyboardInterrupt:
            if supervisor.failure:
                raise UserError(supervisor.failure) from None
            raise
        except (Exception, SystemExit):
            _wait_for_other_commands(users_lock, shared)
            raise
        _wait_for_other_commands(users_lock, shared)


def _interrupt_on_signals() -> None:
    """Make SIGTERM and SIGHUP clean up as Ctrl-C does. Under `nohup`, SIGHUP stays ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _listen(site: Site, server: Server, host: str, port: int | None, record: ServicesRecord) -> socket.socket:
    # Stay below the ephemeral range (from 32768), where an outgoing connection could take the port between starts.
    default_port = record.ports.get(server) or 20000 + make_key(str(site.workspace), server) % 12000
    try:
        listener = listen(server, host, default_port if port is None else port)
    except UserError:
        if port is not None:
            raise
        listener = listen(server, host, 0)
    record.ports[server] = listener.getsockname()[1]
    return listener


def _start_server(supervisor: Supervisor, site: Site, server: Server, listener: socket.socket) -> str:
    """Start a server on the socket and return its address.

    This process keeps the socket open, so the port survives a restart, and early requests wait instead of failing.
    """
    arguments = ["serve", server, "--socket", listener.fileno(), "--workspace", site.workspace]
    # The database variables may be meant for another server, whose database this one must not migrate.
    environment = {name: value for name, value in os.environ.items() if name not in DATABASE_VARIABLES}
    child = Child(server, arguments, services_folder(site) / "logs", environment, [listener.fileno()])
    child.start()
    supervisor.servers.append(child)
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if not is_loopback(listener.getsockname()[0]):
        log.info("%s listens on port %s for other machines, with a password but without TLS.", server, port)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    return f"{address}/api" if server == "prefect" else address


def _start_workers(
    supervisor: Supervisor, site: Site, running: Services, purpose: Purpose, external_prefect: bool
) -> None:
    pools: list[Literal["cpu", "gpu"]] = ["cpu", "gpu"]
    if purpose == "run" and external_prefect:
        from ddpipe.services.pools import has_worker

        pools = [pool for pool in pools if not has_worker(pool)]
    running.queue = None
    if purpose == "run" and pools:
        running.queue = f"temporary-{make_id(socket.gethostname(), str(site.workspace))[:8]}"
    # The site flags of `up` become its workers' defaults. Those of `run` are parameters of its flow run.
    environment = os.environ | site_variables(site if purpose == "up" else Site(workspace=site.workspace))
    for pool in pools:
        arguments = ["worker", pool, "--no-register"]
        arguments += ["--queue", running.queue] if running.queue else []
        child = Child(f"{pool}-worker", arguments, services_folder(site) / "logs", environment)
        child.start()
        supervisor.workers.append(child)


def _wait_until_ready(supervisor: Supervisor, running: Services) -> None:
    if supervisor.servers:
        log.info("Starting %s.", " and ".join(child.name for child in supervisor.servers))
    import prefect.client.orchestration  # noqa: F401  (this slow import overlaps with the servers' start)

    for child in supervisor.servers:
        wait_for_server(child.name, running.urls[child.name], child)
