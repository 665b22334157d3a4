"""Reads a journal file without changing it or any file beside it."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import apsw

from harness.define.errors import JournalError
from harness.journal import bell, locking, sqlite_file, turns
from harness.journal.lingering import Lingering
from harness.journal.queries import in_format_1
from harness.journal.reader import Move, NoJournal, Reader
from harness.journal.sqlite_file import beside, explained, retry_soon
from harness.journal.sqlite_tables import read_move

T = TypeVar("T")
_WAL_HEADER_BYTES = 32
_HOLDING = "SELECT command FROM commands WHERE instr(command, ?) ORDER BY number"


class _Unsettled(JournalError):
    """A writer that doesn't heed `locking.unchanging` changed the file under a reader."""


def _wal_bytes(path: Path) -> int | None:
    try:
        return beside(path, "wal").stat().st_size
    except FileNotFoundError:
        return None


@contextmanager
def _noticing_writes(path: Path) -> Iterator[None]:
    """Whatever a block read or raised, it counts for nothing if the file was written meanwhile."""
    written_ns = path.stat().st_mtime_ns
    try:
        yield
    finally:
        if path.stat().st_mtime_ns != written_ns:
            raise _Unsettled(f"another program changed {path} while it was being read")


def _connect(path: Path, held: ExitStack) -> apsw.Connection | None:
    """A connection, or None while a runner that is starting has yet to make its WAL."""
    wal_bytes = _wal_bytes(path)
    indexed = wal_bytes is not None and beside(path, "shm").exists()
    # A kill between a WAL's header and its first frame leaves what no read-only open accepts.
    doubtful = not indexed or wal_bytes == _WAL_HEADER_BYTES
    if not doubtful or not held.enter_context(locking.unchanging(path)):
        return sqlite_file.connect_read_only(path, "readonly_shm=1") if indexed else None
    # SQLite's locks need the index, so these two ways to read have only the lock above.
    held.enter_context(_noticing_writes(path))
    if _wal_bytes(path) in (None, _WAL_HEADER_BYTES):
        return sqlite_file.connect_read_only(path, "immutable=1")
    connection = sqlite_file.connect_read_only(path, "vfs=unix-none")
    connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
    connection.pragma("locking_mode", "exclusive")  # This indexes the WAL in memory.
    return connection


@contextmanager
def _reading(path: Path) -> Iterator[apsw.Connection]:
    """A read-only connection inside one transaction."""
    with explained(path), turns.reading(path):
        for tries in itertools.count():
            if not sqlite_file.has_bytes(path):
                raise NoJournal(f"there is no journal at {path}")
            with ExitStack() as held:
                with turns.without_forks():
                    if connection := _connect(path, held):
                        held.enter_context(closing(connection))
                    begun = connection is not None and _begin(connection, path)
                if connection and begun:
                    yield connection
                    return
            if not retry_soon(tries):
                raise JournalError(f"the runner of {path} is stuck in opening it: restart it")


@contextmanager
def _reading_again(kept: Lingering) -> Iterator[apsw.Connection]:
    """As `_reading`, but beside a runner it uses one connection for a while."""
    with explained(path := kept.path), turns.reading(path):
        with turns.without_forks():
            connection = kept.take() or (kept.open() if bell.is_heard(path) else None)
        if connection is not None:
            try:
                with turns.without_forks():
                    begun = _begin(connection, path)
                if begun:
                    yield connection
                    with turns.without_forks():
                        connection.execute("ROLLBACK")
                    return
            finally:
                with turns.without_forks():
                    kept.give_back(connection)
    with _reading(path) as connection:
        yield connection


def _begin(connection: apsw.Connection, path: Path) -> bool:
    connection.set_busy_timeout(sqlite_file.BUSY_MS)
    try:
        connection.execute("BEGIN; SELECT 1 FROM sqlite_schema LIMIT 1").fetchall()
    except apsw.ReadOnlyError:
        return False  # A runner that is starting has yet to rebuild the WAL's index.
    except (apsw.CorruptError, apsw.NotADBError):
        # Only the making of a file uses a rollback journal. The next runner starts that again.
        if beside(path, "journal").exists():
            raise NoJournal(f"there is no journal at {path} yet") from None
        raise
    return True


def _until_settled(read: Callable[[], T]) -> T:
    tries = 0
    while True:
        try:
            return read()
        except _Unsettled:
            if not retry_soon(tries := tries + 1):
                raise


class SqliteReader(Reader):
    """Holds no transaction between snapshots, so a stalled program can't make the WAL grow.

    With `lingers`, snapshots that follow each other closely share a connection.
    """

    def __init__(self, path: Path, *, missing_ok: bool = False, lingers: bool = False) -> None:
        self._kept = Lingering(path) if lingers else None
        self.path = path
        self.name = str(path)
        self._snapshots: dict[int, tuple[apsw.Connection, int]] = {}  # By thread, with the format.
        if not missing_ok:
            self.stored_format()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        if (thread := threading.get_ident()) in self._snapshots:
            yield
            return
        with _reading_again(self._kept) if self._kept else _reading(self.path) as connection:
            if not (format := sqlite_file.format_of(connection, self.path)):
                raise NoJournal(f"{self.path} is empty: no runner has made it a journal yet")
            self._snapshots[thread] = connection, format
            try:
                yield
            finally:
                del self._snapshots[thread]

    def read(self, query: Callable[[], T], seconds: float | None = None) -> T:
        if threading.get_ident() in self._snapshots:
            return query()
        return _until_settled(lambda: Reader.read(self, query))

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        def fetch() -> list[tuple[Any, ...]]:
            connection, format = self._snapshots[threading.get_ident()]
            query = in_format_1(sql) if format == 1 else sql
            try:
                with turns.without_forks():
                    return connection.execute(query, parameters).fetchall()
            except sqlite_file.FAILURES as error:
                raise sqlite_file.explain(error, self.path) from error

        return self.read(fetch)

    def stored_format(self) -> int:
        return self.read(lambda: self._snapshots[threading.get_ident()][1])

    def last_move(self) -> Move | None:
        return self.read(lambda: read_move(self) if self.stored_format() > 1 else None)

    def reopen(self) -> Reader:
        return SqliteReader(self.path)

    def pending_commands(self, holding: str = "") -> list[str]:
        def carried(reader: Reader) -> list[tuple[Any, ...]]:
            return self.rows(_HOLDING, (holding,)) if self.stored_format() > 1 else []

        def queued() -> list[tuple[Any, ...]]:
            try:
                with _reading(beside(self.path, "inbox")) as inbox:
                    made = inbox.table_exists("main", "commands")
                    return inbox.execute(_HOLDING, (holding,)).fetchall() if made else []
            except NoJournal:
                return []

        # In this order, since a runner moves the carried ones to the inbox.
        return [str(text) for (text,) in (self.poll(carried) or []) + _until_settled(queued)]

    def has_runner(self) -> bool:
        heard = bell.is_heard(self.path)
        return self.left_open() if heard is None else heard

    def close(self) -> None:
        if self._kept:
            with turns.without_forks():
                self._kept.close()
