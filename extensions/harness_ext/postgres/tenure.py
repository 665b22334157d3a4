"""A journal while a worker has it: a store that shares its trips to the server with the others."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from harness.journal import Batch, Event
from harness_ext.postgres.connection import Connection, Rows
from harness_ext.postgres.database import Database
from harness_ext.postgres.leases import Lease, uptime_seconds
from harness_ext.postgres.mailbox import Commands, Mailbox
from harness_ext.postgres.rounds import COMMIT_BYTES_MAX, Rounds
from harness_ext.postgres.store import Claimed, PostgresStore

Query = tuple[str, tuple[Any, ...]]
_MAIL = "SELECT * FROM harness.mail({0}::bigint[], {1}::bigint[], '{{}}')"
_FOR_EACH = """SELECT owned, found.* FROM unnest({0}::bigint[]) owned,
    LATERAL (SELECT * FROM (QUERY) one OFFSET 0) found"""


class Tenure(PostgresStore):
    """Until its first commit, it answers from what was read along with its claim."""

    drops_later = True
    staged_bytes = 0

    def __init__(self, rounds: Rounds, database: Database, lease: Lease, row: Claimed) -> None:
        super().__init__(database, lease, row)
        self._rounds, self.outlives_close, self.is_new = rounds, True, row.is_new
        self.lease_seconds = database.server.lease_seconds
        self.mail = Mailbox(lease, self._memory, lambda: rounds.include(self))
        self.read_ahead: dict[Query, Rows] = {}
        self.asked: set[Query] = set()
        """What was read before the first commit."""
        self._awake: set[str] | None = None if row.is_awake or not self.is_migrated else set()

    def begin(self) -> None:
        """From now on it is used on the event loop, and takes part in rounds."""
        self.mail.is_open, self.lease.on_news = True, self._on_news
        if self.lease.has_news:
            self._on_news()

    def _on_news(self) -> None:
        if not self._rounds.include(self):
            self.lease.bell.ring()

    @property
    def may_be_awake(self) -> bool:
        """False if all its unfinished work is surely parked, as mere rows."""
        return self._awake is None or bool(self._awake)

    @property
    def is_read_ahead(self) -> bool:
        return not self.commits and not self.may_be_awake and (self.is_new or bool(self.read_ahead))

    def _query(self, sql: str, given: Sequence[Any]) -> Rows:
        # Only this owner's commits change the other tables.
        if not (self.commits or self._in_snapshot() or "commands" in sql or "journals" in sql):
            if self.is_new:
                return []
            self.asked.add(query := (sql, tuple(given)))
            if (rows := self.read_ahead.get(query)) is not None:
                return rows
        return super()._query(sql, given)

    def knows_unanswered(self, commands: Commands) -> bool:
        return all(self.mail.is_unanswered(number) for number, _ in commands)

    def latest_of(self, streams: Sequence[str]) -> dict[str | None, Event]:
        return super().latest_of([each for each in streams if each not in self.mail.unanswered])

    def stage(self, batch: Batch) -> None:
        if self.mail.unanswered:
            self.mail.note([batch])
        super().stage(batch)
        if (awake := self._awake) is not None:
            for id, record in (batch.inserted | batch.updated).items():
                asleep = record.ended_ms is not None or (record.wait and record.dormant_until_ms)
                (awake.discard if asleep else awake.add)(id)

    def share_commit(self, done: Callable[[bool], object]) -> None:
        part, *more = self._staged
        self.staged_bytes = part.size
        if more or (self.limits and self.limits.sealed) or self.staged_bytes > COMMIT_BYTES_MAX:
            done(False)
        else:
            self._rounds.commit(self, part, done)

    def end_commit(self, stored: bool, sure_until: float) -> bool:
        """Whether a round has made the staged commit, and in time for the lease to hold."""
        self.lease.committing_since = None
        if not stored or uptime_seconds() >= sure_until:
            return False
        self._memory.commit(self._batches)
        self._staged, self._batches, self.lease.sure_until = [], [], sure_until
        self.commits += 1
        self.read_ahead.clear()
        return True

    def end_round(self, rows: Rows | None) -> None:
        """Take this journal's rows of `harness.mail`, or None if no round will give any."""
        self.mail.end_round(rows, self._batches)

    def commit(self) -> None:
        self._drop_now()  # A prune in this commit may delete their replies.
        batches = self._batches
        super().commit()
        self.mail.note(batches)

    def undropped(self) -> list[int]:
        return self.mail.take_drops() + self.mail.being_dropped

    def _drop_now(self) -> None:
        if numbers := self.undropped():
            super().drop_commands(numbers)

    def fetch_commands(self, done: Callable[[Commands | None], object]) -> None:
        self.mail.give(done)

    def commands(self) -> Commands:
        self._drop_now()
        self.lease.has_news = True
        self.mail.waiting.update(oldest := super().commands())
        return oldest

    def commands_after(self, number: int) -> Commands | None:
        return self.mail.take_fresh()

    def drop_commands(self, numbers: list[int]) -> None:
        self.mail.drop(numbers)


class Foresight:
    """Reads for all the journals of a claim what the last two to be opened have both read."""

    def __init__(self) -> None:
        self._last: set[Query] = set()
        self._usual: set[Query] = set()

    def learn(self, store: Tenure) -> None:
        """Note what the opening of a journal has read."""
        if asked := set(store.asked):
            self._usual, self._last = self._last & asked, asked

    def read_ahead(self, connection: Connection, stores: list[Tenure]) -> None:
        """Make the first reads of stores that haven't begun, and fetch their first commands."""
        ready = [store for store in stores if store.is_migrated and not store.is_new]
        for sql, given in self._usual if ready else ():
            each = _FOR_EACH.replace("QUERY", sql.replace("{0}", "owned"))
            rows = _by_journal(connection.read(each, [store.id for store in ready], *given))
            for store in ready:
                store.read_ahead[sql, given] = rows[store.id]
        ids, epochs = [store.id for store in stores], [store.lease.epoch for store in stores]
        mail = None
        try:
            for store in stores:
                store.mail.begin_round()
            mail = _by_journal(connection.read(_MAIL, ids, epochs) if stores else [])
        finally:
            for store in stores:
                store.end_round(None if mail is None else mail[store.id])


def _by_journal(rows: Rows) -> dict[int, Rows]:
    found = defaultdict(list)
    for row in rows:
        found[row[0]].append(row[1:])
    return found
