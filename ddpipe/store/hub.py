"""Lists and reads datasets on the Hugging Face hub, addressed as `hf://datasets/OWNER/NAME@REVISION/PATH`.

The hub limits request rates, most strictly for its API. So a revision is resolved once, a folder is listed once, and
a file is read in a few ranges of growing size. `HfFileSystem` would call the API again for every process and file.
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
_MIN_READ, _MAX_READ = 2**18, 2**25
_CACHE_BELOW_BYTES = 2**20


class Address(NamedTuple):
    dataset: str
    revision: str
    path: str

    @classmethod
    def of(cls, address: str) -> "Address":
        if not (found := _ADDRESS.fullmatch(address)):
            raise UserError(
                f"{address} is not a dataset address. Write hf://datasets/OWNER/NAME, or NAME@REVISION/PATH."
            )
        return cls(found[1], unquote(found[2] or "main"), (found[3] or "").strip("/"))

    def written_as(self, other: str) -> str:
        """This address, with the revision written (or omitted) as in `other`, an address in the same dataset."""
        return f"{other.removesuffix('/').removesuffix(Address.of(other).path).rstrip('/')}/{self.path}".rstrip("/")

    def __str__(self) -> str:
        return f"{SCHEME}datasets/{self.dataset}@{self.revision}/{self.path}".rstrip("/")


@contextmanager
def _user_errors(address: Address) -> Iterator[None]:
    """Turns huggingface_hub's errors into messages with a remedy."""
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
                f"the hub still rate-limits {address.dataset} after several retries. For a higher limit, "
                f"{login}. Then run again; finished work is kept."
            ) from None
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"cannot read {address} from the hub: {cause}. Run again; finished work is kept.") from None


def _get(url: str, **headers: str) -> Any:
    """Sends a GET request, and retries after the wait that the hub's `RateLimit` header asks for."""
    from huggingface_hub import constants, utils

    headers |= utils.build_hf_headers()
    response = utils.http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    if response.status_code != 416:  # an empty file satisfies no range
        utils.hf_raise_for_status(response)
    return response


@functools.cache
def commit_of(dataset: str, revision: str) -> str:
    """Resolves a revision to a commit. Call `commit_of.cache_clear` to see a branch that has since moved."""
    from huggingface_hub import constants

    with _user_errors(Address(dataset, revision, "")):
        url = f"{constants.ENDPOINT}/api/datasets/{dataset}/revision/{quote(revision, safe='')}?expand=sha"
        return str(_get(url).json()["sha"])


def pin_revision(address: str) -> Address:
    parsed = Address.of(address)
    return parsed._replace(revision=commit_of(parsed.dataset, parsed.revision))


listed: dict[str, tuple[int, str]] = {}
"""Each listed file's size and hash, by address. A worker adds those of its work unit, so it need not list them."""


@functools.cache
def files_under(folder: str, recursive: bool = True) -> list[str]:
    """Lists the files under a folder, whose address must name a commit."""
    from huggingface_hub import HfApi, RepoFile, errors

    parsed = Address.of(folder)
    with _user_errors(parsed):
        try:
            tree = HfApi().list_repo_tree(
                parsed.dataset, parsed.path or None, recursive=recursive, revision=parsed.revision, repo_type="dataset"
            )
            files = [entry for entry in tree if isinstance(entry, RepoFile)]
        except errors.EntryNotFoundError:
            return []
    found = {str(parsed._replace(path=f.path)): (f.size, f.lfs.sha256 if f.lfs else f.blob_id) for f in files}
    listed.update(found)
    return list(found)


def stat(address: str) -> tuple[int, str] | None:
    """Returns a file's size and the hub's hash of its content, or None if there is no such file."""
    if address not in listed and Address.of(address).path:
        files_under(address.rpartition("/")[0], recursive=False)
    return listed.get(address)


@functools.lru_cache(2)  # format detection reads a file's start several times
def _fetch(address: Address, start: int, size: int) -> tuple[bytes, int]:
    """Returns a range of a file's bytes, and the size of the whole file."""
    from huggingface_hub import hf_hub_url

    with _user_errors(address):
        url = hf_hub_url(address.dataset, address.path, repo_type="dataset", revision=address.revision)
        response = _get(url, **{"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"})
        if response.status_code == 206:
            return response.content, int(response.headers["Content-Range"].rpartition("/")[2])
    return (response.content[start:], len(response.content)) if response.is_success else (b"", start)


def open_file(address: str) -> io.RawIOBase:
    """Streams a file. A small one is cached, since it is read again whenever another in its work unit changes."""
    from huggingface_hub import cached_assets_path, constants

    size, hash = listed.get(address, (_CACHE_BELOW_BYTES, ""))
    if size >= _CACHE_BELOW_BYTES or not hash.isalnum():
        return _RangeReader(address)
    if not (path := cached_assets_path("ddpipe", assets_dir=constants.HF_ASSETS_CACHE) / hash).is_file():
        with replacing(path) as scratch:
            scratch.write_bytes(_fetch(Address.of(address), 0, _CACHE_BELOW_BYTES)[0])
    return path.open("rb", buffering=0)


class _RangeReader(io.RawIOBase):
    """A seekable file over HTTP range requests, which grow while the file is read sequentially."""

    def __init__(self, address: str) -> None:
        self.address, self._position, self._block_start = Address.of(address), 0, 0
        self._block, self._size = _fetch(self.address, 0, _MIN_READ)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills the whole buffer unless the file ends, as pyarrow expects."""
        room, first = memoryview(buffer).cast("B"), self._position
        while len(room) and self._position < self._size:
            if not 0 <= (offset := self._position - self._block_start) < len(self._block):
                sequential = 0 <= offset < 2 * len(self._block)
                size = min(_MAX_READ, max(len(room), 16 * len(self._block) * sequential, _MIN_READ))
                self._block, _ = _fetch(self.address, self._position, size)
                self._block_start, offset = self._position, 0
            if not (data := memoryview(self._block)[offset : offset + len(room)]):
                raise EOFError("the hub sent fewer bytes than the file has")
            room[: len(data)], room = data, room[len(data) :]
            self._position += len(data)
        return self._position - first
