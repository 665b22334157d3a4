"""A layer below SQLite that knows which writes a power cut would lose."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import apsw
import attrs


@attrs.define
class _Content:
    synced: bytearray
    unsynced: list[tuple[int, bytes | None]] = attrs.field(factory=list)
    """Writes as (offset, data), and truncations as (size, None)."""

    def sync(self, survives: Callable[[], bool] = lambda: True) -> None:
        for offset, data in self.unsynced:
            if survives():
                self.synced += bytes(max(0, offset - len(self.synced)))
                self.synced[offset : None if data is None else offset + len(data)] = data or b""
        self.unsynced.clear()


class Disk(apsw.VFS):
    """Passes writes on to real files, and keeps a copy of each file as of its last sync.

    No sync reaches the real disk. Creating and deleting a file count as durable at once.
    """

    def __init__(self) -> None:
        self.name = f"harness-{uuid.uuid4()}"
        super().__init__(self.name, "")
        self.frozen = False
        """Whether writes go nowhere, as those of a dead process, such as its last checkpoint."""
        self.before_io: Callable[[str], None] = lambda operation: None
        """Is told of each "write" and "sync", and can fail it with an apsw error."""
        self.survives: Callable[[], bool] = lambda: False
        """Is asked at a power cut about each write that wasn't synced."""
        self.contents: dict[str, _Content] = {}

    def lose_unsynced(self) -> None:
        """Leave the closed files as a power cut does."""
        for path, content in self.contents.items():
            content.sync(self.survives)
            Path(path).write_bytes(content.synced)

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> apsw.VFSFile:
        """Open a file for SQLite."""
        if name is None:
            return super().xOpen(name, flags)
        return _File(self, name, flags)

    def xDelete(self, filename: str, syncdir: bool) -> None:
        """Delete a file for SQLite."""
        if not self.frozen:
            self.contents.pop(filename, None)
            super().xDelete(filename, False)


class _File(apsw.VFSFile):
    def __init__(self, disk: Disk, name: str | apsw.URIFilename, flags: list[int]) -> None:
        super().__init__("", name, flags)
        path = name if isinstance(name, str) else name.filename()
        self._disk = disk
        self._content = disk.contents.setdefault(path, _Content(bytearray()))
        if not self._content.unsynced:
            # Something else may have changed the file since it was last open here.
            size, piece = self.xFileSize(), 2**16
            reads = (self.xRead(min(piece, size - at), at) for at in range(0, size, piece))
            self._content.synced = bytearray().join(reads)

    def _may(self, operation: str) -> bool:
        if not self._disk.frozen:
            self._disk.before_io(operation)
        return not self._disk.frozen

    def xWrite(self, data: Any, offset: int) -> None:
        if self._may("write"):
            super().xWrite(data, offset)
            self._content.unsynced.append((offset, bytes(data)))

    def xTruncate(self, newsize: int) -> None:
        if self._may("write"):
            super().xTruncate(newsize)
            self._content.unsynced.append((newsize, None))

    def xSync(self, flags: int) -> None:
        if self._may("sync"):
            self._content.sync()
