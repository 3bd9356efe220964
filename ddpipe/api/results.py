"""The commands' results, each of which a notebook displays as its report."""

from collections.abc import Callable
from typing import Self

from ddpipe.jobs.planning import PlanSummary
from ddpipe.jobs.preparation import CorpusSummary
from ddpipe.jobs.scoring import Scores
from ddpipe.jobs.training import Trained
from ddpipe.report import Report


class _Displayed:
    _page: Callable[[], Report] | None = None

    def _shown_as(self, page: Callable[[], Report]) -> Self:
        self._page = page
        return self

    def _repr_html_(self) -> str | None:
        return self._page()._repr_html_() if self._page else None

    def __getstate__(self) -> None:
        """A pickle holds only the fields, since a report holds the functions that draw its figures."""


class PrepareResult(_Displayed, CorpusSummary):
    """The fields of `ddpipe prepare --json`."""


class PlanResult(_Displayed, PlanSummary):
    """The fields of `ddpipe plan --json`."""


class TrainResult(_Displayed, Trained):
    """The fields of `ddpipe train --json`."""


class EvalResult(_Displayed, Scores):
    """The fields of `ddpipe eval --json`."""
