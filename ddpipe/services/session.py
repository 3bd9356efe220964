"""Finding or starting the servers and workers that a command needs.

One command at a time owns a workspace's services, and lists them in `services/services.json`. Others share them,
and the owner does not stop them until those are done.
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
from ddpipe.services.environment import configure, folder, site_variables, without_login
from ddpipe.services.probe import wait_for
from ddpipe.services.servers import DATABASE_VARIABLES, Server, is_loopback, listen
from ddpipe.services.supervisor import Child, Supervisor
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

LISTING = "services.json"

Purpose = Literal["manage", "run", "up"]
"""`manage` needs only Prefect. `run` needs everything, for its own flow runs. `up` serves everyone."""


class Listing(BaseModel):
    ports: dict[str, int] = {}
    """Used again at the next start, so that links between the two UIs stay good."""
    owner: int | None = None
    """The process whose services are ready."""
    urls: dict[str, str] = {}
    queue: str | None = None
    pools: tuple[str, str] = ("cpu", "gpu")


def _try_lock(file: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def own_or_share(stack: ExitStack, site: Site, users: IO[str], purpose: Purpose) -> Listing | None:
    """Become the owner of the workspace's services, or return those of the owner."""
    owner = stack.enter_context((folder(site) / "owner.lock").open("a"))
    waiting = False
    while not _try_lock(owner):
        fcntl.flock(users, fcntl.LOCK_SH)
        listing = Store(str(folder(site))).find(LISTING, Listing)
        if listing and listing.owner and psutil.pid_exists(listing.owner):
            if purpose != "up":
                return listing
            if not listing.queue:
                raise UserError(
                    f"{site.workspace} is already up (process {listing.owner}): Prefect at "
                    f"{listing.urls['prefect'].removesuffix('/api')}, MLflow at {listing.urls['mlflow']}"
                )
        fcntl.flock(users, fcntl.LOCK_UN)
        if not waiting:
            log.info("Waiting for another ddpipe command that holds this workspace's servers.")
            waiting = True
        time.sleep(0.5)
    return None


def outlast_others(users: IO[str], shared: Listing | None) -> None:
    if not shared and not _try_lock(users):
        log.info("Keeping the servers up until the other commands that use them are done.")
        fcntl.flock(users, fcntl.LOCK_EX)


_VARIABLES: dict[Server, str] = {"prefect": "PREFECT_API_URL", "mlflow": "MLFLOW_TRACKING_URI"}


@dataclass
class Services:
    urls: dict[str, str] = field(default_factory=dict)
    queue: str | None = None
    """The only work queue that temporary workers poll, so that they take nobody else's runs."""
    temporary: bool = False
    """Whether a server stops when this command does."""
    mlflow_for_flows: str | None = None
    """The MLflow server that flows must be told of, since their workers may know another."""


