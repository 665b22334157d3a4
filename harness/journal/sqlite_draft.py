"""Writes a new journal file that has no name until it is whole, so that a kill leaves nothing."""

import fcntl
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw

from harness.define.errors import JournalBusy, JournalError
from harness.journal import locking, sqlite_tables, turns
from harness.journal.apart import Apart
from harness.journal.reader import Move
from harness.journal.sqlite_file import IN_WAL_MODE, beside, check_place, explained
from harness.journal.store import Batch


class _Descriptor(apsw.VFS):
    """Lets SQLite, which only opens paths, write to a descriptor. It is also its own one file."""

    def __init__(self, descriptor: int) -> None:
        self.name = f"harness-{uuid.uuid4()}"
        super().__init__(self.name, "")
        self._descriptor = descriptor

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> Any:
        flags[1] = flags[0]
        return self if flags[0] & apsw.SQLITE_OPEN_MAIN_DB else super().xOpen(name, flags)

    def xAccess(self, pathname: str, flags: int) -> bool:
        return False

    def xRead(self, amount: int, offset: int) -> bytes:
        return os.pread(self._descriptor, amount, offset)

    def xWrite(self, data: bytes, offset: int) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], offset + written)

    def xTruncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def xFileSize(self) -> int:
        return os.fstat(self._descriptor).st_size

    def _nothing(self, *arguments: object) -> bool:
        return False

    xLock = xUnlock = xCheckReservedLock = xSync = xClose = _nothing
    xFileControl = xSectorSize = xDeviceCharacteristics = _nothing


class _FileDraft:
    def __init__(self, path: Path, held: ExitStack) -> None:
        self._path = path
        self._folder = held.enter_context(locking.opened(path.parent, os.O_RDONLY))
        self._partial: Path | None = None
        self._descriptor = self._create(held)
        vfs = _Descriptor(self._descriptor)
        held.callback(vfs.unregister)
        with turns.without_forks():
            self._connection = held.enter_context(closing(apsw.Connection(str(path), vfs=vfs.name)))
            self._connection.pragma("journal_mode", "off")
            self._connection.pragma("secure_delete", "on")
            sqlite_tables.prepare_empty(self._connection)
            self._connection.execute("BEGIN")
            sqlite_tables.migrate(self._connection, path, 0)

    def _create(self, held: ExitStack) -> int:
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            with suppress(OSError):  # Not every file system has such files.
                nameless = locking.opened(self._path.parent, os.O_TMPFILE | os.O_RDWR)
                return held.enter_context(nameless)
        # The next copy to this place writes over what a kill leaves.
        partial = beside(self._path, "partial")
        descriptor = held.enter_context(locking.opened(partial, os.O_RDWR | os.O_CREAT))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JournalBusy(f"another copy to {self._path} is under way") from None
        _check_vacant(self._path)  # The lock may be on the file that another has just published.
        self._partial = partial
        held.callback(partial.unlink, missing_ok=True)
        os.ftruncate(descriptor, 0)
        return descriptor

    def add(self, batch: Batch) -> None:
        with explained(self._path), turns.without_forks():
            sqlite_tables.write_batch(self._connection.cursor(), batch, Apart())

    def publish(self, commands: Iterable[str], move: Move | None) -> None:
        with explained(self._path):
            with turns.without_forks():
                rows = [(command,) for command in commands]
                self._connection.executemany("INSERT INTO commands (command) VALUES (?)", rows)
                if move is not None:
                    sqlite_tables.write_move(self._connection, move)
                self._connection.execute("COMMIT")
            os.pwrite(self._descriptor, *IN_WAL_MODE)
            _sync(self._descriptor)
            _check_vacant(self._path)
            if self._partial is None:
                os.link(f"/proc/self/fd/{self._descriptor}", self._path, dst_dir_fd=self._folder)
            else:
                self._partial.rename(self._path)
            _sync(self._folder)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, a plain sync stops at the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _check_vacant(path: Path) -> None:
    check_place(path)
    for file in (path, beside(path, "wal"), beside(path, "inbox")):
        if file.exists():
            raise JournalError(f"{file} exists: copy to a new name")


@contextmanager
def draft_file(path: Path) -> Iterator[_FileDraft]:
    """A new journal file."""
    with explained(path), ExitStack() as held:
        _check_vacant(path)
        yield _FileDraft(path, held)
