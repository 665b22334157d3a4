"""Commands from other processes, in a file of their own so that no client holds up the runner."""

import ctypes
import os
import stat
from contextlib import suppress
from pathlib import Path

import apsw

from harness.journal import sqlite_file
from harness.journal.sqlite_file import beside, explained


class SqliteInbox:
    """The `-inbox` database beside a journal, and the `-bell` pipe that wakes its runner."""

    def __init__(self, journal: Path) -> None:
        self._path = beside(journal, "inbox")
        self._bell = beside(journal, "bell")
        sqlite_file.check_place(journal)
        with explained(self._path):
            if not self._path.exists():
                _create(self._path, like=journal)
            self._connection = apsw.Connection(str(self._path))
            # Its -wal file stays, so that a reader never finds it gone half-way.
            keep = ctypes.c_int(1)
            self._connection.file_control(
                "main", apsw.SQLITE_FCNTL_PERSIST_WAL, ctypes.addressof(keep)
            )
            self._connection.set_busy_handler(sqlite_file.retry_soon)
            sqlite_file.use_wal(self._connection, "full")
            self._connection.execute(
                "CREATE TABLE IF NOT EXISTS commands "
                "(number INTEGER PRIMARY KEY AUTOINCREMENT, command TEXT NOT NULL)"
            )

    def put(self, command: str) -> None:
        """Store a command durably, and wake the runner if there is one."""
        with explained(self._path):
            self._connection.execute("INSERT INTO commands (command) VALUES (?)", (command,))
        # With no runner, or a bell that is full of rings already, there is nobody to tell.
        with suppress(OSError):
            bell = os.open(self._bell, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                if stat.S_ISFIFO(os.fstat(bell).st_mode):
                    os.write(bell, b"!")
            finally:
                os.close(bell)

    def pending(self, limit: int = -1) -> list[tuple[int, str]]:
        """The oldest commands."""
        sql = "SELECT number, command FROM commands ORDER BY number LIMIT ?"
        with explained(self._path):
            return self._connection.execute(sql, (limit,)).fetchall()  # type: ignore[return-value]

    def drop(self, numbers: list[int]) -> None:
        """Remove commands."""
        with explained(self._path), self._connection:
            rows = [(number,) for number in numbers]
            self._connection.executemany("DELETE FROM commands WHERE number = ?", rows)

    def close(self) -> None:
        """Let go of the file."""
        self._connection.close(force=True)


def _create(path: Path, like: Path) -> None:
    """An inbox that `sudo harness send` left to root alone would stop the runner."""
    sqlite_file.create_private(path)
    with suppress(FileNotFoundError, PermissionError):
        model = like.stat()
        path.chmod(stat.S_IMODE(model.st_mode))
        os.chown(path, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)


def hang_bell(journal: Path) -> int | None:
    """Make the runner's end of the bell. None on a file system that has no named pipes."""
    path = beside(journal, "bell")
    path.unlink(missing_ok=True)
    try:
        os.mkfifo(path, 0o600)
    except OSError:
        sqlite_file.create_private(path)  # Tells a reader that a silent bell means nothing.
        return None
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)
