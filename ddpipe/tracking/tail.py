"""Following a JSON lines file that its writer may cut back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson


@dataclass
class Tail:
    path: Path
    _offset: int = 0
    _last: bytes = b""

    def read(self) -> list[dict[str, Any]]:
        """The whole lines since the last call. After a cut, that is all of them again."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return []
        with file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._offset, self._last = file.seek(0), b""
            records = []
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset, self._last = self._offset + len(line), line
                try:
                    records.append(orjson.loads(line))
                except orjson.JSONDecodeError:  # torn by a crash; the trainer is about to cut it off
                    continue
        return records
