"""A process's connections to one database, which all its journals there share."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import psycopg

from harness import JournalError
from harness.journal import FORMAT
from harness_ext.postgres.address import Server
from harness_ext.postgres.leases import RETRY_SECONDS, Connection, Keeper

log = logging.getLogger("harness")
# A server's own defaults mustn't weaken a commit. Every query here has an index, and a plan that
# takes a table for small mustn't scan or sort all of it.
_SETTINGS = """
SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off';
SET default_transaction_isolation = 'read committed';
SET idle_in_transaction_session_timeout = '60s';
SET enable_seqscan = off;
SET enable_bitmapscan = off;
SET jit = off
"""
_HAS_SCHEMA = "SELECT FROM pg_tables WHERE schemaname = 'harness' AND tablename = 'format'"


class Unreachable(JournalError):
    """A connection broke or couldn't be made, so trying again may help."""


class Database:
    """A bounded pool of connections. Get one with `shared`, and `close` it once for each time."""

    _open: dict[tuple[Server, int], "Database"] = {}
    _lock = threading.RLock()

    def __init__(self, server: Server) -> None:
        self.server = server
        self._keeper: Keeper | None = None
        self._down_since: float | None = None
        self._reported: float | None = None  # The start of the last outage that was logged.
        self._reached = False
        self._has_schema = False
        self._users = 0
        self._pid = os.getpid()
        self._idle: list[Connection] = []
        self._slots = threading.Semaphore(server.connections)

    @classmethod
    def shared(cls, server: Server) -> "Database":
        """This process's pool for a server. It connects when it is first used."""
        with cls._lock:
            database = cls._open.setdefault((server, os.getpid()), cls(server))
            database._users += 1
            return database

    def close(self) -> None:
        """Close the connections, unless somebody else still uses them."""
        with self._lock:
            self._users -= 1
            if not self._users:
                self._open.pop((self.server, os.getpid()), None)
                self._discard_idle()
                if self._keeper:
                    self._keeper.close()

    @property
    def keeper(self) -> Keeper:
        """What renews the leases. Only a process that runs journals has one."""
        with self._lock:
            self._keeper = self._keeper or Keeper(self._connect, self.server.lease_seconds)
            return self._keeper

    def _discard_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        # After a fork they are the parent's, and closing one would end the parent's session.
        for connection in idle if self._pid == os.getpid() else ():
            connection.close()
        self._pid = os.getpid()

    def _connect(self) -> Connection:
        connection = psycopg.connect(
            self.server.conninfo, autocommit=True, cursor_factory=psycopg.RawCursor
        )
        connection.execute(_SETTINGS)
        self._reached = True
        return connection

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Borrow a connection. Errors come out as `JournalError`."""
        connection = None
        with self._slots:
            try:
                if self._pid != os.getpid():
                    self._discard_idle()
                with self._lock:
                    connection = self._idle.pop() if self._idle else None
                connection = connection or self._connect()
                yield connection
                self._down_since = None
            except (psycopg.Error, UnicodeError) as error:
                raise self.explain(error, connection) from error
            finally:
                if connection is not None:
                    self._take_back(connection)

    def explain(self, error: Exception, connection: Connection | None) -> JournalError:
        """An error from psycopg, in one line."""
        cause = " ".join(str(error).partition("\nCONTEXT:")[0].split())
        if connection is not None and not connection.closed:
            return JournalError(f"can't use {self.server.name}: {cause}")
        self._discard_idle()  # Whatever broke this one has most likely broken them.
        return Unreachable(f"can't reach {self.server.name}: {cause}")

    def _take_back(self, connection: Connection) -> None:
        with self._lock:
            idle = connection.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
            if idle and self._users:
                self._idle.append(connection)
            else:
                connection.close()

    def wait_or_raise(self, error: Unreachable) -> None:
        """Pause before another try, unless the server was never there or has been gone too long."""
        since = self._down_since = self._down_since or time.monotonic()
        waited = time.monotonic() - since
        if not self._reached or waited > self.server.patience_seconds:
            raise error
        if waited > 1 and self._reported != since:
            self._reported = since
            log.warning("waiting for up to %g s: %s", self.server.patience_seconds, error)
        time.sleep(RETRY_SECONDS)

    def run(
        self, sql: str, parameters: Sequence[Any] = (), *, prepare: bool = False
    ) -> list[tuple[Any, ...]]:
        """Run one statement. It must be safe to repeat: after a lost connection, it is."""
        while True:
            try:
                with self.connection() as connection:
                    cursor = connection.execute(sql, parameters, prepare=prepare)
                    return cursor.fetchall() if cursor.rownumber is not None else []
            except Unreachable as error:
                self.wait_or_raise(error)

    def has_schema(self) -> bool:
        """Whether the tables are there. Those of another format are refused."""
        if not self._has_schema and self.run(_HAS_SCHEMA):
            if (found := self.run("SELECT number FROM harness.format")) != [(FORMAT,)]:
                raise JournalError(
                    f"{self.server.name} has format {found and found[0][0]}, and this release "
                    f"reads format {FORMAT}: upgrade Harness"
                )
            self._has_schema = True
        return self._has_schema

    def find(self, journal: str) -> int | None:
        """A journal's id, if there is one of that name."""
        sql = "SELECT id FROM harness.journals WHERE name = $1"
        return rows[0][0] if self.has_schema() and (rows := self.run(sql, (journal,))) else None

    def create(self, journal: str) -> None:
        """Create a journal, unless it is there."""
        if self.find(journal) is None:
            self.create_schema()
            sql = "INSERT INTO harness.journals (name) VALUES ($1) ON CONFLICT DO NOTHING"
            self.run(sql, (journal,))

    def create_schema(self) -> None:
        """Create the tables, unless they are there."""
        if self.has_schema():
            return
        with self.connection() as connection, connection.transaction():
            if connection.info.parameter_status("server_encoding") != "UTF8":
                raise JournalError(f"{self.server.name} can't hold all text: use a UTF8 database")
            # Workers that start together all get here.
            connection.execute("SELECT pg_advisory_xact_lock(hashtext('harness'))")
            if connection.execute(_HAS_SCHEMA).rowcount:
                return
            if connection.execute("SELECT FROM pg_tables WHERE schemaname = 'harness'").rowcount:
                raise JournalError(
                    f"the schema `harness` in {self.server.name} is another program's: use a new "
                    "database"
                )
            if not connection.execute(
                "SELECT FROM pg_namespace WHERE nspname = 'harness'"
            ).rowcount:
                connection.execute("CREATE SCHEMA harness")
            connection.execute(files(__package__).joinpath("schema.sql").read_bytes())
