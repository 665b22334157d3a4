"""Opens, lists and deletes journals by their URLs."""

from contextlib import closing
from typing import Any

from harness import JournalError
from harness.journal import Inbox, Reader, Sync
from harness_ext.postgres.address import parse
from harness_ext.postgres.database import Database
from harness_ext.postgres.reader import PostgresInbox, PostgresReader
from harness_ext.postgres.store import PostgresStore, claim_named

DEFAULT_JOURNAL = "default"
_LIST = """
SELECT name, CASE WHEN lease_until > now() THEN owner END,
    CASE WHEN lease_until > now() THEN 'running' WHEN passed_by != '{}' THEN 'blocked'
        WHEN due_at <= now() THEN 'due' WHEN unfinished > 0 THEN 'waiting' ELSE 'idle' END,
    unfinished, (SELECT count(*) FROM harness.commands WHERE journal = j.id),
    (extract(epoch FROM due_at) * 1000)::bigint
FROM harness.journals j, LATERAL (
    SELECT count(*) AS unfinished FROM harness.tasks WHERE journal = j.id AND status = 'unfinished'
) counted ORDER BY name
"""


def open_store(url: str, sync: Sync = "full") -> PostgresStore:
    """Open a journal as its one runner, creating it and the tables if need be."""
    server, journal = parse(url)
    with closing(Database.shared(server)) as database:
        store = claim_named(database, journal or DEFAULT_JOURNAL)
    store.sync = sync
    return store


def open_reader(url: str) -> Reader:
    """Open a journal for queries. This writes nothing, so a read-only role or replica will do."""
    server, journal = parse(url)
    journal = journal or DEFAULT_JOURNAL
    with closing(Database.shared(server)) as database:
        if (id := database.find(journal)) is None:
            raise JournalError(f"there is no journal at {server.name_of(journal)}")
        return PostgresReader(server, journal, id)


def open_inbox(url: str) -> Inbox:
    """Open a journal's inbox of commands, creating the journal if need be."""
    server, journal = parse(url)
    with closing(Database.shared(server)) as database:
        database.create(journal or DEFAULT_JOURNAL)
        return PostgresInbox(server, journal or DEFAULT_JOURNAL)


def journals(url: str) -> list[dict[str, Any]]:
    """Each journal's `name`, `owner`, `state`, `unfinished`, `commands` and `due_ms`, by name."""
    fields = "name", "owner", "state", "unfinished", "commands", "due_ms"
    with closing(Database.shared(parse(url)[0])) as database:
        rows = database.run(_LIST) if database.has_schema() else []
    return [dict(zip(fields, row, strict=True)) for row in rows]


def delete_journal(url: str) -> None:
    """Delete a journal with all that is in it, running no handler. `JournalBusy` if it is open."""
    if parse(url)[1] is None:
        raise JournalError("name the journal to delete: add `?journal=NAME` to the URL")
    with open_reader(url), open_store(url) as store:
        store.delete()
