"""One connection, on which no wait is endless and nothing depends on the session.

A pooler in transaction mode gives each transaction another session. So settings are made in the
transaction that needs them, in the same message as its statement.
"""

import functools
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import SQL

T = TypeVar("T")
Rows = list[tuple[Any, ...]]
# A server's own default mustn't weaken a commit, and one that asks for more is kept.
DURABLE = """set_config('synchronous_commit',
    replace(current_setting('synchronous_commit'), 'off', 'on'), true)"""
# Every query here has an index, and a plan that takes a table for small mustn't scan all of it.
_PLANS = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off"
# A standby refuses READ WRITE, so an owner never acts on a stale read.
_ON_PRIMARY = "ISOLATION LEVEL READ COMMITTED, READ WRITE"
_ONE_MOMENT = "ISOLATION LEVEL REPEATABLE READ, READ ONLY"
_NOT_FOR_EVER = "SET LOCAL idle_in_transaction_session_timeout = '60s'"


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """In the SQL that its methods take, `{0}`, `{1}` and so on stand for the values given."""

    silence_seconds = 5.0
    """How long it waits with no byte coming or going, before it closes and raises."""

    @classmethod
    def open(cls, conninfo: str, *, writes: bool, seconds: float) -> Self:
        """Connect to the first of the hosts that is the primary, or to any if it is for reading."""
        options: dict[str, Any] = {
            "target_session_attrs": "read-write",
            "connect_timeout": max(2, min(5, round(seconds))),  # For each host. 2 is the least.
            **(given := conninfo_to_dict(conninfo)),
            "autocommit": True,
            "prepare_threshold": None,
            "cursor_factory": psycopg.RawCursor,
        }
        try:
            return cls.connect(**options)
        except psycopg.OperationalError as error:
            silent = isinstance(error, psycopg.errors.ConnectionTimeout)
            one_host = "," not in str(given.get("host"))
            if writes or "target_session_attrs" in given or (silent and one_host):
                raise
            options["target_session_attrs"] = "any"
            return cls.connect(**options)

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        """Where psycopg does all its waiting."""
        return super().wait(self._until_silent(gen), *args, **kwargs)

    def _until_silent(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        # TCP's own timeouts don't notice a proxy or a server that is up and passes nothing.
        heard_at, ready = time.monotonic(), None
        while True:
            try:
                wanted = steps.send(ready)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            # Ten times a second, psycopg says that nothing is ready.
            if ready := (yield wanted):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > self.silence_seconds:
                self.close()
                raise psycopg.OperationalError(f"no answer in {self.silence_seconds:.3g} s")

    def rows(self, sql: str, *values: Any) -> Rows:
        """Send one or more statements as one message, and give the rows of the last."""
        cursor = self.execute(SQL(sql).format(*values))
        cursor.set_result(-1)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def call(self, sql: str, given: Sequence[Any]) -> Rows:
        """Run a statement whose values, `$1` and so on, are too long or private for its text."""
        self.prepare_threshold = None if self.is_pooled else 0
        try:
            return self.execute(sql, given).fetchall()
        finally:
            self.prepare_threshold = None

    def read(self, sql: str, *values: Any) -> Rows:
        """Make one query on the primary, as a transaction of its own."""
        return self.rows(f"SET TRANSACTION {_ON_PRIMARY}; {_PLANS}; {sql}", *values)

    def write(self, sql: str, *values: Any) -> Rows:
        """Make one change, as a durable transaction of its own."""
        return self.read(f"SELECT {DURABLE}; {sql}", *values)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A durable transaction of several messages. Its locks don't outlast a frozen client."""
        self.rows(f"BEGIN {_ON_PRIMARY}; {_PLANS}; {_NOT_FOR_EVER}; SELECT {DURABLE}")
        yield
        self.execute("COMMIT")  # After an error, the pool closes the connection instead.

    @contextmanager
    def one_moment(self, sql: str, *values: Any) -> Iterator[Rows]:
        """A transaction that sees no later commit, and the rows of its first query."""
        rows = self.rows(f"BEGIN {_ONE_MOMENT}; {_PLANS}; {_NOT_FOR_EVER}; {sql}", *values)
        try:
            yield rows
        finally:
            with suppress(psycopg.Error):  # What was read is right all the same.
                self.execute("ROLLBACK")

    @functools.cached_property
    def is_pooled(self) -> bool:
        """Whether a pooler stands in between. It gives a client a made-up process id."""
        return self.rows("SELECT pg_backend_pid()") != [(self.info.backend_pid,)]
