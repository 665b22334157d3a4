"""What other processes do with a journal in PostgreSQL: query it, and leave commands for it."""

import functools
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psycopg

from harness.extend import storable
from harness.journal import Reader, Record
from harness_ext.postgres.address import Server
from harness_ext.postgres.database import Database, Unreachable
from harness_ext.postgres.leases import Connection

_TABLES = ", ".join(
    f"{table} AS NOT MATERIALIZED (SELECT * FROM harness.{table} WHERE journal = $1)"
    for table in ("tasks", "events", "signals")
)

# OFFSET keeps it one look-up for each id, and not a join over the whole journal.
_BY_IDS = """
SELECT id, record FROM unnest($2::text[]) given, LATERAL (
    SELECT id, record FROM harness.tasks WHERE journal = $1 AND id = given
        AND harness.head(id) = harness.head(given) AND hashtext(id) = hashtext(given) OFFSET 0
) found
"""


@functools.lru_cache(maxsize=256)
def translate(sql: str) -> str:
    """A query of `Reader` for the journal `$1`, with the redundant tests that reach the indexes."""
    numbers = itertools.count(2)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    sql = re.sub(r"\b(id|stream|key) = (\$\d+)", r"\g<0> AND hashtext(\1) = hashtext(\2)", sql)
    sql = re.sub(
        r"\b(id|stream|task) (?:=|([<>])=?) (\$\d+)",
        r"\g<0> AND harness.head(\1) \2= harness.head(\3)",
        sql,
    )
    return f"WITH {_TABLES} " + re.sub(r"ORDER BY id\b", "ORDER BY harness.head(id), id", sql)


class PostgresReader(Reader):
    """Holds no connection between queries, except inside a snapshot."""

    def __init__(self, server: Server, journal: str, id: int) -> None:
        self.name = server.name_of(journal)
        self.journal = journal
        self.id = id
        self._database = Database.shared(server)
        self._thread = threading.local()
        self._opened = ExitStack()
        self._opened.callback(self._database.close)

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        given = [storable(each) if isinstance(each, str) else each for each in parameters]
        return self._query(translate(sql), (self.id, *given))

    def _query(self, sql: str, parameters: Sequence[Any]) -> list[tuple[Any, ...]]:
        connection: Connection | None = getattr(self._thread, "snapshot", None)
        if connection is None:
            return self._database.run(sql, parameters)
        try:
            return connection.execute(sql, parameters, prepare=False).fetchall()
        except psycopg.Error as error:
            raise self._database.explain(error, connection) from error

    def records_by_id(self, ids: Sequence[str]) -> dict[str, Record]:
        rows = self._query(_BY_IDS, (self.id, list(ids))) if ids else []
        return {id: self._decode(data) for id, data in rows}

    def reopen(self) -> Reader:
        return PostgresReader(self._database.server, self.journal, self.id)

    def pending_commands(self) -> list[str]:
        sql = "SELECT command FROM harness.commands WHERE journal = $1 ORDER BY number"
        return [command for (command,) in self._query(sql, (self.id,))]

    def has_runner(self) -> bool:
        sql = "SELECT FROM harness.journals WHERE id = $1 AND lease_until > now()"
        return bool(self._query(sql, (self.id,)))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with ExitStack() as held:
            while not getattr(self._thread, "snapshot", None):
                try:
                    with ExitStack() as attempt:
                        connection = attempt.enter_context(self._database.connection())
                        attempt.enter_context(connection.transaction())
                        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                        held.push(attempt.pop_all())
                except Unreachable as error:
                    self._database.wait_or_raise(error)
                else:
                    self._thread.snapshot = connection
                    held.callback(delattr, self._thread, "snapshot")
            yield

    def close(self) -> None:
        self._opened.close()


class PostgresInbox:
    """A journal's commands."""

    def __init__(self, server: Server, journal: str) -> None:
        self._journal = journal
        self._database = Database.shared(server)
        self._opened = ExitStack()
        self._opened.callback(self._database.close)

    def put(self, command: str) -> None:
        """Store a command durably, and wake the journal's owner or else a worker."""
        # After a lost reply it is stored twice, and the runner knows the second by its uid.
        given = (self._journal, command, self._database.server.lease_seconds)
        self._database.run("SELECT harness.put($1, $2, $3)", given)

    def pending(self) -> list[tuple[int, str]]:
        """The commands that no runner has dropped yet, oldest first."""
        sql = """SELECT number, command FROM harness.commands
            WHERE journal = (SELECT id FROM harness.journals WHERE name = $1) ORDER BY number"""
        return self._database.run(sql, (self._journal,))

    def close(self) -> None:
        """Let go of the connections."""
        self._opened.close()
