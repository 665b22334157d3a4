"""Opens, lists and deletes journals by their URLs."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from harness import JournalError
from harness.journal import Draft, Inbox, Reader, Sync
from harness_ext.postgres import schema
from harness_ext.postgres.address import parse
from harness_ext.postgres.claims import IS_BACKUP, claim_named
from harness_ext.postgres.connection import Connection, Rows
from harness_ext.postgres.database import Database
from harness_ext.postgres.draft import PostgresDraft
from harness_ext.postgres.reader import PostgresInbox, PostgresReader
from harness_ext.postgres.store import PostgresStore

DEFAULT_JOURNAL = "default"
# Looking first spares an id, and doesn't wait for an owner that has the row locked.
_CREATE = """INSERT INTO harness.journals (name) SELECT {0}
    WHERE NOT EXISTS (SELECT FROM harness.journals WHERE name = {0}) ON CONFLICT DO NOTHING"""
_LIST = f"""
SELECT name, CASE WHEN lease_until > now() THEN owner END,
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
) counted ORDER BY name
"""


@contextmanager
def _located(url: str) -> Iterator[tuple[Database, str]]:
    server, journal = parse(url)
    with closing(Database.shared(server)) as database:
        yield database, journal or DEFAULT_JOURNAL


def open_store(url: str, sync: Sync = "full", *, moved_ok: bool = False) -> PostgresStore:
    """Open a journal as its one runner, creating or migrating it and the tables if need be."""
    with _located(url) as (database, journal), ExitStack() as on_failure:
        schema.prepare(database, migrate=True)
        database.write(_CREATE, journal)
        store = on_failure.enter_context(claim_named(database, journal))
        store.sync = sync
        store.migrate()
        if not moved_ok:
            store.check_not_moved()
        on_failure.pop_all()
        return store


def open_reader(url: str, *, missing_ok: bool = False) -> Reader:
    """Open a journal for queries. This writes nothing, so a read-only role or replica will do."""
    with _located(url) as (database, journal), ExitStack() as on_failure:
        reader = on_failure.enter_context(PostgresReader(database.server, journal))
        if not missing_ok:
            reader.stored_format()
        on_failure.pop_all()
        return reader


def open_inbox(url: str) -> Inbox:
    """Open a journal's inbox of commands, creating the journal if need be."""
    with _located(url) as (database, journal):
        schema.prepare(database, migrate=False)
        database.write(_CREATE, journal)
        return PostgresInbox(database.server, journal)


@contextmanager
def open_draft(url: str) -> Iterator[Draft]:
    """Begin a new journal, under a name that has none or an empty one."""
    with _located(url) as (database, journal):
        schema.prepare(database, migrate=True)
        silence_seconds = database.first_silence_seconds + database.server.patience_seconds
        with database.connection(silence_seconds) as connection, connection.writing():
            yield PostgresDraft(connection, journal, database.server.name_of(journal))


def journals(url: str) -> list[dict[str, Any]]:
    """Each journal's `name`, `owner`, `state`, `unfinished`, `commands` and `due_ms`, by name."""

    def listed(connection: Connection) -> Rows:
        if not schema.format_of(database, connection):
            return []
        with connection.one_moment(_LIST) as rows:
            return rows

    fields = "name", "owner", "state", "unfinished", "commands", "due_ms"
    with _located(url) as (database, _):
        return [dict(zip(fields, row, strict=True)) for row in database.run(listed, writes=False)]


def delete_journal(url: str) -> None:
    """Delete a journal with all that is in it, running no handler. `JournalBusy` if it is open."""
    if parse(url)[1] is None:
        raise JournalError("name the journal to delete: add `?journal=NAME` to the URL")
    with open_reader(url), _located(url) as (database, journal):
        schema.prepare(database, migrate=True)
        with claim_named(database, journal) as store:
            store.delete()
