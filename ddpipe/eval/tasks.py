"""From the names that a user gives to tasks whose files are at hand."""

import difflib
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ddpipe.errors import UserError
from ddpipe.eval import examples, files
from ddpipe.eval.catalog import MEANS, TASKS, Pinned, Task, weights
from ddpipe.eval.examples import Example
from ddpipe.recipe import Site
from ddpipe.recipe.evaluation import EvalSettings

log = logging.getLogger(__name__)

_GROUPS = {name: list(weights(name)) for name in MEANS}
_GROUPS["all"] = [*_GROUPS["regular"], *_GROUPS["long"], "passkey"]
_FILE_NAMES = {
    file.alias: task.name for task in TASKS.values() for file in task.files if isinstance(file, Pinned) and file.alias
}


@dataclass(frozen=True)
class ReadyTask:
    task: Task
    paths: list[Path]
    shots: int
    limit: int | None
    verified: bool | None
    """Whether its files are the pinned ones. None for a task that has no pinned file."""

    def examples(self) -> list[Example]:
        """Those that come from files."""
        found = []
        for file, path in zip(self.task.files, self.paths, strict=True):
            match self.task.kind, file:
                case "mdqa", Pinned(gold_position=position):
                    found += examples.mdqa(path, position, self.limit)
                case "leval", _:
                    found += examples.leval(path, self.limit)
                case _:
                    found += examples.few_shot(path, self.task.cue, self.shots, self.limit)
        return found


def check_tasks(settings: EvalSettings, site: Site) -> list[ReadyTask]:
    """Find, download and read the tasks' files, so that nothing about them can fail after training."""
    return [_ready(task, settings, site) for task in named_tasks(settings.tasks)]


def named_tasks(names: Iterable[str]) -> list[Task]:
    tasks: dict[str, Task] = {}
    for name in names:
        for task in _tasks_of(name):
            if tasks.setdefault(task.name, task) != task:
                raise UserError(f"two tasks would be named {task.name!r}; rename the file of one")
    return list(tasks.values())


def _tasks_of(name: str) -> list[Task]:
    if name in _GROUPS:
        return [TASKS[member] for member in _GROUPS[name]]
    if task := TASKS.get(_FILE_NAMES.get(name, name)):
        return [task]
    path = Path(name).expanduser()
    if path.is_file() or "." in name or "/" in name:
        stem = re.sub(r"(?<=.)(\.(jsonl?|ndjson))?(\.(gz|zst|bz2|xz))?$", "", path.name, flags=re.I)
        return [Task(stem, "few-shot", (path.resolve(),))]
    known = [*TASKS, *_GROUPS]
    near = [other for other in known if name.lower() in other] or difflib.get_close_matches(name, known, 1)
    raise UserError(
        f"there is no task {name!r}{f'; did you mean {near[0]!r}?' if near else '.'} "
        f"Give a JSON lines file, a task ({', '.join(TASKS)}) or a group ({', '.join(_GROUPS)})."
    )


def _ready(task: Task, settings: EvalSettings, site: Site) -> ReadyTask:
    paths, checks = [], []
    for file in task.files:
        if isinstance(file, Path):
            paths.append(file)
        elif settings.data:
            paths.append(files.in_folder(file, Path(settings.data).expanduser()))
            checks.append(files.is_pinned(file, paths[-1]))
            if not checks[-1]:
                log.warning("%s is not the pinned file, so its score may not compare with others", paths[-1])
        else:
            paths.append(files.cached(file, site))
            checks.append(True)
    shots = task.shots if settings.shots is None or task.kind != "few-shot" else settings.shots
    ready = ReadyTask(task, paths, shots, settings.limit, all(checks) if checks else None)
    if not ready.verified or shots != task.shots:
        ready.examples()
    return ready
