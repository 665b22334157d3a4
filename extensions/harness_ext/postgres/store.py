"""The runner's side of a journal in PostgreSQL: claiming it, fenced commits, and letting go."""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from harness import JournalBusy, JournalError
from harness.journal import Batch, Store, Sync
from harness_ext.postgres.database import Database, Unreachable
from harness_ext.postgres.leases import RETRY_SECONDS, Lease, uptime_seconds
from harness_ext.postgres.reader import PostgresReader

_COMMIT_BYTES_MAX = 10**9  # Past 1 GiB, the server hangs up on a message.
_COMMIT = "SELECT harness.commit($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"
# With the time in it, an epoch isn't given twice even by a replica that missed the last claim.
_CLAIM = """
UPDATE harness.journals SET commits = 0, owner = $1,
    epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint),
    lease_until = now() + $2 * interval '1 s', due_at = least(due_at, now()), passed_until = now()
WHERE id = ANY (ARRAY(
    SELECT id FROM harness.journals
    WHERE (owner IS NULL OR ($3 AND lease_until <= now())) AND id != ALL ($4::bigint[]) AND {}
    FOR UPDATE SKIP LOCKED
)) RETURNING name, id, epoch, $1 = ANY (passed_by)
"""
_NAMED = "name = $5"
_DUE = """due_at <= now() AND (passed_until <= now() OR $1 != ALL (passed_by))
    AND ($5::text IS NULL OR name = $5) ORDER BY due_at LIMIT $6"""
_COMMANDS = """
SELECT number, command FROM harness.journals j LEFT JOIN LATERAL (
    SELECT * FROM harness.commands WHERE journal = j.id ORDER BY number LIMIT 500
) oldest ON true WHERE j.id = $1 AND epoch = $2 ORDER BY number
"""
_DELETE = """
WITH mine AS (DELETE FROM harness.journals WHERE id = $1 AND epoch = $2 RETURNING id),
t AS (DELETE FROM harness.tasks WHERE journal = (TABLE mine)),
e AS (DELETE FROM harness.events WHERE journal = (TABLE mine)),
s AS (DELETE FROM harness.signals WHERE journal = (TABLE mine))
DELETE FROM harness.commands WHERE journal = (TABLE mine)
"""
# If a crash of the server undoes either of these, nothing is lost, so they wait for no disk.
_UNSYNCED = "set_config('synchronous_commit', 'off', true)"
_RELEASE = f"SELECT harness.release($1, $2, $3, $4, $5), {_UNSYNCED}"
_DROP = f"""WITH gone AS (DELETE FROM harness.commands WHERE journal = $1 AND number = ANY ($2))
    SELECT {_UNSYNCED}"""


class _Row(msgspec.Struct, gc=False):
    seq: int
    id: str
    depth: int
    name: str
    status: str
    created_ms: int
    record: str


