"""Local copies of a remote store's files, within a limit on their size."""

import logging
import threading
from pathlib import Path

import xxhash
from filelock import FileLock

from ddpipe.errors import UserError
from ddpipe.store.files import PARTIAL, DamagedError, Store, replacing

log = logging.getLogger(__name__)


class Cache:
    """Holds as many of the wanted files as fit, in the order given, and fills itself in the background.

    A shuffled run returns to every shard all the time, so swapping shards in and out would fetch each
    of them again and again. Those that do not fit are never copied; their rows are read by range.
    The ranks on one machine share the folder.
    """

    def __init__(self, store: Store, folder: Path, limit: int, wanted: dict[str, int]) -> None:
        self.store, self.folder, self.limit = store, folder, limit
        self.fetched = 0
        self.chosen: dict[str, int] = {}
        for key, size in wanted.items():
            if size <= limit:
                self.chosen[key] = size
                limit -= size
        folder.mkdir(parents=True, exist_ok=True)
        self._stop = threading.Event()
        self._filler = threading.Thread(target=self._fill, daemon=True)
        self._filler.start()

    def close(self) -> None:
        self._stop.set()
        self._filler.join()

    def find(self, key: str) -> Path | None:
        path = self.folder / Path(key).name
        return path if path.exists() else None

    def fetch(self, key: str) -> Path:
        path = self.folder / Path(key).name
        if not path.exists():
            with FileLock(self.folder / ".lock"):
                if not path.exists():
                    self._make_room(self.chosen[key])
                    self._download(key, path)
        return path

    def _fill(self) -> None:
        try:
            for key in self.chosen:
                if self._stop.is_set():
                    return
                self.fetch(key)
        except (OSError, UserError) as error:
            log.warning(f"The cache stopped filling, so rows are read from the store one by one: {error}")

    def _download(self, key: str, path: Path) -> None:
        digest = xxhash.xxh3_128()
        with self.store.open(key) as source, replacing(path) as scratch, scratch.open("wb") as target:
            while chunk := source.read(2**24):
                digest.update(chunk)
                self.fetched += target.write(chunk)
            if digest.hexdigest() != path.stem:
                raise DamagedError(self.store.path(key))

    def _make_room(self, size: int) -> None:
        """Other runs' files go first, the oldest first."""
        for left_by_a_killed_process in self.folder.glob(f".*{PARTIAL}"):
            left_by_a_killed_process.unlink()
        ours = {Path(key).name for key in self.chosen}
        files = {path: path.stat() for path in self.folder.glob("*.arrow")}
        excess = size + sum(stat.st_size for stat in files.values()) - self.limit
        for path in sorted(files, key=lambda path: (path.name in ours, files[path].st_mtime)):
            if excess <= 0:
                return
            path.unlink()
            excess -= files[path].st_size
