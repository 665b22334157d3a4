"""Opens, lists, divides and deletes journals by their URLs."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from harness import BadValue, JournalBusy, JournalError
from harness.journal import Draft, Inbox, Reader, Sync
from harness_ext.postgres import dividing, listing, schema
from harness_ext.postgres.address import PARTITIONS_MAX, Place, parse
from harness_ext.postgres.claims import claim_named, new_owner, try_claim
from harness_ext.postgres.database import Database
from harness_ext.postgres.draft import PostgresDraft
from harness_ext.postgres.inbox import PostgresInbox
from harness_ext.postgres.leases import RETRY_SECONDS
from harness_ext.postgres.store import PostgresStore
from harness_ext.postgres.whole import WholeReader

_ASK_FOR = """UPDATE harness.journals SET heir = {1}, heir_until = now() + {2} * interval '1 s'
    WHERE id = ANY (ARRAY(SELECT id FROM harness.journals WHERE id = ANY (ARRAY(
        SELECT id FROM harness.parts_of((SELECT id FROM harness.journals WHERE name = {0}))
    )) FOR UPDATE SKIP LOCKED))"""
_STILL_MINE = """SELECT count(*) FROM (SELECT FROM harness.journals WHERE owner = {1}
    AND parts = {2} AND id = ANY (ARRAY(SELECT id FROM harness.parts_of({0}))) FOR UPDATE) mine"""


@contextmanager
def _located(url: str) -> Iterator[tuple[Database, Place]]:
    server, place = parse(url)
    with closing(Database.shared(server)) as database:
        yield database, place


def open_store(url: str, sync: Sync = "full", *, moved_ok: bool = False) -> PostgresStore:
    """Open a journal as its one runner, creating or migrating it and the tables if need be."""
    with _located(url) as (database, place), ExitStack() as on_failure:
        schema.prepare(database, migrate=True)
        if schema.create_journal(database, place) > 1 and place.number is None:
            raise JournalError(
                f"{database.server.name_of(place.journal)} has partitions, and one harness can't "
                "run them: start a `Worker` or `harness worker`, and use `harness.connect`"
            )
        store = on_failure.enter_context(claim_named(database, place.journal, place.number or 0))
        store.sync = sync
        store.migrate()
        if not moved_ok:
            store.check_not_moved()
        on_failure.pop_all()
        return store


def open_reader(url: str, *, missing_ok: bool = False) -> Reader:
    """Open a journal for queries. This writes nothing, so a read-only role or replica will do."""
    with ExitStack() as on_failure:
        reader = on_failure.enter_context(WholeReader(*parse(url)))
        if not missing_ok:
            reader.stored_format()
        on_failure.pop_all()
        return reader


def open_inbox(url: str) -> Inbox:
    """Open a journal's inbox of commands, creating the journal if need be."""
    return PostgresInbox(*parse(url))


def partitions_of(url: str) -> list[str]:
    """A URL for each partition of a journal, at which one runner can open it."""
    server, place = parse(url)
    with open_reader(url) as reader:
        count = len(reader.partitions())
    return [f"{server.url_of(place.journal)}&partition={number}" for number in range(count)]


@contextmanager
def open_draft(url: str) -> Iterator[Draft]:
    """Begin a new journal, under a name that has none or an empty one."""
    with _located(url) as (database, place):
        schema.prepare(database, migrate=True)
        silence_seconds = database.first_silence_seconds + database.server.patience_seconds
        with database.connection(silence_seconds) as connection, connection.writing():
            yield PostgresDraft(connection, place, database.server.name_of(place.journal))


def journals(url: str) -> list[dict[str, Any]]:
    """Each journal's `name`, `partitions`, `owner`, `state`, `unfinished`, `commands`, `due_ms`."""
    with _located(url) as (database, _):
        return listing.journals(database)


def delete_journal(url: str) -> None:
    """Delete a journal with all that is in it, running no handler. `JournalBusy` if it is open."""
    if parse(url)[1].named is None:
        raise JournalError("name the journal to delete: add `?journal=NAME` to the URL")
    with open_reader(url) as reader, _located(url) as (database, place), ExitStack() as held:
        schema.prepare(database, migrate=True)
        numbers = range(len(reader.partitions()))
        first, *_ = [held.enter_context(claim_named(database, place.journal, n)) for n in numbers]
        first.delete()


def repartition(url: str, count: int, *, timeout: float = 120) -> None:
    """Raise a journal's count of partitions to a multiple of it. Its work and commands are kept.

    Workers hand it over first, as they would to each other. If they haven't within `timeout`
    seconds, this raises `JournalBusy` and changes nothing.
    """
    with _located(url) as (database, place), ExitStack() as held:
        reader = held.enter_context(WholeReader(database.server, Place(place.journal)))
        reader.check_not_moved()
        if (before := len(reader.partitions())) == count:
            return
        if not isinstance(count, int) or count % before or not before < count <= PARTITIONS_MAX:
            raise BadValue(
                f"{reader.name} has {before}, so the new count of partitions must be a multiple of "
                f"that, up to {PARTITIONS_MAX}: for any other, `harness copy` it to a new name"
            )
        schema.prepare(database, migrate=True)
        me, give_up_at, stores = new_owner(), time.monotonic() + timeout, dict[int, PostgresStore]()
        while True:
            database.write(_ASK_FOR, place.journal, me, database.server.lease_seconds)
            for number in set(range(before)) - stores.keys():
                if store := try_claim(database, me, place.journal, number):
                    stores[number] = held.enter_context(store)
            if len(stores) == before:
                break
            if time.monotonic() > give_up_at:
                raise JournalBusy(
                    f"a runner still has {reader.name} open: stop it, or let its unsafe calls end, "
                    "and try again. Nothing was changed"
                )
            time.sleep(RETRY_SECONDS)
        stores[0].migrate()
        with database.connection(dividing.SECONDS_MAX) as connection, connection.writing():
            if connection.rows(_STILL_MINE, stores[0].id, me, before) != [(before,)]:
                raise JournalBusy(f"another has taken {reader.name} meanwhile: try again")
            dividing.divide(connection, stores[0].id, place.journal, before, count)
