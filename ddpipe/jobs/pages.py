"""Brings runs' HTML reports up to date."""

import functools
from collections.abc import Sequence
from pathlib import Path

from ddpipe.data.progress import Progress
from ddpipe.jobs.cluster import Cluster
from ddpipe.recipe import Site
from ddpipe.report import run_report
from ddpipe.runs.run import REPORT, Run

_PAGES_PER_SECOND = 4


def save_run_pages(runs: Sequence[Run], site: Site, progress: Progress) -> dict[str, Path]:
    """Gives each run's page by its name. Drawing takes nearly all the time, so only outdated pages are drawn, on all
    of this machine's cores. An existing Dask cluster is not used, since it may not reach the runs' folders."""
    pages = {run.name: run.folder(site) / REPORT for run in runs}
    outdated = [run for run in runs if not _is_current(run, site)]
    with Cluster(site.model_copy(update={"dask_address": None})) as cluster:
        saved = cluster.map(functools.partial(save_run_page, site=site), outdated, len(outdated) / _PAGES_PER_SECOND)
        for done, _ in enumerate(saved, 1):
            progress("pages", done, len(outdated))
    return pages


def _is_current(run: Run, site: Site) -> bool:
    page = run.folder(site) / REPORT
    return page.is_file() and run_report(run, site).is_saved(page)


def save_run_page(run: Run, site: Site) -> Path:
    return run_report(run, site).save(run.folder(site) / REPORT)