class PostgresStore(PostgresReader, Store):
    """A journal that this process has claimed."""

    remote = True

    def __init__(self, database: Database, journal: str, lease: Lease, was_passed: bool) -> None:
        super().__init__(database.server, journal, lease.id)
        self.sync: Sync = "full"
        self.commits = 0
        self.was_passed = was_passed
        """Whether this owner passed it on before, and nobody who could run it has taken it."""
        self.outlives_close = False
        """Whether its claimant calls `release`, after the harness has called `close`."""
        self.doorbell = lease.bell.descriptor
        self._lease = lease
        self._seconds = database.server.lease_seconds
        self._staged: list[str | None] = []
        self._release_once = threading.Lock()
        database.keeper.keep(lease)

    def stage(self, batch: Batch) -> None:
        rows = Batch(batch.inserted | batch.updated).inserted_rows()
        tasks = [_Row(*(*row[:6], row[6].decode())) for row in rows]
        parts = batch.forgotten, batch.erased, tasks, batch.events, batch.signals, batch.consumed
        encoded = [msgspec.json.encode(part) if part else b"" for part in parts]
        if sum(map(len, encoded)) > _COMMIT_BYTES_MAX:
            raise JournalError(
                f"{self.name} can't take more than 1 GB in one commit: start less work at once, "
                "or prune a journal before copying it"
            )
        self._staged = [_spell_nuls(part.decode()) or None for part in encoded]

    def commit(self) -> None:
        staged, self._staged = self._staged, []
        lease, sure_until = self._lease, uptime_seconds() + self._seconds
        given = (self.id, lease.epoch, self.commits + 1, self._seconds, self.sync == "full")
        if self._database.run(_COMMIT, (*given, *staged), prepare=True) != [(True,)]:
            raise self._lost()
        self.commits += 1
        lease.sure_until = sure_until
        self.confirm()  # Its reply may have been held up for longer than the lease.

    def confirm(self) -> None:
        """Raise unless this is still the owner. It costs nothing while the lease is being kept."""
        while (now := uptime_seconds()) >= self._lease.sure_until:
            sql = """UPDATE harness.journals SET lease_until = now() + $3 * interval '1 s'
                WHERE id = $1 AND epoch = $2 RETURNING true"""
            if not self._database.run(sql, (self.id, self._lease.epoch, self._seconds)):
                raise self._lost()
            self._lease.sure_until = now + self._seconds

    def _lost(self) -> JournalError:
        return JournalError(
            f"{self.name} is no longer this runner's: another took it over after its lease ran "
            "out, or the server has lost commits. Open it again to go on"
        )

    def commands(self) -> list[tuple[int, str]]:
        self._lease.bell.quieten()
        if not (rows := self._database.run(_COMMANDS, (self.id, self._lease.epoch))):
            raise self._lost()
        return [] if rows[0][0] is None else rows

    def drop_commands(self, numbers: list[int]) -> None:
        self._database.run(_DROP, (self.id, numbers))

    def release_space(self) -> bool:
        return False  # Autovacuum does that.

    def delete(self) -> None:
        """Remove the journal and all its rows."""
        self._database.run(_DELETE, (self.id, self._lease.epoch))

    def close(self) -> None:
        if not self.outlives_close:
            self.release()

    def release(self, due_seconds: float | None = 0, passed: bool = False) -> None:
        """Give the journal up. Its unfinished work is due in `due_seconds`, or with None, never.

        With `passed`, this owner couldn't run all of it, so the others are offered it first.
        """
        if self._release_once.acquire(blocking=False):
            self._database.keeper.drop(self._lease)
            given = (self.id, self._lease.epoch, self._seconds, due_seconds, passed)
            with self._opened, suppress(JournalError):  # Then the lease runs out.
                self._database.run(_RELEASE, given)


def _spell_nuls(json: str) -> str:
    """Text can't hold a NUL, and one in a client's name for a task would fail every commit."""
    if r"\u0000" not in json:
        return json
    return re.sub(r"\\\\|(\\u0000)", lambda found: r"\\x00" if found[1] else found[0], json)


def new_owner() -> str:
    """A name that tells a person which process this is, and that no other process has."""
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


def _claim(database: Database, owner: str, which: str, given: Sequence[Any]) -> list[PostgresStore]:
    """One try. If its reply is lost, the leases that it took simply run out."""
    keeper, seconds = database.keeper, database.server.lease_seconds
    sure_until = uptime_seconds() + seconds
    try:
        with database.connection() as connection:
            given = (owner, seconds, keeper.trusts_leases(), keeper.ids(), *given)
            rows = connection.execute(_CLAIM.format(which), given, prepare=False).fetchall()
    except Unreachable as error:
        database.wait_or_raise(error)
        return []
    return [
        PostgresStore(database, name, Lease(id, epoch, sure_until), was_passed)
        for name, id, epoch, was_passed in rows
    ]


def claim_due(database: Database, owner: str, only: str | None, most: int) -> list[PostgresStore]:
    """Claim journals that have due work and no live owner, those that have waited longest first."""
    return _claim(database, owner, _DUE, (only, most))


def claim_named(database: Database, journal: str) -> PostgresStore:
    """Claim one journal, creating it if need be. A dead owner's lease is waited out."""
    look = "SELECT id, owner, lease_until FROM harness.journals WHERE name = $1"
    first_seen = None
    database.create(journal)
    while not (claimed := _claim(database, new_owner(), _NAMED, (journal,))):
        if not (rows := database.run(look, (journal,))):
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
    return claimed[0]
