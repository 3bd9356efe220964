"""How a rank learns that it should save and stop. Needs no torch."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

GRACE = 600
"""Seconds that a rank has to save once its launcher is gone."""


class Stopped(RuntimeError):
    """A signal ended the training. The same command resumes it."""


@contextmanager
def stop_requests(on_request: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Within this, signals to stop only ask. Before it there is nothing to save, so they just kill."""
    requests = []

    def handle(number: int, _: object) -> None:
        requests.append(number)
        on_request()

    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup still holds
    earlier = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT, *hang_up)}
    try:
        yield lambda: bool(requests)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
