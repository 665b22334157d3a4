"""What makes a SQLite file a journal, and what to say when it isn't one."""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import apsw

from harness.define.errors import JournalError
from harness.journal.formats import check_format, damaged
from harness.journal.store import Sync

APPLICATION_ID = int.from_bytes(b"Hrns")
BUSY_MS = 30_000
IN_WAL_MODE = b"\2\2", 18
"""What the header of a file in WAL mode holds, and where."""
# A damaged page can claim a value of any size, or hold text that isn't UTF-8.
FAILURES = apsw.Error, OSError, UnicodeError, MemoryError


def beside(path: Path, suffix: str) -> Path:
    """The companion file of a journal, such as its `-wal`."""
    return path.with_name(f"{path.name}-{suffix}")


def create_private(path: Path) -> None:
    """Create an empty file that only its owner can read, unless there is one."""
    # Closing a descriptor of an existing database would drop this process's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def connect_read_only(path: Path, query: str) -> apsw.Connection:
    """A connection that can't write, with URI parameters."""
    flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    return apsw.Connection(f"{path.as_uri()}?{query}", flags=flags)


def set_up_writer(connection: apsw.Connection) -> None:
    """What every connection that can write needs, ahead of its first statement."""
    connection.pragma("fullfsync", "on")  # On macOS, a plain sync stops at the drive's cache.
    # Always, since each change to a record leaves an old copy that no later delete could find.
    connection.pragma("secure_delete", "on")
    # The -wal and -shm files stay, so that a reader never has to create them.
    keep = ctypes.c_int(1)
    connection.file_control("main", apsw.SQLITE_FCNTL_PERSIST_WAL, ctypes.addressof(keep))


def retry_soon(tries: int) -> bool:
    """A busy handler that keeps its pauses short, unlike SQLite's own."""
    time.sleep(0.001)
    return tries < BUSY_MS


def use_wal(connection: apsw.Connection, sync: Sync) -> None:
    """Switch to WAL mode, with commits that are as durable as `sync` says."""
    tries = 0
    while True:
        try:
            mode = connection.pragma("journal_mode", "wal")
            break
        except apsw.BusyError:
            # SQLite doesn't call the busy handler when two connections make this switch at once.
            if not retry_soon(tries := tries + 1):
                raise
    if mode != "wal":
        raise JournalError(f"{connection.filename} can't use WAL mode: put it on a local disk")
    connection.pragma("synchronous", sync)


def check_place(path: Path) -> None:
    """Refuse a path at which there can be no journal."""
    if not path.parent.is_dir():
        raise JournalError(f"the folder {path.parent} doesn't exist: create it, or mend the path")
    if path.exists() and not path.is_file():
        raise JournalError(f"{path} is not a file: name a file for the journal")


def format_of(connection: apsw.Connection, path: Path) -> int:
    """A journal's format, or 0 for an empty database. Anything else is refused."""
    application_id = connection.pragma("application_id")
    if not application_id and not connection.execute("SELECT 1 FROM sqlite_schema").fetchall():
        return 0
    if application_id != APPLICATION_ID:
        raise JournalError(f"{path} is another program's database, not a journal: use a new file")
    return check_format(str(path), connection.pragma("user_version"))


def has_bytes(path: Path) -> bool:
    """Whether there is a file that isn't empty."""
    size = path.stat().st_size if path.is_file() else 0
    if size == 1:  # SQLite takes a file of one byte for an empty one.
        raise apsw.NotADBError
    return size > 0


def check_untouched(path: Path) -> None:
    """Refuse somebody else's file without recovering, locking or changing it."""
    if not has_bytes(path):
        return
    with closing(connect_read_only(path, "immutable=1")) as connection:
        try:
            # A journal gets its identity before it has a WAL, so this WAL isn't one of ours.
            empty = not format_of(connection, path)
            if empty and beside(path, "wal").exists() and not beside(path, "lock").exists():
                raise JournalError(f"{path} is another program's database: use a new file")
        except apsw.CorruptError:
            # It is torn during a write, and after a crash in one. A proper open sees it mended.
            if not any(beside(path, suffix).exists() for suffix in ("wal", "journal", "lock")):
                raise


def explain(error: Exception, path: Path) -> JournalError:
    """An error from SQLite or the system, with its likely cause."""
    match error:
        case apsw.NotADBError():
            return JournalError(f"{path} is not a journal: it isn't a SQLite file, or is damaged")
        case apsw.CorruptError() | apsw.SQLError() | UnicodeError():
            return damaged(str(path), error)
        case apsw.FullError():
            return JournalError(f"the disk that holds {path} is full: make room, and open it again")
        case apsw.CantOpenError() | apsw.ReadOnlyError() | PermissionError():
            return JournalError(
                f"can't use {path} ({error}): check its and its folder's permissions"
            )
    return JournalError(f"can't use {path}: {error}")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn errors from SQLite and the system into `JournalError`."""
    try:
        yield
    except FAILURES as error:
        raise explain(error, path) from error
