"""The store: files under keys, in a folder or a bucket. A file appears whole or not at all."""

import functools
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import orjson
import xxhash
from pyarrow import fs
from pydantic import BaseModel, ValidationError

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.recipe.ids import content_id
from ddpipe.store.upgrades import STORE_FORMAT, Json, upgrade

FORMAT = 1
"""The version of every kind of file that states no other. An artifact states its own."""
PARTIAL = ".partial"
QUARANTINE = "damaged"
"""Where damaged files are moved to: a folder of the store, and one of each run."""

Item = TypeVar("Item")
Result = TypeVar("Result")
Record = TypeVar("Record", bound=BaseModel)


class DamagedError(UserError):
    """A stored file is missing, or is not what was written."""

    def __init__(self, where: object, problem: str = "damaged") -> None:
        super().__init__(where, problem)

    def __str__(self) -> str:
        where, problem = self.args
        return f"{where} is {problem}. Run `ddpipe verify`, then prepare again to rebuild it."


def check_format(version: int, where: object, newest: int = FORMAT) -> None:
    if version > newest:
        raise UserError(f"{where} has format version {version}, and this ddpipe reads up to {newest}. Upgrade ddpipe.")


def locate(address: str) -> tuple[fs.FileSystem, str]:
    """The file system and the path there of a local path, or an s3:// or gs:// address."""
    scheme, remote, path = address.partition("://")
    if not remote:
        return fs.LocalFileSystem(), address
    if scheme not in ("s3", "gs"):
        raise UserError(f"{address}: give a local path, an s3:// or gs:// address or, for a source, hf://datasets/")
    return _bucket(scheme, path.split("/")[0], os.getpid()), path.rstrip("/")


@functools.cache
def _bucket(scheme: str, bucket: str, _process: int) -> fs.FileSystem:
    if scheme == "gs":
        emulator = urlsplit(os.environ.get("STORAGE_EMULATOR_HOST", ""))
        local = {"anonymous": True, "scheme": emulator.scheme, "endpoint_override": emulator.netloc}
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=120), **local if emulator.netloc else {})
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint:  # Many other stores refuse the checksums that Amazon's client adds. ddpipe has its own.
        os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        os.environ.setdefault("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required")
    else:
        with suppress(OSError) if region else nullcontext():  # the variable names the machine's region, not a bucket's
            region = fs.resolve_s3_region(bucket)
    if (style := os.environ.get("DDPIPE_S3_ADDRESSING") or "path") not in ("path", "virtual"):
        raise UserError(f"DDPIPE_S3_ADDRESSING is {style!r}. Give path or virtual.")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or "us-east-1",
        force_virtual_addressing=style == "virtual",
        retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=10),
        connect_timeout=10,
        request_timeout=60,
        allow_delayed_open=True,
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is safely on disk."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}. Fix that and run again.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


