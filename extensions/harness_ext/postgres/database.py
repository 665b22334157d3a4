"""A process's connections to one database, which all its journals there share."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg

from harness import JournalError
from harness_ext.postgres.address import Server
from harness_ext.postgres.connection import Connection, Rows
from harness_ext.postgres.leases import RETRY_SECONDS, Keeper

T = TypeVar("T")
log = logging.getLogger("harness")
_SILENCE_SECONDS_MIN = 1  # Even a caller with no time to spare gets one fair try.
_SILENCE_SECONDS_AT_FIRST = 5
# The starts of SQLSTATEs that another try may not get: a broken connection, a clash between
# transactions, a cancelled statement, a lock that wasn't free, and the two refusals of a standby.
_PASSING = "08", "40", "57", "55P03", "25006", "0A000"


class Unreachable(JournalError):
    """A connection broke, stalled or couldn't be made, so trying again may help."""


class Database:
    """A bounded pool of connections. Get one with `shared`, and `close` it once for each time."""

    _open: dict[Server, "Database"] = {}
    _reached: set[str] = set()
    _lock = threading.RLock()

    def __init__(self, server: Server) -> None:
        self.server = server
        self.format = 0
        """The latest format that its tables were seen to have."""
        self._users = 0
        self._warned_at = -math.inf
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._keeper: Keeper | None = None
        self._idle: list[Connection] = []
        self._slots = threading.Semaphore(self.server.connections)

    @classmethod
    def shared(cls, server: Server) -> "Database":
        """This process's pool for a server. It connects when it is first used."""
        with cls._lock:
            database = cls._open.get(server) or cls._open.setdefault(server, cls(server))
            database._users += 1
            return database

    @classmethod
    def _leave_all_to_parent(cls) -> None:
        # Closing a connection in a forked child would end the parent's session.
        cls._lock = threading.RLock()
        for database in cls._open.values():
            _inherited.extend(database._idle)
            database._start_afresh()

    def close(self) -> None:
        """Close the connections, unless somebody else still uses them."""
        with self._lock:
            self._users -= 1
            if not self._users:
                del self._open[self.server]
                self.discard_idle()
                if self._keeper:
                    self._keeper.close()

    @property
    def keeper(self) -> Keeper:
        """What renews the leases. Only a process that runs journals has one."""
        with self._lock:
            self._keeper = self._keeper or Keeper(self.server)
            return self._keeper

    def discard_idle(self) -> None:
        """Close the connections that aren't in use."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _take_idle(self, writes: bool) -> Connection | None:
        with self._lock:
            while self._idle:
                if (connection := self._idle.pop()).will_do(writes=writes):
                    return connection
                connection.close()
        return None

    @contextmanager
    def connection(self, silence_seconds: float, *, writes: bool = True) -> Iterator[Connection]:
        """Borrow a connection for one try. Errors come out as `JournalError`."""
        connection, slots = None, self._slots
        if not slots.acquire(timeout=silence_seconds):
            raise Unreachable(f"can't reach {self.server.name}: all its `connections` are busy")
        try:
            if (connection := self._take_idle(writes)) is None:
                conninfo = self.server.conninfo
                connection = Connection.open(conninfo, writes=writes, seconds=silence_seconds)
                self._reached.add(conninfo)
            connection.silence_seconds = silence_seconds
            yield connection
        except (psycopg.Error, UnicodeError) as error:
            explained = self.explain(error, connection)
            if connection is not None and isinstance(explained, Unreachable):
                connection.close()  # It may lead to a server that is no longer the primary.
            raise explained from error
        finally:
            if connection is not None:
                self._take_back(connection)
            slots.release()

    def explain(self, error: Exception, connection: Connection | None) -> JournalError:
        """An error from psycopg, in one line."""
        cause = " ".join(str(error).partition("\nCONTEXT:")[0].split())
        passing = (getattr(error, "sqlstate", None) or "").startswith(_PASSING)
        if connection is not None and not connection.closed and not passing:
            return JournalError(f"can't use {self.server.name}: {cause}")
        self.discard_idle()  # Whatever broke this one has most likely broken them.
        return Unreachable(f"can't reach {self.server.name}: {cause}")

    def _take_back(self, connection: Connection) -> None:
        with self._lock:
            idle = connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
            if idle and self._users:
                self._idle.append(connection)
            else:
                connection.close()

    @property
    def first_silence_seconds(self) -> float:
        """How long a first try waits for an answer."""
        return max(_SILENCE_SECONDS_MIN, min(self.server.lease_seconds, _SILENCE_SECONDS_AT_FIRST))

    def persist(
        self, attempt: Callable[[float], T], seconds: float | None = None, wanted: float = math.inf
    ) -> T:
        """Call `attempt(silence_seconds)` until it gets through, so it must be safe to repeat.

        This raises after `patience`, or `TimeoutError` after `seconds` if that comes first.
        A pooled connection may have died in silence. So the first try gets half of `seconds`, or
        of the time in which an answer is `wanted`, and a second is sure to follow it.
        """
        patience, silence = self.server.patience_seconds, self.first_silence_seconds
        limit = patience if seconds is None else min(seconds, patience)
        half = max(_SILENCE_SECONDS_MIN, wanted if seconds is None else seconds) / 2
        began = time.monotonic()
        if self._idle and half < min(silence, max(_SILENCE_SECONDS_MIN, limit)):
            with suppress(Unreachable):
                return attempt(half)
        waited = time.monotonic() - began
        while True:
            try:
                return attempt(max(_SILENCE_SECONDS_MIN, min(silence, limit - waited)))
            except Unreachable as error:
                before, waited = waited, time.monotonic() - began
                if self.server.conninfo not in self._reached:
                    raise
                if waited >= limit:
                    if limit < patience:
                        raise TimeoutError(str(error)) from error
                    raise
                if waited - before >= silence:
                    silence *= 2  # It may be a slow statement, and no fault of the network.
                if waited > 1 and time.monotonic() - self._warned_at > patience:
                    self._warned_at = time.monotonic()
                    log.warning("waiting for up to %g s: %s", patience, error)
                time.sleep(RETRY_SECONDS)

    def run(
        self,
        work: Callable[[Connection], T],
        seconds: float | None = None,
        *,
        writes: bool = True,
        wanted: float = math.inf,
    ) -> T:
        """`persist` with a connection for each try."""

        def attempt(silence_seconds: float) -> T:
            with self.connection(silence_seconds, writes=writes) as connection:
                return work(connection)

        return self.persist(attempt, seconds, wanted)

    def read(self, sql: str, *values: Any) -> Rows:
        """`run` one query on the primary."""
        return self.run(lambda connection: connection.read(sql, *values))

    def write(self, sql: str, *values: Any, seconds: float | None = None) -> Rows:
        """`run` one change that is safe to repeat."""
        return self.run(lambda connection: connection.write(sql, *values), seconds)


_inherited: list[Connection] = []
os.register_at_fork(after_in_child=Database._leave_all_to_parent)
