"""Chooses the filters that a recipe asks for, and finds what each leaves out of a snapshot."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ddpipe.data.contamination import Contamination, find_contamination
from ddpipe.data.duplicates import find_duplicates
from ddpipe.data.exclusions import Exclusions, ShardExclusion
from ddpipe.data.filtering import Filtering
from ddpipe.data.near_duplicates import find_near_duplicates
from ddpipe.data.repetitive import find_repetitive, repetition_profile
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenize import list_corpus
from ddpipe.data.tokenizer import TokenizerSpec, resolve_tokenizer
from ddpipe.eval.tasks import ReadyTask, decontamination_tasks
from ddpipe.jobs.stages import StageRunner
from ddpipe.layout.holdout import holdout
from ddpipe.recipe import Recipe
from ddpipe.recipe.ids import make_id
from ddpipe.schedule.ancestry import trained_spans
from ddpipe.schedule.plan import Ancestor
from ddpipe.store.files import file_id


@dataclass(frozen=True)
class Filters(StageRunner):
    _validation_sets: dict[str, Snapshot] = field(default_factory=dict)

    def duplicates(self, snapshot: Snapshot) -> Exclusions:
        return self.stage("duplicates", lambda: find_duplicates(self.executor, snapshot.shards))

    def contamination(self, recipe: Recipe, snapshot: Snapshot) -> Contamination | None:
        if not (tasks := decontamination_tasks(recipe, self.site)):
            return None
        work = self.executor, snapshot, _id_of(tasks), lambda: {ready.task.name: ready.solved() for ready in tasks}
        return self.stage("decontaminate", lambda: find_contamination(*work))

    def validation(self, recipe: Recipe, tokenizer: TokenizerSpec | None) -> Snapshot | None:
        """The validation sets as they are today. They go through the corpus's readers, as a snapshot of their own.
        `tokenizer` is the corpus's."""
        if not recipe.eval.validation:
            return None
        data = recipe.data.model_copy(update={"sources": list(recipe.eval.validation.values()), "folder": None})
        if (key := f"{data.model_dump_json()} {tokenizer}") not in self._validation_sets:
            files, name = list_corpus(data, self.site, test_splits=True), f"{recipe.name}-validation"
            spec = resolve_tokenizer(data, self.store, tokenizer)
            self._validation_sets[key] = self._tokenize("tokenize validation", name, data, spec, files).snapshot
        return self._validation_sets[key]

    def validation_copies(self, recipe: Recipe, snapshot: Snapshot) -> Exclusions | None:
        if not (sets := self.validation(recipe, snapshot.tokenizer)):
            return None
        copies = self.stage("validation copies", lambda: find_duplicates(self.executor, snapshot.shards, sets.shards))
        return copies.model_copy(update={"reason": "validation"})

    def repetitive(self, recipe: Recipe, snapshot: Snapshot) -> Exclusions | None:
        if (most := recipe.data.max_repetition) is None:
            return None
        return self.stage("repetition", lambda: find_repetitive(self.executor, snapshot, most))

    def near_duplicates(
        self, recipe: Recipe, snapshot: Snapshot, earlier: Sequence[Exclusions], ancestors: Sequence[Ancestor]
    ) -> Exclusions:
        """Documents that are scored on, or that the ancestors trained on, win over their near-copies."""
        sets = self.validation(recipe, snapshot.tokenizer)

        def work() -> Exclusions:
            trained, held_out = trained_spans(self.executor, ancestors), holdout(recipe.data.holdout).in_shard(0)
            known = {shard.id: shard for shard in (*snapshot.shards, *(shard for shard, _ in trained))}
            scored = [(shard, held_out) for shard in known.values() if recipe.data.holdout]
            scored += [
                (shard, ShardExclusion("validation", hash_fraction=1)) for shard in (sets.shards if sets else ())
            ]
            return find_near_duplicates(self.executor, snapshot, earlier, scored + trained)

        return self.stage("near-duplicates", work)

    def exclusions(self, recipe: Recipe, snapshot: Snapshot, ancestors: Sequence[Ancestor] = ()) -> list[Exclusions]:
        """What the recipe's filters leave out, in the order of `REASONS`. A new filter is added here."""
        filters = [
            self.duplicates(snapshot) if recipe.data.deduplicate else None,
            self.validation_copies(recipe, snapshot),
            holdout(recipe.data.holdout),
            self.contamination(recipe, snapshot),
            self.repetitive(recipe, snapshot),
        ]
        found = list(filter(None, filters))
        if recipe.data.deduplicate == "near":
            found.append(self.near_duplicates(recipe, snapshot, found, ancestors))
        return found

    def filtering(self, recipe: Recipe, snapshot: Snapshot, ancestors: Sequence[Ancestor] = ()) -> Filtering:
        """For the dataset report. Repetition is measured on a sample, unless the recipe filters by it."""
        found, sample = self.exclusions(recipe, snapshot, ancestors), recipe.data.max_repetition is None
        profile = self.stage("repetition profile", lambda: repetition_profile(self.executor, snapshot, sample))
        return Filtering(found, profile, recipe.data.max_repetition)

    def tasks_id(self, recipe: Recipe) -> str | None:
        return _id_of(tasks) if (tasks := decontamination_tasks(recipe, self.site)) else None

    def _excluded_texts(self, recipe: Recipe, tokenizer: TokenizerSpec) -> tuple[str | None, str | None]:
        """The ids of what a plan is kept free of: the tasks' examples, and the validation sets."""
        return self.tasks_id(recipe), sets.id if (sets := self.validation(recipe, tokenizer)) else None


def _id_of(tasks: Sequence[ReadyTask]) -> str:
    return make_id({ready.task.name: list(map(file_id, ready.paths)) for ready in tasks})
