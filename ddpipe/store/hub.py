"""Datasets on the Hugging Face hub, as `hf://datasets/OWNER/NAME@REVISION/PATH`.

The hub limits requests, and those to its API most. So a revision is resolved once, a folder is listed once, and a
file is read in few, growing ranges. `HfFileSystem` would ask the API again for every process and file.
"""

import functools
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from ddpipe.errors import UserError
from ddpipe.store.files import replacing

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert/\w+|pr/\d+)|[^/]+))?(?:/(.*))?")
_FIRST_READ, _LARGEST_READ, _KEPT = 2**18, 2**25, 2**20


class Address(NamedTuple):
    dataset: str
    revision: str
    path: str

    @classmethod
    def of(cls, address: str) -> "Address":
        if not (found := _ADDRESS.fullmatch(address)):
            raise UserError(
                f"{address} is no dataset's address. Write hf://datasets/OWNER/NAME, or NAME@REVISION/PATH."
            )
        return cls(found[1], unquote(found[2] or "main"), (found[3] or "").strip("/"))

    def written_as(self, other: str) -> str:
        """With the revision as another address of this dataset spells it, or leaves it out."""
        return f"{other.removesuffix('/').removesuffix(Address.of(other).path).rstrip('/')}/{self.path}".rstrip("/")

    def __str__(self) -> str:
        return f"{SCHEME}datasets/{self.dataset}@{self.revision}/{self.path}".rstrip("/")


@contextmanager
def _explained(address: Address) -> Iterator[None]:
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN, for the workers too"
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"{address.dataset} is gated. Accept its terms on its page at the hub, then {login}.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"the hub has no dataset {address.dataset}. Check the name; if it is private, {login}."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{address.dataset} has no branch, tag or commit {address.revision!r}.") from None
    except Exception as error:  # HTTP, offline and naming errors share no base class
        if getattr(getattr(error, "response", None), "status_code", None) == 429:
            raise UserError(
                f"the hub still limits requests for {address.dataset}, after several waits. For a higher limit, "
                f"{login}. Then run again; finished work is kept."
            ) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"cannot read {address} from the hub: {cause}. Run again; finished work is kept.") from None


def _get(url: str, **headers: str) -> Any:
    """It waits as the hub's `RateLimit` header says."""
    from huggingface_hub import constants, utils

    headers |= utils.build_hf_headers()
    response = utils.http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    if response.status_code != 416:  # of an empty file
        utils.hf_raise_for_status(response)
    return response


@functools.cache
def commit_of(dataset: str, revision: str) -> str:
    """Clear its cache to see a branch that has moved."""
    from huggingface_hub import constants

    with _explained(Address(dataset, revision, "")):
        url = f"{constants.ENDPOINT}/api/datasets/{dataset}/revision/{quote(revision, safe='')}?expand=sha"
        return str(_get(url).json()["sha"])


def pinned(address: str) -> Address:
    own = Address.of(address)
    return own._replace(revision=commit_of(own.dataset, own.revision))


listed: dict[str, tuple[int, str]] = {}
"""Files' sizes and hashes, by address. A worker is told those of its own."""


@functools.cache
def files_under(folder: str, recursive: bool = True) -> list[str]:
    """For a pinned address."""
    from huggingface_hub import HfApi, RepoFile, errors

    own = Address.of(folder)
    with _explained(own):
        try:
            tree = HfApi().list_repo_tree(
                own.dataset, own.path or None, recursive=recursive, revision=own.revision, repo_type="dataset"
            )
            files = [entry for entry in tree if isinstance(entry, RepoFile)]
        except errors.EntryNotFoundError:
            return []
    found = {str(own._replace(path=f.path)): (f.size, f.lfs.sha256 if f.lfs else f.blob_id) for f in files}
    listed.update(found)
    return list(found)


def stat(address: str) -> tuple[int, str] | None:
    """A file's size, and the hub's hash of its content."""
    if address not in listed and Address.of(address).path:
        files_under(address.rpartition("/")[0], recursive=False)
    return listed.get(address)


@functools.lru_cache(2)  # a file's start is looked at several times
def _fetch(address: Address, start: int, size: int) -> tuple[bytes, int]:
    """The bytes, and the whole file's size."""
    from huggingface_hub import hf_hub_url

    with _explained(address):
        url = hf_hub_url(address.dataset, address.path, repo_type="dataset", revision=address.revision)
        response = _get(url, **{"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"})
        if response.status_code == 206:
            return response.content, int(response.headers["Content-Range"].rpartition("/")[2])
    return (response.content[start:], len(response.content)) if response.is_success else (b"", start)


def open_file(address: str) -> io.RawIOBase:
    """A small file is kept in the hub's cache, since it is read again whenever another in its work unit changes."""
    from huggingface_hub import cached_assets_path, constants

    size, hash = listed.get(address, (_KEPT, ""))
    if size >= _KEPT or not hash.isalnum():
        return _Ranges(address)
    if not (path := cached_assets_path("ddpipe", assets_dir=constants.HF_ASSETS_CACHE) / hash).is_file():
        with replacing(path) as scratch:
            scratch.write_bytes(_fetch(Address.of(address), 0, _KEPT)[0])
    return path.open("rb", buffering=0)


class _Ranges(io.RawIOBase):
    def __init__(self, address: str) -> None:
        self.address, self._at, self._start = Address.of(address), 0, 0
        self._held, self._size = _fetch(self.address, 0, _FIRST_READ)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        """It fills the buffer, as pyarrow expects."""
        room, first = memoryview(buffer).cast("B"), self._at
        while len(room) and self._at < self._size:
            if not 0 <= (skipped := self._at - self._start) < len(self._held):
                onward = 0 <= skipped < 2 * len(self._held)
                size = min(_LARGEST_READ, max(len(room), 16 * len(self._held) * onward, _FIRST_READ))
                self._held, self._start, skipped = _fetch(self.address, self._at, size)[0], self._at, 0
            if not (data := memoryview(self._held)[skipped : skipped + len(room)]):
                raise EOFError("the hub sent fewer bytes than the file has")
            room[: len(data)], room = data, room[len(data) :]
            self._at += len(data)
        return self._at - first