@contextmanager
def services(
    site: Site, purpose: Purpose = "run", host: str = "127.0.0.1", ports: Mapping[str, int | None] = {}
) -> Iterator[Services]:
    """Point this process at Prefect and MLflow, starting what is missing. Import Prefect only inside."""
    configure(site)
    _interrupt_on_signals()
    needed: list[Server] = ["prefect"] if purpose == "manage" else ["prefect", "mlflow"]
    given = {server: url.rstrip("/") for server in needed if (url := os.environ.get(_VARIABLES[server]))}
    for server, url in given.items():
        wait_for(server, url)
    store = Store(str(folder(site)))
    with ExitStack() as stack:
        users = stack.enter_context((folder(site) / "users.lock").open("a"))
        shared = own_or_share(stack, site, users, purpose)
        listing = shared or store.find(LISTING, Listing) or Listing()
        found = Services(urls=(shared.urls if shared else {}) | given, queue=shared.queue if shared else None)
        supervisor = Supervisor(forever=purpose == "up")
        stack.callback(supervisor.stop)
        for server in needed:
            if server not in found.urls:
                listener = stack.enter_context(_listen(site, server, host, ports.get(server), listing))
                found.urls[server] = _start_server(supervisor, site, server, listener)
                found.temporary = True
        os.environ.update({_VARIABLES[server]: found.urls[server] for server in needed})

        served = shared is not None and shared.urls["prefect"] == without_login(found.urls["prefect"])
        if purpose != "manage":
            if served and listing.pools != (site.cpu_pool, site.gpu_pool):
                raise UserError(
                    "this workspace's workers serve the pools {!r} and {!r}. ".format(*listing.pools)
                    + "Give those as --cpu-pool and --gpu-pool, or use another --workspace."
                )
            if not served:
                _start_workers(supervisor, site, found, purpose, everywhere="prefect" not in given)
            known = len(supervisor.workers) == 2 or (served and "mlflow" not in given)
            # An address with a login in it cannot be a flow's parameter.
            if not known and found.urls["mlflow"] == without_login(found.urls["mlflow"]):
                found.mlflow_for_flows = found.urls["mlflow"]
                if "mlflow" not in given and not served:
                    log.warning("MLFLOW_TRACKING_URI is not set: only workers on this machine can track runs.")
        _wait_until_ready(supervisor, found)
        supervisor.keep_alive()

        if not shared:
            stack.callback(store.save, LISTING, Listing(ports=listing.ports))
            if purpose != "manage":
                urls = {server: without_login(url) for server, url in found.urls.items()}
                pools = site.cpu_pool, site.gpu_pool
                ready = Listing(ports=listing.ports, owner=os.getpid(), urls=urls, queue=found.queue, pools=pools)
                store.save(LISTING, ready)
        try:
            yield found
        except KeyboardInterrupt:
            if supervisor.failure:
                raise UserError(supervisor.failure) from None
            raise
        except (Exception, SystemExit):
            outlast_others(users, shared)
            raise
        outlast_others(users, shared)


def _interrupt_on_signals() -> None:
    """Being terminated, or losing the terminal, cleans up as Ctrl-C does. `nohup` still holds."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _listen(site: Site, server: Server, host: str, port: int | None, listing: Listing) -> socket.socket:
    # Below 32768, where outgoing connections do not take a port away between two starts.
    usual = listing.ports.get(server) or 20000 + make_key(str(site.workspace), server) % 12000
    try:
        listener = listen(server, host, usual if port is None else port)
    except UserError:
        if port is not None:
            raise
        listener = listen(server, host, 0)
    listing.ports[server] = listener.getsockname()[1]
    return listener


def _start_server(supervisor: Supervisor, site: Site, server: Server, listener: socket.socket) -> str:
    """The socket is ours, so the port outlives a restart and early requests wait instead of failing."""
    arguments = ["serve", server, "--socket", listener.fileno(), "--workspace", site.workspace]
    # Those variables may be meant for another server, whose database ours must not migrate.
    environment = {name: value for name, value in os.environ.items() if name not in DATABASE_VARIABLES}
    child = Child(server, arguments, folder(site) / "logs", environment, [listener.fileno()])
    child.start()
    supervisor.servers.append(child)
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if not is_loopback(listener.getsockname()[0]):
        log.info("%s listens on port %s for other machines, with a password but without TLS.", server, port)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    return f"{address}/api" if server == "prefect" else address


def _start_workers(supervisor: Supervisor, site: Site, found: Services, purpose: Purpose, everywhere: bool) -> None:
    pools: list[Literal["cpu", "gpu"]] = ["cpu", "gpu"]
    if purpose == "run" and not everywhere:
        from ddpipe.services.pools import is_served

        pools = [pool for pool in pools if not is_served(pool)]
    found.queue = None
    if purpose == "run" and pools:
        found.queue = f"temporary-{make_id(socket.gethostname(), str(site.workspace))[:8]}"
    # The flags of one `run` go with its flow run. Those of `up` are its workers' defaults.
    environment = os.environ | site_variables(site if purpose == "up" else Site(workspace=site.workspace))
    for pool in pools:
        arguments = ["worker", pool, "--no-register"]
        arguments += ["--queue", found.queue] if found.queue else []
        child = Child(f"{pool}-worker", arguments, folder(site) / "logs", environment)
        child.start()
        supervisor.workers.append(child)


def _wait_until_ready(supervisor: Supervisor, found: Services) -> None:
    if supervisor.servers:
        log.info("Starting %s.", " and ".join(child.name for child in supervisor.servers))
    import prefect.client.orchestration  # noqa: F401  (takes seconds, which the servers need anyway)

    for child in supervisor.servers:
        wait_for(child.name, found.urls[child.name], child)
