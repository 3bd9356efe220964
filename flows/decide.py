"""What the main job has to train this time, if anything."""

import logging
from typing import NamedTuple

from ddpipe import pipeline
from ddpipe.cluster import Cluster
from ddpipe.data.layout import Layout
from ddpipe.errors import UserError
from ddpipe.flows.harness import stage
from ddpipe.progress import Progress
from ddpipe.recipe import Recipe, Site, override
from ddpipe.runs import Run, runs_of, unfinished_run
from ddpipe.schedule.plan import Plan
from ddpipe.storage import DamagedError, Store

log = logging.getLogger(__name__)


class Decision(NamedTuple):
    run: Run
    reason: str = "This recipe has been trained on this corpus."
    """Why no new run was started, where `run` is a finished one."""


def decide(recipe: Recipe, site: Site, fresh: bool, cluster: Cluster, progress: Progress) -> Decision:
    store = Store.of(site)
    if not fresh and unfinished_run(store, recipe):
        return Decision(pipeline.choose_run(recipe, site, progress=progress))
    last = None if fresh else next(reversed(runs_of(store, recipe)), None)
    if last and last.recipe != recipe:  # in what is not part of its id, such as the tasks to score
        last.recipe = recipe
        last.save(store)

    snapshot = corpus = stage("tokenize", lambda: pipeline.tokenize(recipe, site, cluster, progress)).snapshot
    if last and last.corpus == corpus.id:
        return Decision(last, f"The corpus has not changed since {last.name}.")
    continuing = recipe.operations.on_new_data == "continue"
    if last and (needed := recipe.operations.min_new_tokens or int(continuing)):
        since = last.corpus
        new = stage("find new documents", lambda: pipeline.new_documents(site, corpus, since, cluster, progress))
        if new.tokens < needed:
            return Decision(last, f"{new.tokens:,} tokens are new since {last.name}; {needed:,} are needed.")
        snapshot = new if continuing else corpus

    layout = stage("decompose", lambda: pipeline.decompose(recipe, site, snapshot, cluster, progress))
    if not (last and continuing):
        plan = stage("plan", lambda: pipeline.make_plan(recipe, site, layout))
        return Decision(Run.start(store, recipe, plan.id, corpus.id))
    fitted = stage("plan", lambda: _plan_that_fits(recipe, site, layout))
    if isinstance(fitted, str):
        return Decision(last, f"The documents that are new since {last.name} do not fill a step: {fitted}")
    log.info("Continuing %s on %s new tokens.", last.name, f"{snapshot.tokens:,}")
    return Decision(Run.start(store, recipe, fitted.id, snapshot.id, corpus.id, continues=last.name))


def _plan_that_fits(recipe: Recipe, site: Site, layout: Layout) -> Plan | str:
    """The recipe's budget was set for the whole corpus, so for new documents it is only a cap."""
    for attempt in (recipe, override(recipe, {"schedule.steps": None, "schedule.tokens": None})):
        try:
            return pipeline.make_plan(attempt, site, layout)
        except DamagedError:
            raise
        except UserError as error:
            problem = str(error)
    return problem
