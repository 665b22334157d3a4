"""Queries one partition of a journal in PostgreSQL."""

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
from harness_ext.postgres.connection import Connection, Rows
from harness_ext.postgres.database import Database
from harness_ext.postgres.queries import POSTGRES, in_format_1

T = TypeVar("T")
_FIND_IN_FORMAT_1 = """SELECT ARRAY[id]::text, 1, 1, NULL, ARRAY[id, epoch, commits]::text
    FROM harness.journals WHERE name = {0}"""
_FIND = """SELECT ids::text, parts, format, move, ARRAY[id, epochs, changes]::text
    FROM harness.journals first, LATERAL (
        SELECT array_agg(id ORDER BY part) AS ids, sum(epoch) AS epochs, sum(commits) AS changes
        FROM harness.parts_of(first.id)
    ) parts WHERE name = {0}"""


class Snapshot(NamedTuple):
    """A journal at one moment, and the connection that sees it so."""

    connection: Connection
    ids: str
    """Those of its partitions' rows, as the text of an array."""
    of: int
    format: int
    move: Any
    revision: str


class PostgresReader(Reader):
    """Holds no connection between snapshots. Each finds the journal that has the name then."""

    queries = POSTGRES

    def __init__(self, server: Server, journal: str) -> None:
        self.name = server.name_of(journal)
        self.journal = journal
        self._database = Database.shared(server)
        self._snapshots: dict[int, Snapshot] = {}  # By thread.
        self._writes = False
        self._opened = ExitStack()
        self._opened.callback(self._database.close)

    @contextmanager
    def _try_snapshot(self, silence_seconds: float) -> Iterator[Connection]:
        database, thread = self._database, threading.get_ident()
        missing = NoJournal(f"there is no journal at {self.name}")
        with database.connection(silence_seconds, writes=self._writes) as connection:
            if not (tables := schema.format_of(database, connection)):
                raise missing
            find = _FIND_IN_FORMAT_1 if tables == 1 else _FIND
            with connection.one_moment(find, self.journal) as found:
                if not found:
                    raise missing
                self._check(seen := Snapshot(connection, *found[0]))
                check_format(self.name, seen.format)
                self._snapshots[thread] = seen
                try:
                    yield connection
                finally:
                    del self._snapshots[thread]

    def _check(self, seen: Snapshot) -> None:
        """Refuse a journal that isn't the one which was asked for."""

    def _aim(self, sql: str, seen: Snapshot) -> tuple[str, Any]:
        """A query as it is sent, and what its `{0}` stands for."""
        sql = in_format_1(sql) if seen.format == 1 else sql
        return sql, int(seen.ids[1:-1].split(",")[self.partition.number])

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

    def _seen(self) -> Snapshot:
        return self.read(lambda: self._snapshots[threading.get_ident()])

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> Rows:
        given = [storable(each) if isinstance(each, str) else each for each in parameters]
        return self._query(sql, given)

    def _query(self, sql: str, given: Sequence[Any]) -> Rows:
        def fetch() -> Rows:
            connection = (seen := self._seen()).connection
            try:
                return connection.rows(*self._aim(sql, seen), *given)
            except psycopg.Error as error:
                raise self._database.explain(error, connection) from error

        return self.read(fetch)

    def stored_format(self) -> int:
        return self._seen().format

    def last_move(self) -> Move | None:
        move: Move | None = msgspec.convert(self._seen().move, Move | None)
        return move

    def reopen(self) -> Reader:
        reader = PostgresReader(self._database.server, self.journal)
        reader.partition = self.partition
        return reader

    def pending_commands(self, holding: str = "") -> list[str]:
        sql = "SELECT number, command FROM harness.commands WHERE journal = {0}"
        rows = self.rows(sql + " AND strpos(command, {1}) > 0", (holding,))
        return [*dict.fromkeys(command for _, command in sorted(rows))]

    def has_runner(self) -> bool:
        return bool(
            self.rows("SELECT FROM harness.journals WHERE id = {0} AND lease_until > now()")
        )

    def close(self) -> None:
        self._opened.close()
