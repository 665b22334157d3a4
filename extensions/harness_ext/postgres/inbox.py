"""Leaves each command with the partition that is to apply it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from harness.journal import (
    FORMAT,
    decode_command,
    encode_command,
    is_scattered,
    partitions,
    places_of,
    starts_of,
)
from harness_ext.postgres import schema
from harness_ext.postgres.address import Place, Server
from harness_ext.postgres.connection import DURABLE, Connection
from harness_ext.postgres.database import Database
from harness_ext.postgres.long_texts import LongTexts
from harness_ext.postgres.queries import POSTGRES

_PUT_IN_FORMAT_1 = f"SELECT harness.put($1, command, $3) FROM {DURABLE}, unnest($2::text[]) command"
_PUT = "CALL harness.post($1, $2, $3, $4, $5, $6)"
# A journal is made in format 1. While it is empty and free, this keeps older workers from it.
_RESERVE = f"""UPDATE harness.journals j SET format = {FORMAT}
    WHERE name = {{0}} AND format < {FORMAT} AND owner IS NULL
        AND NOT EXISTS (SELECT FROM harness.tasks WHERE journal = j.id)"""
_IS_OLD = f"SELECT FROM harness.journals WHERE name = {{0}} AND format < {FORMAT}"
_PENDING = """SELECT number, command FROM harness.commands WHERE journal = (
    SELECT id FROM harness.journals WHERE name = {0}) ORDER BY number"""
_PENDING_IN_PART = """SELECT number, command FROM harness.commands WHERE journal = (
    SELECT id FROM harness.parts_of((SELECT id FROM harness.journals WHERE name = {0}))
    WHERE part = {1}) ORDER BY number"""
_EXISTS = POSTGRES.record.replace(
    "{0}",
    """(SELECT id FROM harness.parts_of((SELECT id FROM harness.journals WHERE name = {0}))
    WHERE part = harness.slot({1}) % parts)""",
)


class PostgresInbox:
    """A journal's commands. This makes the journal if there is none."""

    def __init__(self, server: Server, place: Place) -> None:
        self._place, self._is_migrated = place, False
        with ExitStack() as on_failure:
            self._database = Database.shared(server)
            on_failure.callback(self._database.close)
            schema.prepare(self._database, migrate=False)
            self._count = schema.create_journal(self._database, place)
            self._opened = on_failure.pop_all()

    def awaits_migration(self, seconds: float | None = None) -> bool:
        """Whether a worker of an older format can have the journal."""

        def is_migrated(connection: Connection) -> bool:
            if schema.format_of(self._database, connection) < FORMAT:
                return False
            connection.rows(_RESERVE, self._place.journal)
            return not connection.rows(_IS_OLD, self._place.journal)

        self._is_migrated = self._is_migrated or self._database.run(is_migrated, seconds)
        return not self._is_migrated

    def put(self, *commands: str, seconds: float | None = None) -> dict[int, str] | None:
        """Store commands durably, in one commit, and wake their owners or else a worker."""
        # After a lost reply each is stored twice, and the runner knows the second by its uid.
        while True:
            count, lasts = self._database.run(lambda each: self._try(each, commands), seconds)
            if count == self._count:
                return lasts if count > 1 else None
            # It has been deleted, or the count has been raised, and nothing was stored.
            self._count = count or schema.create_journal(self._database, self._place)

    def _try(self, connection: Connection, commands: Iterable[str]) -> tuple[int, dict[int, str]]:
        journal, lease_seconds = self._place.journal, self._database.server.lease_seconds
        if schema.format_of(self._database, connection) == 1:
            connection.call(_PUT_IN_FORMAT_1, (journal, list(commands), lease_seconds))
            return 1, {}
        routed = [*route(connection, journal, self._count, commands)]
        long = LongTexts()
        letters = msgspec.json.encode([(number, long.fold(text)) for number, text, _ in routed])
        given = journal, self._count, letters.decode(), lease_seconds, long.joined()
        [(count,)] = connection.call(_PUT, (*given, connection.calls_alone))
        return count, {number: uid for number, _, uid in routed if uid}

    def pending(self) -> list[tuple[int, str]]:
        """The commands that one partition's runner hasn't dropped yet, oldest first."""
        sql = _PENDING_IN_PART if self._place.number else _PENDING
        return self._database.read(sql, self._place.journal, self._place.number)

    def close(self) -> None:
        """Let go of the connections."""
        self._opened.close()


def route(
    connection: Connection, journal: str, count: int, commands: Iterable[str]
) -> Iterator[tuple[int, str, str]]:
    """A partition's number and a command for it, with the `uid` of one that is for it alone."""

    def letter(command: Any, text: str) -> tuple[int, str, str]:
        ids = places_of(command)
        found = [id for id in ids if len(ids) > 1 and connection.rows(_EXISTS, journal, id)]
        if len(found) > 1:
            text = encode_command(msgspec.structs.replace(command, twofold=True))
        return partitions.slot_of((found or ids)[-1]) % count, text, command.uid

    for text in commands:
        command = None
        with suppress(msgspec.DecodeError, RecursionError):  # A runner drops it, and says so.
            command = decode_command(text) if count > 1 else None
        if command is None:
            yield 0, text, ""
        elif is_scattered(command):
            for start in starts_of(command):
                yield letter(start, encode_command(start))
        elif places_of(command):
            yield letter(command, text)
        else:
            yield from ((number, text, "") for number in range(count))
