"""What other processes do with a journal in PostgreSQL: query it, and leave commands for it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import msgspec
import psycopg

from harness.extend import storable
from harness.journal import Move, NoJournal, Reader, check_format
from harness_ext.postgres import schema
from harness_ext.postgres.address import Server
from harness_ext.postgres.connection import DURABLE, Connection, Rows
from harness_ext.postgres.database import Database
from harness_ext.postgres.queries import POSTGRES

T = TypeVar("T")
# As JSON, since the tables of format 1 lack some of the columns.
_FIND = """SELECT id, coalesce(to_jsonb(j) -> 'format', '1'), to_jsonb(j) -> 'move'
    FROM harness.journals j WHERE name = {0}"""


class _Snapshot(NamedTuple):
    connection: Connection
    id: int
    format: int
    move: Any


class PostgresReader(Reader):
    """Holds no connection between snapshots. Each finds the journal that has the name then."""

    queries = POSTGRES

    def __init__(self, server: Server, journal: str) -> None:
        self.name = server.name_of(journal)
        self.journal = journal
        self._database = Database.shared(server)
        self._snapshots: dict[int, _Snapshot] = {}  # By thread.
        self._writes = False
        self._opened = ExitStack()
        self._opened.callback(self._database.close)

    @contextmanager
    def _try_snapshot(self, silence_seconds: float) -> Iterator[Connection]:
        database, thread = self._database, threading.get_ident()
        missing = NoJournal(f"there is no journal at {self.name}")
        with database.connection(silence_seconds, writes=self._writes) as connection:
            if not database.format and not schema.format_of(database, connection):
                raise missing
            with connection.one_moment(_FIND, self.journal) as found:
                if not found:
                    raise missing
                [(id, format, move)] = found
                self._snapshots[thread] = _Snapshot(
                    connection, id, check_format(self.name, format), move
                )
                try:
                    yield connection
                finally:
                    del self._snapshots[thread]

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with ExitStack() as held:
            if threading.get_ident() not in self._snapshots:
                database = self._database
                connection = database.persist(lambda s: held.enter_context(self._try_snapshot(s)))
                # The block can't be run again, so its one try gets all the time.
                connection.silence_seconds += database.server.patience_seconds
            yield

    def read(self, query: Callable[[], T], seconds: float | None = None) -> T:
        def attempt(silence_seconds: float) -> T:
            with self._try_snapshot(silence_seconds):
                return query()

        if threading.get_ident() in self._snapshots:
            return query()
        return self._database.persist(attempt, seconds)

    def _seen(self) -> _Snapshot:
        return self.read(lambda: self._snapshots[threading.get_ident()])

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> Rows:
        given = [storable(each) if isinstance(each, str) else each for each in parameters]
        return self._query(sql, given)

    def _query(self, sql: str, given: Sequence[Any]) -> Rows:
        def fetch() -> Rows:
            connection, id, _, _ = self._seen()
            try:
                return connection.rows(sql, id, *given)
            except psycopg.Error as error:
                raise self._database.explain(error, connection) from error

        return self.read(fetch)

    def stored_format(self) -> int:
        return self._seen().format

    def last_move(self) -> Move | None:
        move: Move | None = msgspec.convert(self._seen().move, Move | None)
        return move

    def reopen(self) -> Reader:
        return PostgresReader(self._database.server, self.journal)

    def pending_commands(self) -> list[str]:
        sql = "SELECT command FROM harness.commands WHERE journal = {0} ORDER BY number"
        return [command for (command,) in self.rows(sql)]

    def has_runner(self) -> bool:
        return bool(
            self.rows("SELECT FROM harness.journals WHERE id = {0} AND lease_until > now()")
        )

    def close(self) -> None:
        self._opened.close()


class PostgresInbox:
    """A journal's commands."""

    def __init__(self, server: Server, journal: str) -> None:
        self._journal = journal
        self._database = Database.shared(server)
        self._opened = ExitStack()
        self._opened.callback(self._database.close)

    def put(self, *commands: str, seconds: float | None = None) -> None:
        """Store commands durably, in one commit, and wake the journal's owner or else a worker."""
        sql = f"SELECT harness.put($1, command, $3) FROM {DURABLE}, unnest($2::text[]) command"
        given = (self._journal, list(commands), self._database.server.lease_seconds)
        # After a lost reply each is stored twice, and the runner knows the second by its uid.
        self._database.run(lambda connection: connection.call(sql, given), seconds)

    def pending(self) -> list[tuple[int, str]]:
        """The commands that no runner has dropped yet, oldest first."""
        sql = """SELECT number, command FROM harness.commands
            WHERE journal = (SELECT id FROM harness.journals WHERE name = {0}) ORDER BY number"""
        return self._database.read(sql, self._journal)

    def close(self) -> None:
        """Let go of the connections."""
        self._opened.close()
