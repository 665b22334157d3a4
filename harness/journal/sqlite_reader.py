"""Reads a journal file without changing it or any file beside it."""

import errno
import itertools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import apsw

from harness.define.errors import JournalError
from harness.journal import sqlite_file
from harness.journal.reader import Reader
from harness.journal.sqlite_file import beside, explained

# SQLite shares one mapping of a `-shm` file within a process, so a runner that opened while a
# reader had it mapped read-only couldn't write.
READING = threading.RLock()
_COMMANDS = "SELECT command FROM commands ORDER BY number"
_WAL_HEADER_BYTES = 32
_TRIES_MAX = 2000
_FORMING_SECONDS_MAX = 1


class Unsettled(JournalError):
    """A runner that was just starting changed the file under a reader. Reading again will work."""


def _connect(path: Path, bare: bool) -> apsw.Connection:
    if bare:
        connection = sqlite_file.connect_read_only(path, "immutable=1")
    elif beside(path, "shm").exists():
        connection = sqlite_file.connect_read_only(path, "readonly_shm=1")
    else:
        # A copy with its WAL alone: index the WAL in memory.
        connection = sqlite_file.connect_read_only(path, "vfs=unix-none")
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        connection.pragma("locking_mode", "exclusive")
    connection.set_busy_timeout(sqlite_file.BUSY_MS)
    return connection


def _is_bare(path: Path) -> bool:
    """Whether the file is to be read without its WAL."""
    try:
        # A kill between a WAL's header and its first frame leaves what no read-only open accepts.
        return beside(path, "wal").stat().st_size == _WAL_HEADER_BYTES
    except FileNotFoundError:
        return True


def _is_forming(path: Path) -> bool:
    """A first runner makes its lock first and its WAL last, and writes the file in between."""
    recent = abs(time.time() - path.stat().st_mtime) < _FORMING_SECONDS_MAX
    return recent and beside(path, "lock").exists() and _is_bare(path)


@contextmanager
def _reading(path: Path) -> Iterator[apsw.Connection]:
    """A read-only connection inside one transaction."""
    while _is_forming(path):
        time.sleep(0.001)
    for tries in itertools.count():
        written_ns, bare = path.stat().st_mtime_ns, _is_bare(path)
        with closing(_connect(path, bare)) as connection:
            try:
                connection.execute("BEGIN; PRAGMA schema_version").fetchall()
            except apsw.ReadOnlyError:
                # A runner that is starting has yet to rebuild the WAL's index, and a reader can't.
                if tries > _TRIES_MAX:
                    raise
                time.sleep(0.001)
                continue
            yield connection
        if bare and path.stat().st_mtime_ns != written_ns:  # No lock has kept it from tearing.
            raise Unsettled(f"a runner changed {path} while it was being read: try again")
        return


class SqliteReader(Reader):
    """Holds no connection between snapshots, so a stalled program can't make the WAL grow."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        self._connection: apsw.Connection | None = None
        if not path.is_file():
            raise JournalError(f"there is no journal at {path}")
        with explained(path):
            sqlite_file.check_untouched(path)
            with READING, _reading(path) as connection:
                if not sqlite_file.check_identity(connection, path):
                    raise JournalError(f"{path} is empty: no runner has made it a journal yet")

    @contextmanager
    def connection(self) -> Iterator[apsw.Connection]:
        """A read-only connection inside one transaction."""
        with READING, explained(self.path):
            if self._connection is not None:
                yield self._connection
                return
            with _reading(self.path) as self._connection:
                try:
                    yield self._connection
                finally:
                    self._connection = None

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.connection():
            yield

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        with self.connection() as connection:
            return connection.execute(sql, parameters).fetchall()

    def reopen(self) -> Reader:
        return SqliteReader(self.path)

    def pending_commands(self) -> list[str]:
        if not (path := beside(self.path, "inbox")).exists():
            return []
        with READING, explained(path), _reading(path) as inbox:
            if not inbox.table_exists("main", "commands"):  # Its first client is setting it up.
                return []
            return [str(text) for (text,) in inbox.execute(_COMMANDS)]

    def has_runner(self) -> bool:
        # Only a runner keeps the bell open for reading. Testing its lock could turn one away.
        try:
            os.close(os.open(bell := beside(self.path, "bell"), os.O_WRONLY | os.O_NONBLOCK))
        except OSError as error:
            return error.errno not in (errno.ENXIO, errno.ENOENT) and self.left_open()
        return bell.is_fifo() or self.left_open()

    def close(self) -> None:
        """Nothing is held."""
