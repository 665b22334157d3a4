"""Commands from other processes, in a file of their own so that no client holds up the runner."""

import fcntl
import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import apsw
import msgspec

from harness.journal import bell, locking, sqlite_file, turns
from harness.journal.formats import FORMAT
from harness.journal.placement import Placement, identity
from harness.journal.sqlite_file import beside, explained
from harness.journal.sqlite_reader import SqliteReader
from harness.journal.store import Store

_PENDING = "SELECT number, command FROM commands WHERE number > ? ORDER BY number"
_BEFORE_ALL = -(2**62)
_DROP = "DELETE FROM commands WHERE number IN (SELECT value FROM json_each(?))"
_PUT = "INSERT INTO commands (command) VALUES "


class SqliteInbox:
    """The `-inbox` database beside a journal."""

    def __init__(self, journal: Path) -> None:
        self._journal, self._bell = journal, str(beside(journal, "bell"))
        self._path = beside(journal, "inbox")
        self._format: int | None = None
        sqlite_file.check_place(journal)
        self._open()

    def _open(self) -> None:
        with explained(self._path), turns.opening(self._path), ExitStack() as opened:
            if _needs_making(self._path):
                _make(self._path, like=self._journal)
            main = identity(self._path)
            connection = opened.enter_context(closing(apsw.Connection(str(self._path))))
            sqlite_file.set_up_writer(connection)
            connection.set_busy_handler(sqlite_file.retry_soon)
            sqlite_file.use_wal(connection, "full")
            connection.execute(
                "CREATE TABLE IF NOT EXISTS commands "
                "(number INTEGER PRIMARY KEY AUTOINCREMENT, command TEXT NOT NULL)"
            )
            self._connection = connection
            others = {file: identity(file) for file in (f"{self._path}-wal", f"{self._path}-shm")}
            self._placement = Placement({str(self._path): main, **others})
            opened.pop_all()

    def is_in_place(self) -> bool:
        """Whether the files that this has open are still the ones that others would open."""
        with explained(self._path):
            return not self._placement.displaced()

    def awaits_migration(self, seconds: float | None = None) -> bool:
        """Whether the journal has an older format. One that isn't there yet has none."""
        if self._format != FORMAT:
            with SqliteReader(self._journal, missing_ok=True) as reader:
                self._format = reader.poll(lambda reader: reader.stored_format())
        return self._format not in (None, FORMAT)

    def put(self, *commands: str, seconds: float | None = None) -> None:
        """Store commands durably, in one commit, and wake the runner if there is one."""
        stored = False
        # If one ends up in two inboxes, the runner knows the second by its uid.
        while not (in_place := self.is_in_place()) or not stored:
            if not in_place:
                self.reopen()
            with explained(self._path):
                # One statement, since after each this thread has to win the interpreter back.
                self._connection.execute(_PUT + ", ".join(["(?)"] * len(commands)), commands)
            stored = True
        bell.ring(self._bell)

    def reopen(self) -> None:
        """Turn to the inbox that is in place now."""
        # Its checkpoint would write into a file that others may be using with another WAL.
        with suppress(apsw.ConnectionClosedError):
            self._connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        self.close()
        self._open()

    def put_first(self, commands: Sequence[str]) -> None:
        """Store commands ahead of all that wait."""
        sql = "INSERT INTO commands SELECT min(0, coalesce(min(number), 0)) - 1, ? FROM commands"
        with explained(self._path), self._connection:
            self._connection.executemany(sql, [(command,) for command in reversed(commands)])

    def pending(self) -> list[tuple[int, str]]:
        """All the commands, oldest first."""
        with explained(self._path):
            return list(self._connection.execute(_PENDING, (_BEFORE_ALL,)))

    def oldest(self, after: int = _BEFORE_ALL) -> list[tuple[int, str]]:
        """As many commands as a runner takes at once."""
        found, size = [], 0
        with explained(self._path), closing(self._connection.execute(_PENDING, (after,))) as rows:
            for number, command in rows:
                found.append((number, command := str(command)))
                size += len(command)
                if len(found) == Store.COMMANDS_AT_ONCE or size >= Store.COMMAND_BYTES_AT_ONCE:
                    break
        return found

    def drop(self, numbers: list[int]) -> None:
        """Remove commands that have their replies."""
        with explained(self._path):
            # One that a power cut brings back is known by its reply, so no client waits for a sync.
            self._connection.execute("PRAGMA synchronous = normal")
            try:
                self._connection.execute(_DROP, (msgspec.json.encode(numbers).decode(),))
            finally:
                self._connection.execute("PRAGMA synchronous = full")

    def seal(self, moved_to: str) -> None:
        """Refuse every later command, also from clients that have the inbox open."""
        why = apsw.format_sql_value(f"its journal was moved to {moved_to}: send commands there")
        with explained(self._path):
            self._connection.execute(
                "CREATE TRIGGER IF NOT EXISTS moved BEFORE INSERT ON commands "
                f"BEGIN SELECT RAISE(ABORT, {why}); END"
            )

    def unseal(self) -> None:
        """Take over an inbox that a moved journal left. Its commands went with that journal."""
        with explained(self._path):
            if self._connection.execute("SELECT 1 FROM sqlite_schema WHERE name = 'moved'").get:
                with self._connection:
                    self._connection.execute("DROP TRIGGER moved; DELETE FROM commands")

    def close(self) -> None:
        """Let go of the file."""
        self._connection.close(force=True)


def _needs_making(path: Path) -> bool:
    # SQLite makes the WAL ahead of its index, so an index alone is that of a deleted WAL.
    return not path.exists() or (beside(path, "shm").exists() and not beside(path, "wal").exists())


def _make(path: Path, like: Path) -> None:
    """Make an inbox, clear of what is left of a deleted one that others may still have open."""
    new = beside(path, "new")
    with locking.opened(new, os.O_RDONLY | os.O_CREAT) as descriptor:
        # An inbox that `sudo harness send` left to root alone would stop the runner.
        with suppress(FileNotFoundError, PermissionError):
            model = like.stat()
            os.fchmod(descriptor, stat.S_IMODE(model.st_mode))
            os.fchown(descriptor, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Of clients that race, the others find it made.
        if _needs_making(path):
            beside(path, "shm").unlink(missing_ok=True)
        if not path.exists():
            beside(path, "wal").unlink(missing_ok=True)
            new.rename(path)
        new.unlink(missing_ok=True)
