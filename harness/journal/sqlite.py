"""The runner's side of a journal in a SQLite file."""

import glob
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import apsw

from harness.define.errors import JournalBusy, JournalError
from harness.journal import locking, sqlite_file, sqlite_tables, turns
from harness.journal.apart import Apart
from harness.journal.bell import Bell
from harness.journal.formats import FORMAT
from harness.journal.inbox import SqliteInbox
from harness.journal.placement import Placement, identity
from harness.journal.reader import Move, Reader
from harness.journal.sqlite_file import FAILURES, beside, explain, explained
from harness.journal.sqlite_reader import SqliteReader
from harness.journal.store import Batch, Store, Sync

_WAL_BYTES_KEPT = 16 * 2**20
_WAL_PAGES_MAX = 1000  # SQLite's own default for a checkpoint.
_PAGES_RELEASED_AT_ONCE = 200
_NUMBERS_PER_INBOX = 2**48


class SqliteStore(Store):
    """A journal file. `vfs` names an apsw VFS, through which tests fail or drop its writes."""

    _is_news = False
    _place_page: tuple[int, int] | None = None  # Its size and offset.

    def __init__(
        self, path: Path, sync: Sync = "full", *, vfs: str | None = None, moved_ok: bool = False
    ) -> None:
        self.path = path
        self.name = str(path)
        self._rescue = beside(path, time.strftime("rescued-%Y%m%d-%H%M%S"))
        self._inbox: SqliteInbox | None = None
        self._apart = Apart()
        # Added to commands' numbers, so that one from a lost inbox drops nothing from the next.
        self._first_number = 0
        with explained(path), ExitStack() as self._opened:
            self._open_file(sync, vfs)
            if not moved_ok:
                self.check_not_moved()
            self._take_over_inbox()
            self._bell = self._opened.enter_context(closing(Bell(path)))
            self.doorbell = self._bell.descriptor
            self._opened = self._opened.pop_all()

    def _open_file(self, sync: Sync, vfs: str | None) -> None:
        path, opened = self.path, self._opened
        sqlite_file.check_place(path)
        if not beside(path, "lock").exists():
            self._check_before_locking()
        opened.enter_context(locking.sole_runner(path))
        with turns.opening(path):
            sqlite_file.check_untouched(path)
            sqlite_file.create_private(path)
            self._descriptor = opened.enter_context(locking.sole_writer(path))
            _check_nothing_left_behind(path)
            _check_wal_is_its_own(path)
            self._wait_unless_in_wal_mode()
            self._writer = self._connect(vfs)
            self._writer.wal_autocheckpoint(0)
            self._checkpoints = False
            self._prepare(sync)
            # Queries have their own connection, since a commit may be waiting on a thread.
            self._reader = self._connect(vfs)
        opened.enter_context(locking.marked_in_use(path))
        self._write = self._writer.cursor()
        ends = ["wal", *([] if locking.FOLLOWS_THE_FILE else ["lock"]), "shm"]
        held = os.fstat(self._descriptor)
        others = {f"{path}-{end}": identity(beside(path, end)) or (0, 0) for end in ends}
        self._placement = Placement({self.name: (held.st_ino, held.st_dev), **others})
        page = "SELECT page_size, (rootpage - 1) * page_size FROM sqlite_schema, pragma_page_size"
        self._place_page = self._writer.execute(f"{page} WHERE name = 'place'").get
        if self._is_overwritten():  # A reader has kept its path in the WAL.
            self._place_page = None

    def _is_overwritten(self) -> bool:
        """Whether the file no longer has this journal's path in it, as after a `cp` over it."""
        page = self._place_page
        return page is not None and os.fsencode(self.name) not in os.pread(self._descriptor, *page)

    def _check_before_locking(self) -> None:
        """Refuse somebody else's file without leaving a lock file beside it."""
        try:
            sqlite_file.check_untouched(self.path)
        except (apsw.Error, JournalError):
            # Another runner may have taken the lock since, and be half-way through creating it.
            if not beside(self.path, "lock").exists():
                raise

    def _wait_unless_in_wal_mode(self) -> None:
        """Any other file is about to be written to, so its readers have to finish first."""
        (mode, offset), tries = sqlite_file.IN_WAL_MODE, 0
        if os.pread(self._descriptor, len(mode), offset) != mode:
            while not locking.may_change(self._descriptor):
                if not sqlite_file.retry_soon(tries := tries + 1):
                    raise JournalBusy(f"{self.path} is being read: open it once that has ended")

    def _allow_checkpoints(self) -> bool:
        """Commits stay in the WAL for as long as an earlier reader has only the file itself."""
        if not self._checkpoints and locking.may_change(self._descriptor):
            self._checkpoints = True
            self._writer.wal_autocheckpoint(_WAL_PAGES_MAX)
            self._writer.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0)
        return self._checkpoints

    def _checkpoint(self, mode: int = apsw.SQLITE_CHECKPOINT_PASSIVE) -> None:
        if self._allow_checkpoints():
            self._writer.wal_checkpoint(mode=mode)

    def _connect(self, vfs: str | None) -> apsw.Connection:
        connection = apsw.Connection(str(self.path), vfs=vfs)
        self._opened.callback(connection.close, True)
        connection.set_busy_timeout(sqlite_file.BUSY_MS)
        sqlite_file.set_up_writer(connection)
        connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        return connection

    def _prepare(self, sync: Sync) -> None:
        writer = self._writer
        if not (format := sqlite_file.format_of(writer, self.path)):
            sqlite_tables.prepare_empty(writer)
        if format == 1:  # It was written without `secure_delete`, so it is full of old copies.
            writer.execute("VACUUM")
        if format != FORMAT or writer.execute("SELECT path FROM place").get != self.name:
            writer.execute("BEGIN IMMEDIATE")
            sqlite_tables.migrate(writer, self.path, format)
            writer.execute("UPDATE place SET path = ?; COMMIT", (self.name,))
            self._checkpoint()  # The path is for the day when the file lacks its WAL.
        sqlite_file.use_wal(writer, sync)
        writer.pragma("journal_size_limit", _WAL_BYTES_KEPT)
        sqlite_file.format_of(writer, self.path)  # The first read makes the WAL.
        self._allow_checkpoints()

    def _take_over_inbox(self) -> None:
        move = self.last_move()
        if move and move.state != "arrived":
            return
        carried = [command for (command,) in self.rows(sqlite_tables.ALL_COMMANDS)]
        if carried or beside(self.path, "inbox").exists():
            (inbox := self._open_inbox()).unseal()
            if carried:
                inbox.put_first(carried)
                # After a crash here they come twice, and the runner knows them by their uids.
                self._writer.execute("DELETE FROM commands")

    def _open_inbox(self) -> SqliteInbox:
        if self._inbox is None:
            self._inbox = self._opened.enter_context(closing(SqliteInbox(self.path)))
        elif not self._inbox.is_in_place():
            self._first_number += _NUMBERS_PER_INBOX
            stranded = [command for _, command in self._inbox.pending()]
            self._inbox.reopen()
            self._inbox.put_first(stranded)
        return self._inbox

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        try:
            return self._reader.execute(sql, parameters).fetchall()
        except FAILURES as error:
            raise explain(error, self.path) from error

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with explained(self.path), self._reader:
            yield

    def reopen(self) -> Reader:
        return SqliteReader(self.path)

    def last_move(self) -> Move | None:
        return sqlite_tables.read_move(self)

    def mark_moved(self, move: Move) -> None:
        with explained(self.path):
            sqlite_tables.write_move(self._writer, move)
        self.confirm()
        self._open_inbox().seal(move.to)

    def stage(self, batch: Batch) -> None:
        try:
            if not self._writer.in_transaction:
                self._write.execute("BEGIN IMMEDIATE")
                self._is_news = False
                self._apart.begin_commit()
            sqlite_tables.write_batch(self._write, batch, self._apart)
        except FAILURES as error:
            raise explain(error, self.path) from error
        # Only what clients mostly wait for is worth waking them: entries, and the ends of roots.
        self._is_news |= self._inbox is not None and any(
            each.stream or (each.kind == "ended" and _is_awaited(each.task))
            for each in batch.events
        )

    def commit(self) -> None:
        try:
            self._allow_checkpoints()
            self._write.execute("COMMIT")
        except FAILURES as error:
            raise explain(error, self.path) from error
        self.confirm()  # Or work would be acknowledged that the next runner here won't find.
        if self._is_news:
            self._bell.chime()

    def confirm(self) -> None:
        self._check_in_place(but="-shm")  # No commit is lost with the WAL's index.

    def _check_in_place(self, but: str | None = None) -> None:
        try:
            for file in self._placement.displaced():
                if file.removeprefix(self.name) != but:
                    raise self._displaced(file)
            if self._is_overwritten():
                raise JournalError(
                    f"{self.path} was written over while it was open, so its runner has stopped: "
                    "move its -wal, -shm and -inbox files away, and copy the file there again"
                )
        except OSError as error:
            raise explain(error, self.path) from error

    def _displaced(self, file: str) -> JournalError:
        if self._is_deleted():
            return JournalError(
                f"{self.path} was deleted or replaced while it was open, so its runner has "
                f"stopped. If the folder is still there, all its work is in {self._rescue}: rename "
                "that to go on with it"
            )
        return JournalError(
            f"{file} was moved or deleted while the journal was open, so its runner has stopped. "
            f"Nothing is lost: put {self.path} back if it was moved, and open it again"
        )

    def _is_deleted(self) -> bool:
        return not os.fstat(self._descriptor).st_nlink

    def commands(self) -> list[tuple[int, str]]:
        self._check_in_place()
        self._bell.quieten()
        if self._inbox is None and not beside(self.path, "inbox").exists():
            return []
        oldest = self._open_inbox().oldest()
        return [(self._first_number + number, command) for number, command in oldest]

    def commands_after(self, number: int) -> list[tuple[int, str]] | None:
        self._bell.quieten()
        if self._inbox is None or not self._inbox.is_in_place():
            return None
        later = self._inbox.oldest(number - self._first_number)
        return [(self._first_number + number, command) for number, command in later]

    def drop_commands(self, numbers: list[int]) -> None:
        if self._inbox is not None and self._inbox.is_in_place():
            self._inbox.drop([number - self._first_number for number in numbers])

    def release_space(self) -> bool:
        with explained(self.path):
            self._writer.pragma("incremental_vacuum", _PAGES_RELEASED_AT_ONCE)
            if self._writer.pragma("freelist_count"):
                return True
            self._checkpoint()
            self._compact_inbox(only_if_sparse=True)
            return False

    def wipe(self) -> bool:
        with explained(self.path):
            if not self._allow_checkpoints() or not _empty_wal(self._writer):
                return False
            # A client of an earlier release leaves old copies.
            return self._compact_inbox(only_if_sparse=False)

    def _compact_inbox(self, *, only_if_sparse: bool) -> bool:
        """Rewrite the inbox with just the commands that wait. False if a client is in the way."""
        if not (path := beside(self.path, "inbox")).exists():
            return True
        with turns.opening(path), closing(apsw.Connection(str(path))) as inbox:
            try:
                sqlite_file.set_up_writer(inbox)
                free, pages = inbox.pragma("freelist_count"), inbox.pragma("page_count")
                if only_if_sparse and not pages - free <= _PAGES_RELEASED_AT_ONCE <= free:
                    return True
                inbox.execute("VACUUM")
            except apsw.BusyError:
                return False
            return _empty_wal(inbox)

    def close(self) -> None:
        # If any of this fails, the WAL still has everything.
        with suppress(*FAILURES, JournalError), self._opened:
            if self._writer.in_transaction:
                self._writer.execute("ROLLBACK")
            try:
                self.confirm()
            except JournalError:
                if self._is_overwritten():  # Or its WAL would go into the other file.
                    self._writer.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
                else:
                    self._salvage()
                return
            self._checkpoint()  # This lets a copy of the one file be whole.
            if self._inbox is not None:
                self._open_inbox()  # Saves the commands of one that was deleted.

    def _salvage(self) -> None:
        """Put every commit into one file, by way of the descriptors that are still open."""
        if self._is_deleted():
            sqlite_file.create_private(self._rescue)
            self._writer.execute("VACUUM INTO ?", (str(self._rescue),))
        # Emptied, since the WAL would corrupt any other file that has taken this one's name.
        self._checkpoint(apsw.SQLITE_CHECKPOINT_TRUNCATE)