@dataclass(frozen=True)
class Store:
    """Small enough to send to a worker. S3 credentials come from each process's environment."""

    address: str

    @classmethod
    def of(cls, site: Site) -> "Store":
        return cls((site.store or str(site.workspace)).rstrip("/"))

    @property
    def remote(self) -> bool:
        return "://" in self.address

    def own_folders(self, site: Site) -> tuple[str, ...]:
        """The folders that ddpipe writes to. They are skipped if a corpus happens to contain them."""
        return f"{site.workspace}/", f"{self.address}/"

    def path(self, key: str) -> str:
        return f"{self.address}/{key}"

    def open(self, key: str) -> Any:
        """A pyarrow file, for random access."""
        system, path = locate(self.path(key))
        try:
            return system.open_input_file(path)
        except FileNotFoundError:
            raise DamagedError(self.path(key), "missing") from None

    def read(self, key: str) -> bytes:
        with self.open(key) as file:
            return bytes(file.read())

    def write(self, key: str, data: Any) -> None:
        if self.remote:  # an object appears only when its upload completes
            system, path = locate(self.path(key))
            with system.open_output_stream(path, compression=None) as stream:
                stream.write(data)
        else:
            with replacing(Path(self.path(key))) as scratch:
                scratch.write_bytes(data)

    def upload(self, key: str, file: Path) -> None:
        if self.remote:
            system, path = locate(self.path(key))
            fs.copy_files(str(file), path, fs.LocalFileSystem(), system, chunk_size=2**23)
        elif Path(self.path(key)) != file:
            with replacing(Path(self.path(key))) as scratch:
                shutil.copyfile(file, scratch)

    def download(self, key: str, file: Path) -> None:
        with self.open(key) as source, replacing(file) as scratch, scratch.open("wb") as target:
            shutil.copyfileobj(source, target, 2**24)

    def size(self, key: str) -> int | None:
        system, path = locate(self.path(key))
        info = system.get_file_info(path)
        return int(info.size) if info.is_file else None

    def id_of(self, key: str) -> str | None:
        """The id of a file's content, or None if it is missing."""
        digest = xxhash.xxh3_128()
        try:
            with self.open(key) as file:
                while block := file.read(2**24):
                    digest.update(block)
        except DamagedError:
            return None
        return digest.hexdigest()

    def exists(self, key: str) -> bool:
        return self.size(key) is not None

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Map over small requests, many at a time if each one waits for the network."""
        if not self.remote:
            return list(map(work, items))
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(work, items))

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of every file under a folder, by key."""
        system, root = locate(self.address)
        found = system.get_file_info(fs.FileSelector(f"{root}/{folder}", allow_not_found=True, recursive=True))
        return {info.path[len(root) + 1 :]: info.size for info in found if info.is_file}

    def delete(self, key: str) -> None:
        system, path = locate(self.path(key))
        with suppress(FileNotFoundError):
            system.delete_file(path)

    def move(self, key: str, new_key: str) -> None:
        """In a bucket it is a copy and then a deletion, so an interruption loses nothing."""
        system, path = locate(self.path(key))
        if not self.remote:
            Path(self.path(new_key)).parent.mkdir(parents=True, exist_ok=True)
        system.move(path, locate(self.path(new_key))[1])

    def save(self, key: str, record: BaseModel) -> None:
        """Write a record as JSON, with its format version and a checksum."""
        self.write_record(key, _version(type(record)), record.model_dump(mode="json"))

    def write_record(self, key: str, version: int, body: dict[str, Any]) -> None:
        self.write(key, orjson.dumps({"format": version, "checksum": _checksum(body), "record": body}))

    def read_record(self, key: str, newest: int = STORE_FORMAT) -> tuple[int, dict[str, Any]]:
        """A saved record's format version and JSON, once its version and checksum have been checked.

        On S3, opening asks for the size and reading for that many bytes. A record that is replaced or deleted
        in between, as leases are, comes cut short or not at all, and is read again.
        """
        for tries_left in reversed(range(3 if self.remote else 1)):
            with self.open(key) as file:
                try:
                    stored = orjson.loads(file.read())
                    check_format(stored["format"], self.path(key), newest)
                    if stored["format"] >= 1 and stored["checksum"] == _checksum(stored["record"]):
                        return stored["format"], stored["record"]
                except (orjson.JSONDecodeError, KeyError, TypeError):
                    pass
                except OSError:
                    if not tries_left:
                        raise
        raise DamagedError(self.path(key))

    def load(self, key: str, kind: type[Record], expand: Callable[[Json], Json] = lambda body: body) -> Record:
        version, body = self.read_record(key, _version(kind))
        try:
            return kind.model_validate(expand(body) if version == _version(kind) else upgrade(key, body)[1])
        except (ValidationError, KeyError, TypeError):
            raise DamagedError(self.path(key), "not a record that this ddpipe can read") from None

    def find(self, key: str, kind: type[Record]) -> Record | None:
        """The record, or None if it is missing or damaged and so has to be made again."""
        try:
            return self.load(key, kind)
        except DamagedError:
            return None


def _version(kind: type[BaseModel]) -> int:
    return getattr(kind, "format_version", FORMAT)


def _checksum(body: Any) -> str:
    return content_id(orjson.dumps(body))


def file_id(path: Path) -> str | None:
    return Store(str(path.parent.resolve())).id_of(path.name)
