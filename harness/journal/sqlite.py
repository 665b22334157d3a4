"""The runner's side of a journal in a SQLite file."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw
from msgspec.structs import astuple

from harness.journal import locking, sqlite_file
from harness.journal.inbox import SqliteInbox, hang_bell
from harness.journal.reader import Reader
from harness.journal.sqlite_file import beside, explain, explained
from harness.journal.sqlite_reader import READING, SqliteReader
from harness.journal.store import Batch, Store, Sync
from harness.rules.records import encode_record

# A commit writes and checksums whole pages, and most change a few hundred bytes of each.
_PAGE_BYTES = 2048
_WAL_BYTES_KEPT = 16 * 2**20
_COMMANDS_AT_ONCE = 500
_PAGES_RELEASED_AT_ONCE = 2000


class SqliteStore(Store):
    """A journal file. `vfs` names an apsw VFS, through which tests fail or drop its writes."""

    def __init__(self, path: Path, sync: Sync = "full", *, vfs: str | None = None) -> None:
        self.path = path
        self.name = str(path)
        self._inbox: SqliteInbox | None = None
        with explained(path), ExitStack() as opened:
            sqlite_file.check_place(path)
            if not beside(path, "lock").exists():
                self._check_before_locking()
            opened.enter_context(locking.sole_runner(path))
            sqlite_file.check_untouched(path)
            sqlite_file.create_private(path)
            with READING:
                self._writer = self._connect(opened, vfs)
                self._prepare(sync)
                # Queries have their own connection, since a commit may be waiting on a thread.
                self._reader = self._connect(opened, vfs)
            opened.enter_context(locking.marked_in_use(path))
            self._write = self._writer.cursor()
            self.doorbell = hang_bell(path)
            if self.doorbell is not None:
                opened.callback(os.close, self.doorbell)
                opened.callback(beside(path, "bell").unlink, missing_ok=True)
            self._opened = opened.pop_all()

    def _check_before_locking(self) -> None:
        """Refuse somebody else's file without leaving a lock file beside it."""
        try:
            sqlite_file.check_untouched(self.path)
        except apsw.Error:
            # Another runner may have taken the lock since, and be half-way through creating it.
            if not beside(self.path, "lock").exists():
                raise

    def _connect(self, opened: ExitStack, vfs: str | None) -> apsw.Connection:
        connection = apsw.Connection(str(self.path), vfs=vfs)
        opened.callback(connection.close, True)
        connection.set_busy_timeout(sqlite_file.BUSY_MS)
        # The -wal and -shm files stay, so that a reader never has to create them.
        keep = ctypes.c_int(1)
        connection.file_control("main", apsw.SQLITE_FCNTL_PERSIST_WAL, ctypes.addressof(keep))
        return connection

    def _prepare(self, sync: Sync) -> None:
        if not sqlite_file.check_identity(self._writer, self.path):
            self._writer.pragma("page_size", _PAGE_BYTES)
            self._writer.execute(
                f"PRAGMA auto_vacuum = INCREMENTAL; BEGIN; {sqlite_file.SCHEMA} COMMIT"
            )
        sqlite_file.use_wal(self._writer, sync)
        self._writer.pragma("journal_size_limit", _WAL_BYTES_KEPT)
        sqlite_file.check_identity(self._writer, self.path)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        try:
            return self._reader.execute(sql, parameters).fetchall()
        except (apsw.Error, OSError, UnicodeDecodeError) as error:
            raise explain(error, self.path) from error

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with explained(self.path), self._reader:
            yield

    def reopen(self) -> Reader:
        return SqliteReader(self.path)

    def stage(self, batch: Batch) -> None:
        try:
            self._write.execute("BEGIN IMMEDIATE")
            if batch.forgotten or batch.erased:
                self._delete(batch)
            self._store(batch)
        except (apsw.Error, OSError) as error:
            raise explain(error, self.path) from error

    def _delete(self, batch: Batch) -> None:
        many = self._write.executemany
        trees = [(root, root + "/", root + "0") for root in batch.forgotten]
        many("DELETE FROM tasks WHERE id = ? OR (id > ? AND id < ?)", trees)
        many("DELETE FROM signals WHERE task = ? OR (task > ? AND task < ?)", trees)
        many("DELETE FROM events WHERE seq = ?", [(seq,) for seq in batch.erased])

    def _store(self, batch: Batch) -> None:
        many = self._write.executemany
        if batch.inserted:
            sql = "INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, CAST(? AS TEXT))"
            many(sql, batch.inserted_rows())
        moved, ended = [], []
        for record in batch.updated.values():
            if record.ended_ms is None:
                moved.append((encode_record(record), record.seq))
            else:
                ended.append((encode_record(record), record.status, record.seq))
        if moved:
            many("UPDATE tasks SET record = CAST(? AS TEXT) WHERE seq = ?", moved)
        if ended:
            many("UPDATE tasks SET record = CAST(? AS TEXT), status = ? WHERE seq = ?", ended)
        if batch.events:
            many("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", map(astuple, batch.events))
        if batch.signals:
            many("INSERT INTO signals VALUES (?, ?, ?, ?, ?, ?)", map(astuple, batch.signals))
        if batch.consumed:
            many("UPDATE signals SET pending = 0 WHERE seq = ?", [(n,) for n in batch.consumed])

    def commit(self) -> None:
        try:
            self._write.execute("COMMIT")
        except (apsw.Error, OSError) as error:
            raise explain(error, self.path) from error

    def commands(self) -> list[tuple[int, str]]:
        if self.doorbell is not None:
            with suppress(BlockingIOError):
                os.read(self.doorbell, 2**16)
        if self._inbox is None:
            if not beside(self.path, "inbox").exists():
                return []
            self._inbox = SqliteInbox(self.path)
            self._opened.callback(self._inbox.close)
        return self._inbox.pending(_COMMANDS_AT_ONCE)

    def drop_commands(self, numbers: list[int]) -> None:
        if self._inbox is not None:
            self._inbox.drop(numbers)

    def release_space(self) -> bool:
        with explained(self.path):
            self._writer.pragma("incremental_vacuum", _PAGES_RELEASED_AT_ONCE)
            if self._writer.pragma("freelist_count"):
                return True
            self._writer.wal_checkpoint()
            return False

    def close(self) -> None:
        # This lets a copy of the one file be whole. If it fails, the WAL still has everything.
        with suppress(apsw.Error, OSError), self._opened:
            self._writer.wal_checkpoint()
