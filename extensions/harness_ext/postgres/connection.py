"""One connection, on which no wait is endless and nothing depends on the session.

A pooler in transaction mode gives each transaction another session. So settings are made in the
transaction that needs them, in the same message as its statement.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Self, TypeVar

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict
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
_PROBE = """SELECT pg_backend_pid(), current_setting('transaction_read_only') = 'off',
    pg_is_in_recovery(), current_setting('transaction_isolation') = 'read committed'"""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """In the SQL that its methods take, `{0}`, `{1}` and so on stand for the values given."""

    silence_seconds = 5.0
    """How long it waits with no byte coming or going, before it closes and raises."""

    is_pooled = False
    """Whether a pooler stands in between. It gives a client a made-up process id."""
    takes_writes = _is_standby = _reads_committed = _is_chosen = False
    _given = ""
    _primaries: ClassVar[dict[str, object]] = {}
    """For each `conninfo`, the host that last took writes."""

    @classmethod
    def open(cls, conninfo: str, *, writes: bool, seconds: float) -> Self:
        """Connect to the host that takes writes, or failing that to one that a reader can use.

        Each is asked, since what a pooler tells libpq about its server may be long out of date.
        """
        hosts, errors = conninfo_attempts(given := conninfo_to_dict(conninfo)), list[str]()
        is_chosen, spare = "target_session_attrs" in given, None
        # A machine that has vanished would cost each new connection a timeout.
        hosts.sort(key=lambda host: not is_chosen and host != cls._primaries.get(conninfo))
        for host in hosts:
            try:
                connection = cls._open_at(host, seconds)
            except psycopg.Error as error:
                errors.append(str(error))
                continue
            connection._given, connection._is_chosen = conninfo, is_chosen
            if connection.takes_writes or is_chosen:
                cls._primaries[conninfo] = host
                if spare is not None:
                    spare.close()
                return connection
            errors.append(f"the server at {connection.info.host} is read-only")
            if spare is None and connection.will_do(writes=writes):
                spare = connection
            else:
                connection.close()
        if spare is None:
            raise psycopg.OperationalError("; ".join(errors))
        return spare

    @classmethod
    def _open_at(cls, host: dict[str, Any], seconds: float) -> Self:
        options = {"connect_timeout": max(2, min(5, round(seconds))), **host}  # 2 is the least.
        self = cls.connect(
            **options, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        )
        try:
            self.silence_seconds = seconds
            [(pid, self.takes_writes, self._is_standby, self._reads_committed)] = self.rows(_PROBE)
            self.is_pooled = pid != self.info.backend_pid
            if not self.is_pooled and not self._reads_committed:
                self.rows("SET default_transaction_isolation = 'read committed'")
                self._reads_committed = True
        except BaseException:
            self.close()
            raise
        return self

    def will_do(self, *, writes: bool) -> bool:
        """A standby may lag, so it is only for a reader that has never seen the primary."""
        if self.takes_writes or self._is_chosen:
            return True
        return not writes and not (self._is_standby and self._given in self._primaries)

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

    @property
    def calls_alone(self) -> bool:
        """Whether `call` needs no transaction around its statement."""
        return self._reads_committed

    def call(self, sql: str, given: Sequence[Any]) -> Rows:
        """Run a statement whose values, `$1` and so on, are too long or private for its text."""
        if not self._reads_committed and self.info.transaction_status == pq.TransactionStatus.IDLE:
            # A function must see what was committed while it waited for a lock.
            idle = f"SET LOCAL idle_in_transaction_session_timeout = {self._silence_ms}"
            self.rows(f"BEGIN ISOLATION LEVEL READ COMMITTED; {idle}")
            rows = self.call(sql, given)
            self.execute("COMMIT")
            return rows
        self.prepare_threshold = None if self.is_pooled else 0
        try:
            return self.execute(sql, given).fetchall()
        finally:
            self.prepare_threshold = None

    @property
    def _silence_ms(self) -> int:
        return min(round(self.silence_seconds * 1000), 2**31 - 1)

    @property
    def _settings(self) -> str:
        # A session that waits for a lock doesn't notice a hang-up, so each try would leave one.
        return f"{_PLANS}; SET LOCAL lock_timeout = {self._silence_ms}"

    def read(self, sql: str, *values: Any) -> Rows:
        """Make one query on the primary, as a transaction of its own."""
        return self.rows(f"SET TRANSACTION {_ON_PRIMARY}; {self._settings}; {sql}", *values)

    def write(self, sql: str, *values: Any) -> Rows:
        """Make one change, as a durable transaction of its own."""
        return self.read(f"SELECT {DURABLE}; {sql}", *values)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A durable transaction of several messages. Its locks don't outlast a frozen client."""
        self.rows(f"BEGIN {_ON_PRIMARY}; {self._settings}; {_NOT_FOR_EVER}; SELECT {DURABLE}")
        yield
        self.execute("COMMIT")  # After an error, the pool closes the connection instead.

    @contextmanager
    def one_moment(self, sql: str, *values: Any) -> Iterator[Rows]:
        """A transaction that sees no later commit, and the rows of its first query."""
        rows = self.rows(f"BEGIN {_ONE_MOMENT}; {self._settings}; {_NOT_FOR_EVER}; {sql}", *values)
        try:
            yield rows
        finally:
            with suppress(psycopg.Error):  # What was read is right all the same.
                self.execute("ROLLBACK")