def _is_awaited(id: str) -> bool:
    return "/" not in id or "/@request." in id


def _empty_wal(connection: apsw.Connection) -> bool:
    """Move a WAL into its file and cut it to nothing, unless that would mean waiting."""
    connection.set_busy_timeout(0)
    try:
        connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
    except apsw.BusyError:
        return False
    finally:
        connection.set_busy_timeout(sqlite_file.BUSY_MS)
    return True


def _check_wal_is_its_own(path: Path) -> None:
    """Refuse a backup under the WAL of the journal that it replaced, which would corrupt it.

    A copy has no path in `place` until it has run, and its own WAL begins with that one change.
    """
    if not (wal := beside(path, "wal")).exists():
        return
    with closing(sqlite_file.connect_read_only(path, "immutable=1")) as connection:
        try:
            place_page = connection.execute(
                "SELECT rootpage FROM sqlite_schema, place WHERE name = 'place' AND path IS NULL"
            ).get
        except apsw.Error:
            return  # As in `_check_nothing_left_behind`.
    with wal.open("rb") as file:
        first_page = int.from_bytes(file.read(36)[32:])  # The first frame follows the header.
    if place_page and first_page not in (0, place_page):
        raise JournalError(
            f"{path} is a copy, and {wal} is left from the journal that had its name: move that "
            "away, with the -shm and -inbox files"
        )


def _check_nothing_left_behind(path: Path) -> None:
    """Refuse a file that was moved away from its last commits, whose work it would do again."""
    if beside(path, "wal").exists():
        return
    with closing(sqlite_file.connect_read_only(path, "immutable=1")) as connection:
        try:
            last = Path(str(connection.execute("SELECT path FROM place").get))
        except apsw.Error:
            return  # It is new, of format 1, or to be mended or refused by a proper open.
    if last == path or not last.is_absolute() or os.path.exists(last):
        return
    if os.path.exists(wal := beside(last, "wal")) and wal.stat().st_size:
        raise JournalError(
            f"{path} was moved from {last} without {wal}, which may have its last commits: move "
            f"that to {beside(path, 'wal')}"
        )
    rescued = sorted(glob.glob(glob.escape(str(beside(last, "rescued-"))) + "*[0-9]"))
    if rescued and str(path) not in rescued:
        raise JournalError(
            f"{path} was taken from {last} while that was open, and {rescued[-1]} has later "
            "commits: use that file, or delete it if it is of no use"
        )
