"""Lists the journals of a database."""

from itertools import groupby
from typing import Any

from harness_ext.postgres import schema
from harness_ext.postgres.claims import IS_BACKUP
from harness_ext.postgres.connection import Connection, Rows
from harness_ext.postgres.database import Database

# As JSON, since the tables of format 1 lack some of the columns.
_LIST = f"""
SELECT coalesce(name, (
        SELECT name FROM harness.journals first
        WHERE first.id = (to_jsonb(journals) ->> 'whole')::bigint
    )), CASE WHEN lease_until > now() THEN owner END,
    CASE WHEN to_jsonb(journals) -> 'move' ->> 'state' != 'arrived' THEN 'moved'
        WHEN {IS_BACKUP} THEN 'backup'
        WHEN lease_until > now() THEN 'running' WHEN cardinality(passed_by) > 0 THEN 'blocked'
        WHEN due_at <= now() THEN 'due'
        WHEN unfinished > 0 OR due_at > now() THEN 'waiting' ELSE 'idle' END,
    unfinished, (SELECT count(*) FROM harness.commands WHERE journal = journals.id),
    (extract(epoch FROM due_at) * 1000)::bigint
FROM harness.journals, LATERAL (
    SELECT count(*) AS unfinished FROM harness.tasks
    WHERE journal = journals.id AND status = 'unfinished'
) counted ORDER BY 1
"""
# A journal has the first of these that any of its partitions has.
_STATES = "moved", "backup", "blocked", "running", "due", "waiting", "idle"


def journals(database: Database) -> list[dict[str, Any]]:
    """A row for each journal, by name. With partitions, it can have several owners."""

    def listed(connection: Connection) -> Rows:
        if not schema.format_of(database, connection):
            return []
        with connection.one_moment(_LIST) as rows:
            return rows

    found = []
    for name, parts in groupby(database.run(listed, writes=False), lambda row: row[0]):
        _, owners, states, unfinished, commands, due_ms = zip(*parts, strict=True)
        found.append(
            {
                "name": name,
                "partitions": len(states),
                "owner": " ".join(sorted(filter(None, set(owners)))) or None,
                "state": min(states, key=_STATES.index),
                "unfinished": sum(unfinished),
                "commands": sum(commands),
                "due_ms": min(filter(None, due_ms), default=None),
            }
        )
    return found
