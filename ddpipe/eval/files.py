"""Where a pinned task file comes from: the user's folder, the workspace's cache, or a download."""

import hashlib
import logging
import os
import time
from pathlib import Path, PurePosixPath

import httpx

from ddpipe.errors import UserError
from ddpipe.eval.catalog import Pinned
from ddpipe.eval.records import content_of
from ddpipe.recipe import Site
from ddpipe.storage import replacing

log = logging.getLogger(__name__)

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
