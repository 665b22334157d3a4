"""Writes a new journal in one transaction, so that nobody finds a part of it."""

from collections.abc import Iterable

import msgspec

from harness import JournalError
from harness.journal import FORMAT, Apart, Batch, Move
from harness_ext.postgres import commits, dividing
from harness_ext.postgres.address import Place
from harness_ext.postgres.connection import Connection

# A journal that only has commands can be filled. The new epoch fences off a former owner.
_BEGIN = f"""
INSERT INTO harness.journals (name) VALUES ({{0}}) ON CONFLICT DO NOTHING;
SELECT harness.close_inbox(id) FROM harness.journals WHERE name = {{0}};
UPDATE harness.journals j SET epoch = epoch + 1, commits = 0, owner = NULL, format = {FORMAT}
WHERE id = ANY (ARRAY(
        SELECT id FROM harness.parts_of((SELECT id FROM harness.journals WHERE name = {{0}}))))
    AND move IS NULL AND (owner IS NULL OR lease_until <= now())
    AND NOT EXISTS (SELECT FROM harness.events WHERE journal = j.id)
    AND NOT EXISTS (SELECT FROM harness.tasks WHERE journal = j.id)
RETURNING part, id, epoch, parts
"""
_COMMAND = "INSERT INTO harness.commands (journal, command) VALUES ($1, $2)"
_PUBLISH = """UPDATE harness.journals SET move = {2} WHERE id = {0};
    SELECT harness.release({0}, {1}, 0, 0, false); COMMIT AND CHAIN"""


class PostgresDraft:
    """A new journal, on a connection that is inside `Connection.writing`."""

    def __init__(self, connection: Connection, place: Place, name: str) -> None:
        self._connection, self._journal = connection, place.journal
        rows = sorted(connection.rows(_BEGIN, place.journal))
        if not rows or len(rows) < rows[0][3]:
            raise JournalError(f"{name} is not empty, or is open: copy to a new name")
        _, self._id, self._epoch, stored = rows[0]
        if stored > 1:
            place.check_count(name, stored)
        self._count = place.count or stored
        self._parts = 0

    def add(self, batch: Batch) -> None:
        """Add records, events and signals."""
        for part in commits.split(batch, Apart()):
            self._parts += 1
            commits.send(self._connection, part, self._id, self._epoch, self._parts, 0, True)

    def publish(self, commands: Iterable[str], move: Move | None) -> None:
        """Make all of it durable and visible in one step."""
        with self._connection.cursor() as cursor:
            cursor.executemany(_COMMAND, ((self._id, command) for command in commands))
        if self._count > 1:
            dividing.divide(self._connection, self._id, self._journal, 1, self._count)
        stored = move and msgspec.json.encode(move).decode()
        self._connection.rows(_PUBLISH, self._id, self._epoch, stored)
