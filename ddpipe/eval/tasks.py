"""Resolves task names to tasks whose files are available: in the user's folder, in the workspace's cache, or
downloaded."""

import difflib
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import httpx

from ddpipe.data.task_patterns import Solved
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.eval import examples
from ddpipe.eval.catalog import MEANS, TASKS, Pinned, Task, weights
from ddpipe.eval.examples import Example, content_of
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.data import Source
from ddpipe.recipe.ids import make_id
from ddpipe.recipe.recipe import EvalSettings
from ddpipe.runs.run import StoredRun
from ddpipe.store.files import file_id, replacing

log = logging.getLogger(__name__)

MOST_TRIALS = 10_000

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

    def solved(self) -> list[Solved]:
        """Each question with its right answer and its options, and with no shots and no retrieved passages."""
        bare = replace(self, task=replace(self.task, cue=self.task.cue and ""), shots=0, limit=None)
        if self.task.kind == "mdqa":  # its files differ only in their passages
            bare = replace(bare, task=replace(self.task, files=self.task.files[:1]), paths=self.paths[:1])
            return [(each.candidates[0][0].rpartition("\n\n")[2], each.answers[0], ()) for each in bare.examples()]
        return [(*each.candidates[each.gold], [ending for _, ending in each.candidates]) for each in bare.examples()]


def decontamination_tasks(recipe: Recipe, site: Site) -> list[ReadyTask]:
    """The tasks of `data.decontaminate` that have fixed examples to search for."""
    tasks = [task for task in named_tasks(recipe.data.decontaminate) if task.files]
    if recipe.data.decontaminate and not tasks:
        raise UserError(f"data.decontaminate: {recipe.data.decontaminate[0]} has no fixed examples to look for.")
    return [_ready(task, EvalSettings(data=recipe.eval.data, shots=0), site, read=False) for task in tasks]


def check_tasks(settings: EvalSettings, site: Site) -> list[ReadyTask]:
    """Find, download and read the tasks' files, so that nothing about them can fail after training."""
    return [_ready(task, settings, site) for task in named_tasks(settings.tasks)]


def files_id(settings: EvalSettings) -> str | None:
    """The content of the task files that the user provides, or None if there are none. It downloads nothing."""
    paths = [
        file if isinstance(file, Path) else in_folder(file, Path(settings.data or "").expanduser())
        for task in named_tasks(settings.tasks)
        for file in task.files
        if isinstance(file, Path) or settings.data
    ]
    return make_id(list(map(file_id, paths))) if paths else None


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


def _ready(task: Task, settings: EvalSettings, site: Site, read: bool = True) -> ReadyTask:
    if task.kind == "ruler" and (settings.limit or 0) > MOST_TRIALS:
        raise UserError(
            f"the limit is {settings.limit:,}, and ruler makes up that many examples for each task and length. "
            f"Give --limit, or eval.limit, up to {MOST_TRIALS:,}."
        )
    paths, checks = [], []
    for file in task.files:
        if isinstance(file, Path):
            paths.append(file)
        elif settings.data:
            paths.append(in_folder(file, Path(settings.data).expanduser()))
            checks.append(is_pinned(file, paths[-1]))
            if not checks[-1]:
                log.warning("%s is not the pinned file, so its score may not compare with others", paths[-1])
        else:
            paths.append(cached(file, site))
            checks.append(True)
    shots = task.shots if settings.shots is None or task.kind != "few-shot" else settings.shots
    ready = ReadyTask(task, paths, shots, settings.limit, all(checks) if checks else None)
    if not ready.verified or (read and shots != task.shots):
        ready.examples()
    return ready


GITHUB = "https://raw.githubusercontent.com"
ATTEMPTS = 3
_SUFFIXES = (".jsonl", ".jsonl.zst", ".jsonl.gz", ".jsonl.bz2", ".jsonl.xz")


def blob_id(data: bytes) -> str:
    """The id that git gives a file."""
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


def in_folder(file: Pinned, folder: Path) -> Path:
    """The file at any depth of the folder, so that a clone of its repository will do."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; give the one that holds the task files")
    stems = [PurePosixPath(file.path).name.split(".")[0], *filter(None, [file.alias])]
    for pattern in ("{}.jsonl*", "**/{}.jsonl*"):
        found = [path for stem in stems for path in sorted(folder.glob(pattern.format(stem)))]
        if found := [path for path in found if path.name.endswith(_SUFFIXES) and path.is_file()]:
            return found[0]
    raise UserError(
        f"{folder} has no {stems[0]}.jsonl, compressed or not. Put {GITHUB}/{file.path} there, "
        "or leave the folder out to download it."
    )


def is_pinned(file: Pinned, path: Path) -> bool:
    return blob_id(path.read_bytes()) == file.blob or blob_id(content_of(path)) in (file.blob, file.content)


def cached(file: Pinned, site: Site) -> Path:
    """The workspace's copy, downloaded if it is missing or damaged."""
    path = site.workspace / "tasks" / file.blob / PurePosixPath(file.path).name
    if not (path.is_file() and blob_id(path.read_bytes()) == file.blob):
        log.info("Downloading %s", path.name)
        data = _download(file)
        with replacing(path) as scratch:
            scratch.write_bytes(data)
    return path


def _download(file: Pinned) -> bytes:
    mirror = os.environ.get("DDPIPE_TASK_MIRROR")
    try:
        url = httpx.URL(f"{(mirror or GITHUB).rstrip('/')}/{file.path}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https"):
        raise UserError("DDPIPE_TASK_MIRROR must be an address that starts with http:// or https://")
    for attempt in range(ATTEMPTS):
        time.sleep(attempt)
        try:
            response = httpx.get(url, follow_redirects=True, timeout=30)
        except httpx.HTTPError as error:
            problem = str(error) or type(error).__name__
            continue
        if not response.is_success:
            problem = f"the server answered {response.status_code}"
            if response.is_server_error or response.status_code == 429:
                continue
        elif (found := blob_id(response.content)) != file.blob:
            problem = f"what came has the id {found}, not {file.blob}"
        else:
            return response.content
        break
    raise UserError(
        f"cannot download {url.copy_with(userinfo=b'')}: {problem}. Without access to it, give a folder "
        "of task files (--data, or eval.data in a recipe), or set DDPIPE_TASK_MIRROR."
    )


@dataclass(frozen=True)
class Evaluation:
    model: str
    tasks: list[ReadyTask]
    out: Path
    text: StoredRun | Source | None = None
    """The documents to score, or to hide things in: a run's held-out ones, or files."""
    dtype: str | None = None
    max_length: int | None = None
    rope_base: float | None = None
    batch_tokens: int | None = None
    rope_scaling: dict[str, Any] | None = None
    markers: TokenizerSpec | None = None
    """The EOS and BOS of a run that continued this model, so that the two are scored alike."""
