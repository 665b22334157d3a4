"""The runner's side of a journal in PostgreSQL: fenced commits, commands, and letting go."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import anyio
import msgspec

from harness import Bounds, JournalError, connect_async
from harness.journal import FORMAT, Apart, Batch, Move, Reader, Store, Sync, partitions
from harness_ext.postgres import commits, schema
from harness_ext.postgres.address import Place
from harness_ext.postgres.connection import Connection, Rows
from harness_ext.postgres.database import Database
from harness_ext.postgres.leases import Lease, uptime_seconds
from harness_ext.postgres.limits import PostgresLimits
from harness_ext.postgres.memory import Memory
from harness_ext.postgres.reader import PostgresReader
from harness_ext.postgres.recall import Recalling
from harness_ext.postgres.whole import WholeReader

_MINE = "id = {0} AND epoch = {1}"
_COMMANDS = f"""
SELECT number, command FROM harness.journals j LEFT JOIN LATERAL (
    SELECT *, sum(octet_length(command)) OVER (ORDER BY number) - octet_length(command) AS ahead
    FROM harness.commands WHERE journal = j.id ORDER BY number LIMIT {Store.COMMANDS_AT_ONCE}
) oldest ON ahead < {Store.COMMAND_BYTES_AT_ONCE} WHERE {_MINE} ORDER BY number
"""
# These two are for the first partition's store, while this process has them all.
_ALL_MINE = f"""id = ANY (ARRAY(SELECT id FROM harness.parts_of({{0}})))
    AND EXISTS (SELECT FROM harness.journals WHERE {_MINE})"""
_MOVE = f"""SELECT harness.close_inbox({{0}});
    UPDATE harness.journals SET move = {{2}} WHERE {_ALL_MINE} RETURNING true"""
_DELETE = f"""
SELECT harness.close_inbox({{0}});
WITH mine AS (DELETE FROM harness.journals WHERE {_ALL_MINE} RETURNING id),
t AS (DELETE FROM harness.tasks WHERE journal = ANY (ARRAY(TABLE mine))),
e AS (DELETE FROM harness.events WHERE journal = ANY (ARRAY(TABLE mine))),
s AS (DELETE FROM harness.signals WHERE journal = ANY (ARRAY(TABLE mine))),
c AS (DELETE FROM harness.commands WHERE journal = ANY (ARRAY(TABLE mine)))
SELECT FROM harness.journals WHERE id = {{0}} AND epoch != {{1}}
"""
_DELETE_SECONDS_MAX = 3600
# If a crash of the server undoes either of these, nothing is lost, so they wait for no disk.
_UNSYNCED = "SET LOCAL synchronous_commit = off; "
_RELEASE = f"""{_UNSYNCED}
SELECT harness.drop_applied({{5}});
SELECT harness.release(id, epoch, {{4}}, due, passed)
FROM unnest({{0}}::bigint[], {{1}}::bigint[], {{2}}::float8[], {{3}}::boolean[])
    given (id, epoch, due, passed)"""
_DROP = _UNSYNCED + "SELECT harness.drop_applied({0})"


class Claimed(NamedTuple):
    """What a claim finds in a journal's row."""

    journal: str
    whole_id: int
    part: int
    parts: int
    seq_floor: int
    format: int
    was_passed: bool
    is_new: bool
    is_awake: bool  # Whether it has unfinished work that isn't dormant.
    used_limits: bool


