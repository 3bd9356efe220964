"""What every stage runs with: the site, the cluster, and a caller's way to show it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ddpipe.data.executor import Executor
from ddpipe.data.progress import Progress
from ddpipe.data.tokenize import Corpus, Tokenized, tokenize
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.jobs.cluster import Cluster
from ddpipe.recipe import Site
from ddpipe.recipe.data import Data
from ddpipe.runs.tokenizers import chat_template_of
from ddpipe.store.files import Store

Result = TypeVar("Result")


class Stage(Protocol):
    def __call__(self, name: str, work: Callable[[], Result]) -> Result:
        """Runs a stage's work. A flow wraps it in a Prefect task."""


def plainly(name: str, work: Callable[[], Result]) -> Result:
    return work()


@dataclass(frozen=True)
class StageRunner:
    site: Site
    cluster: Cluster
    progress: Progress
    stage: Stage

    @property
    def store(self) -> Store:
        return Store.of(self.site)

    @property
    def executor(self) -> Executor:
        return Executor(self.store, self.cluster, self.progress)

    def _tokenize(self, stage: str, name: str, data: Data, spec: TokenizerSpec, corpus: Corpus) -> Tokenized:
        listing = self.site.workspace / "reports" / f"{name}-rejected.csv"
        template = chat_template_of(data.tokenizer, self.site) if data.has_conversations else None
        return self.stage(stage, lambda: tokenize(self.executor, data, spec, corpus, listing, template))
