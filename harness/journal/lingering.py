"""A read-only connection that stays open for a moment, since opening one costs more than a read."""

import threading
from pathlib import Path

import apsw

from harness.journal import sqlite_file, turns
from harness.journal.placement import Placement, identity
from harness.journal.sqlite_file import beside

# Its locks would make the next runner trust the WAL's index, even beside a restored file.
_SECONDS = 0.25


class Lingering:
    """One connection at most, to a journal that has a runner. Use it in `turns.without_forks`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Each runner hangs a bell of its own, and takes it down when it closes.
        self._files = [str(path), *(str(beside(path, end)) for end in ("wal", "shm", "bell"))]
        self._lock = threading.Lock()
        self._connection: apsw.Connection | None = None
        self._placement: Placement
        self._is_taken = False
        turns.close_when_in_the_way(self)

    def take(self) -> apsw.Connection | None:
        """The open connection, unless another thread has it or the files have been replaced."""
        if self._connection is not None and self._placement.displaced():
            self.close()
        with self._lock:
            if self._is_taken or self._connection is None:
                return None
            self._is_taken = True
            return self._connection

    def open(self) -> apsw.Connection | None:
        """Open a connection and take it, unless there is one or some file is missing."""
        with self._lock:
            if self._connection is not None:
                return None
            if not all((files := {file: identity(file) for file in self._files}).values()):
                return None
            self._placement = Placement(files)
            connection = sqlite_file.connect_read_only(self.path, "readonly_shm=1")
            self._connection, self._is_taken = connection, True
        (timer := threading.Timer(_SECONDS, self._expire, [connection])).daemon = True
        timer.name = "harness lingering"  # A virtual clock waits for threads of other names.
        timer.start()
        return connection

    def give_back(self, connection: apsw.Connection) -> None:
        """Return a connection. One that is still inside a transaction is closed."""
        with self._lock:
            if connection is self._connection:
                self._is_taken = False
                if not connection.in_transaction:
                    return
                self._connection = None
            connection.close(force=True)

    def _expire(self, connection: apsw.Connection) -> None:
        with turns.without_forks():
            if connection is self._connection:
                self.close()

    def close(self) -> None:
        """Close the connection, now or when it is given back."""
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is not None and not self._is_taken:
                connection.close(force=True)
