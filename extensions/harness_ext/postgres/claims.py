"""Takes journals that have no live owner."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from harness import JournalBusy, JournalError
from harness.journal import BACKUP, FORMAT, RESTORED
from harness_ext.postgres.connection import Connection
from harness_ext.postgres.database import Database
from harness_ext.postgres.leases import RETRY_SECONDS, Lease, uptime_seconds
from harness_ext.postgres.store import Claimed, PostgresStore

S = TypeVar("S")
Make = Callable[[Database, Lease, Claimed], S]
# With the time in it, an epoch isn't given twice even by a replica that missed the last claim.
_EPOCH = "greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint)"
_CLAIM = f"""
UPDATE harness.journals j SET commits = 0, owner = {{0}}, epoch = {_EPOCH}, claimed = {_EPOCH},
    lease_until = now() + {{1}} * interval '1 s', due_at = least(due_at, now()),
    passed_until = now(), heir = CASE WHEN heir = {{0}} THEN heir END,
    format = CASE WHEN format >= {FORMAT} THEN format
        WHEN EXISTS (SELECT FROM harness.tasks WHERE journal = j.id) THEN format ELSE {FORMAT} END
WHERE id = ANY (ARRAY(
    SELECT id FROM harness.journals
    WHERE (owner IS NULL OR ({{2}} AND lease_until <= now())) AND id != ALL ({{3}}::bigint[]) AND
"""
_CLAIMED = """ FOR UPDATE SKIP LOCKED))
RETURNING id, epoch, coalesce(name, (SELECT name FROM harness.journals WHERE id = j.whole)),
    coalesce(whole, id), part, parts, seq_floor, format, {0} = ANY (passed_by),
    (SELECT min(seq) FROM harness.events WHERE journal = j.id) IS NULL
        AND (SELECT min(seq) FROM harness.tasks WHERE journal = j.id) IS NULL,
    (SELECT min(seq) FROM harness.tasks WHERE journal = j.id
        AND status = 'unfinished' AND dormant_until_ms IS NULL) IS NOT NULL,
    parts > 1 AND EXISTS (SELECT FROM harness.limit_users WHERE journal = j.id OFFSET 0)"""
_OF_JOURNAL = "(SELECT id FROM harness.journals WHERE name = {4})"
_NAMED = f"id = (SELECT id FROM harness.parts_of({_OF_JOURNAL}) WHERE part = {{5}})"
IS_BACKUP = f"""(SELECT detail FROM harness.events WHERE journal = journals.id
    AND stream = '{RESTORED}' AND harness.head(stream) = harness.head('{RESTORED}')
    AND hashtext(stream) = hashtext('{RESTORED}')
    ORDER BY seq DESC LIMIT 1) IS NOT DISTINCT FROM '{BACKUP}'"""
_DUE = """due_at <= now() AND (passed_until <= now() OR {0} != ALL (passed_by))
    AND (move IS NULL OR move ->> 'state' = 'arrived')
    AND (heir IS NULL OR heir = {0} OR heir_until <= now()) """
_DUE += f"AND ({{4}}::text IS NULL OR coalesce(whole, id) = {_OF_JOURNAL}) "
_DUE += "AND ({6}::bigint[] IS NULL OR coalesce(whole, id) = ANY ({6}::bigint[])) "
_DUE += f"AND NOT ({IS_BACKUP}) ORDER BY due_at LIMIT {{5}}"


class Room(NamedTuple):
    """How many partitions a worker can take, and of which journals, if not of any."""

    most: int
    wholes: list[int] | None = None


def new_owner() -> str:
    """A name that tells a person which process this is, and that no other process has."""
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


def _claim(
    database: Database, connection: Connection, make: Make[S], owner: str, which: str, *given: Any
) -> list[S]:
    """If the reply is lost, the leases that this took simply run out."""
    keeper, seconds = database.keeper, database.server.lease_seconds
    sure_until = uptime_seconds() + seconds
    given = (owner, seconds, keeper.trusts_leases(), keeper.ids(), *given)
    return [
        make(database, Lease(id, epoch, sure_until), Claimed(*row))
        for id, epoch, *row in connection.write(_CLAIM + which + _CLAIMED, *given)
    ]


def claim_due(
    database: Database, on: Connection, owner: str, only: str | None, room: Room, make: Make[S]
) -> list[S]:
    """One try for journals that have due work and no live owner, the longest-waiting first."""
    return _claim(database, on, make, owner, _DUE, only, *room)


def try_claim(database: Database, owner: str, journal: str, part: int) -> PostgresStore | None:
    """One partition of a journal, unless it has a live owner."""
    given = PostgresStore, owner, _NAMED, journal, part
    claimed = database.run(lambda connection: _claim(database, connection, *given))
    return claimed[0] if claimed else None


def claim_named(database: Database, journal: str, part: int) -> PostgresStore:
    """Claim one partition of a journal. A dead owner's lease is waited out."""
    look = """SELECT id, owner, lease_until FROM harness.parts_of(
        (SELECT id FROM harness.journals WHERE name = {0})) WHERE part = {1}"""
    me, first_seen = new_owner(), None
    while not (claimed := try_claim(database, me, journal, part)):
        if not (rows := database.read(look, journal, part)):
            raise JournalError(f"{database.server.name_of(journal)} has just been deleted")
        id, owner, until = rows[0]
        first_seen = first_seen or until
        # Only a live owner renews its lease.
        if owner and (until != first_seen or id in database.keeper.ids()):
            raise JournalBusy(
                f"{owner} has {database.server.name_of(journal)} open: stop it first, or send it "
                "commands with `harness.connect`"
            )
        time.sleep(RETRY_SECONDS)
    return claimed