class PostgresStore(PostgresReader, Recalling):
    """A journal that this process has claimed. Call `migrate` before anything else."""

    remote = True
    limits: PostgresLimits | None = None

    def __init__(self, database: Database, lease: Lease, row: Claimed) -> None:
        super().__init__(database.server, row.journal)
        self.id, self.whole_id, self.seq_floor = lease.id, row.whole_id, row.seq_floor
        self.partition = partitions.Partition(row.part, row.parts)
        self.name += f"&partition={row.part}" * (row.parts > 1)
        self._whole: Reader = self
        if row.parts > 1:
            self._whole = self._opened.enter_context(
                WholeReader(database.server, Place(row.journal))
            )
        self.lease = lease
        self.sync: Sync = "full"
        self.commits = 0
        self.was_passed = row.was_passed
        """Whether this owner passed it on before, and nobody who could run it has taken it."""
        self.doorbell = lease.bell.descriptor
        self.is_migrated = row.format == FORMAT
        self._writes = True
        self._seconds = database.server.lease_seconds
        self._staged: list[commits.Part] = []
        self._memory, self._batches = Memory(), list[Batch]()
        self._apart = Apart()
        self._release_once = threading.Lock()
        self._pid = os.getpid()
        if row.parts > 1:
            self.share_limits(row.whole_id, is_used=row.used_limits)
        database.keeper.keep(lease)

    def share_limits(self, whole_id: int, *, is_used: bool = True) -> None:
        """Keep limits together with the other partitions of a journal. Call it before a runner."""
        self.limits = self.lease.limits = PostgresLimits(whole_id, self.id, is_used=is_used)

    def migrate(self) -> None:
        """Bring the journal's records to today's format."""
        if not self.is_migrated:
            given = self.name, self.id, self.lease.epoch, self._lost()
            self._database.run(lambda connection: schema.migrate_journal(connection, *given))
            self.is_migrated = True

    def stored_format(self) -> int:
        return FORMAT if self.is_migrated else super().stored_format()

    def whole(self) -> Reader:
        return self._whole

    def connect(self, bounds: Bounds) -> Any:
        client = connect_async(self._database.server.url_of(self.journal), bounds=bounds)
        # On a thread, since this may be closed on an event loop or off one.
        self._opened.callback(threading.Thread(target=anyio.run, args=[client.close]).start)
        return client

    def _in_snapshot(self) -> bool:
        return threading.get_ident() in self._snapshots

    def _query(self, sql: str, given: Sequence[Any]) -> Rows:
        if self._in_snapshot():
            return super()._query(sql, given)
        rows = self._database.read(sql, self.id, *given)
        if self.lease.pulse is not None:
            self.lease.pulse.beat()  # A long recovery holds the loop, and isn't stuck.
        return rows

    def stage(self, batch: Batch) -> None:
        if not self._batches:
            self._apart.begin_commit()
        self._batches.append(batch)
        self._staged += commits.split(batch, self._apart)

    def commit(self) -> None:
        parts, self._staged, batches, self._batches = self._staged, [], self._batches, []
        told = self.limits.sealed if self.limits else None
        if told and len(parts) > 1:  # Other partitions mustn't wait for a long transaction.
            self._commit(parts, None)
            parts = [commits.Part()]
        self._commit(parts, told)
        self._memory.commit(batches)

    def _commit(self, parts: list[commits.Part], told: str | None) -> None:
        lease, sure_until = self.lease, uptime_seconds() + self._seconds
        lease.committing_since = time.monotonic()
        try:
            if not self._database.run(lambda connection: self._send(connection, parts, told)):
                raise self._lost()
        finally:
            lease.committing_since = None
        self.commits += len(parts)
        lease.sure_until = sure_until
        self.confirm()  # Its reply may have been held up for longer than the lease.

    def _send(self, connection: Connection, parts: list[commits.Part], told: str | None) -> bool:
        def send(number: int, part: commits.Part) -> bool:
            fence = self.id, self.lease.epoch, number, self._seconds, self.sync == "full"
            if told is None or self.limits is None:
                return commits.send(connection, part, *fence) is not None
            reply = commits.send(connection, part, *fence, exchange=(self.limits.whole_id, told))
            if reply is not None:
                self.limits.hear(reply)
            return reply is not None

        if len(parts) == 1:
            return send(self.commits + 1, parts[0])
        with connection.writing():
            count = f"SELECT commits FROM harness.journals WHERE {_MINE} FOR UPDATE"
            if connection.rows(count, self.id, self.lease.epoch) == [(self.commits + len(parts),)]:
                return True  # It is here already, and the reply was lost.
            return all(send(*each) for each in enumerate(parts, self.commits + 1))

    def confirm(self) -> None:
        """Raise unless this is still the owner. It costs nothing while the lease is being kept."""
        while (now := uptime_seconds()) >= self.lease.sure_until:
            self._set("lease_until = now() + {2} * interval '1 s'", self._seconds)
            self.lease.sure_until = now + self._seconds

    def _set(self, change: str, value: Any) -> None:
        sql = f"UPDATE harness.journals SET {change} WHERE {_MINE} RETURNING true"
        if not self._database.write(sql, self.id, self.lease.epoch, value):
            raise self._lost()

    def _lost(self) -> JournalError:
        return JournalError(
            f"{self.name} is no longer this runner's: another took it over after its lease ran "
            "out, or the server has lost commits. Open it again to go on"
        )

    def mark_moved(self, move: Move) -> None:
        given = self.id, self.lease.epoch, msgspec.json.encode(move).decode()
        if not self._database.write(_MOVE, *given):
            raise self._lost()

    def commands(self) -> list[tuple[int, str]]:
        # The keeper looks for all journals at once, so asking again and again costs no query.
        if not self.lease.take_news():
            return []
        rows = None
        try:
            if not (rows := self._database.read(_COMMANDS, self.id, self.lease.epoch)):
                raise self._lost()
            return [] if rows[0][0] is None else rows
        finally:
            if rows != [(None, None)]:
                self.lease.has_news = True

    def drop_commands(self, numbers: list[int]) -> None:
        self._database.write(_DROP, msgspec.json.encode([self.applied(numbers)]).decode())

    def applied(self, numbers: list[int]) -> tuple[int, int, int, list[int]]:
        """Some commands, as `harness.drop_applied` takes them."""
        return self.id, self.lease.epoch, self.commits, numbers

    def release_space(self) -> bool:
        return False  # Autovacuum does that.

    def delete(self) -> None:
        """Remove the journal and all its rows."""
        with self._database.connection(_DELETE_SECONDS_MAX) as connection:
            if connection.write(_DELETE, self.id, self.lease.epoch):
                raise self._lost()

    def undropped(self) -> list[int]:
        """The commands that were dropped, and that may still be on the server."""
        return []

    def close(self) -> None:
        if not self.outlives_close:
            release_all([(self, 0, False)])


def release_all(partings: Sequence[tuple[PostgresStore, float | None, bool]]) -> None:
    """Give journals up. With each goes when its unfinished work is due, in seconds or never, and
    whether this owner couldn't run all of it, so that the others are offered it first.

    If the server can't be told, their leases have to run out.
    """
    # In a forked child, a journal is still the parent's.
    mine = [it for it in partings if it[0]._pid == os.getpid()]
    mine = [it for it in mine if it[0]._release_once.acquire(blocking=False)]
    if not mine:
        return
    # In one order for everybody, since each closes an inbox.
    stores, dues, passed = zip(*sorted(mine, key=lambda it: it[0].whole_id), strict=True)
    database, seconds = stores[0]._database, stores[0]._seconds
    drops = [store.applied(numbers) for store in stores if (numbers := store.undropped())]
    with ExitStack() as opened, suppress(JournalError, TimeoutError):
        for store in stores:
            database.keeper.drop(store.lease)
            opened.push(store._opened)
        fences = [store.id for store in stores], [store.lease.epoch for store in stores]
        spans = [None if due is None else float(due) for due in dues]
        applied = msgspec.json.encode(drops).decode()
        database.write(_RELEASE, *fences, spans, [*passed], seconds, applied, seconds=seconds)
