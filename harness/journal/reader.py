"""The queries on a journal, written once in SQL that every store understands."""

import abc
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, get_args

import msgspec

from harness.define.errors import BadValue, JournalError
from harness.define.outcome import FinalStatus
from harness.rules import keys
from harness.rules.records import OPENED, RUNS, Event, Queued, Record, decode_record

FINAL_STATUSES: tuple[str, ...] = get_args(FinalStatus)
STATUSES = ("pending", "held", "running", "waiting", "blocked", "ending", *FINAL_STATUSES)
_PAGE_ROWS = 500
_EVENT = "seq, at_ms, task, kind, detail, previous, stream"


class Reader(abc.ABC):
    """Read-only queries on what a journal has committed. None needs the application's code.

    A subclass supplies `rows`, over the tables `tasks`, `events` and `signals` of one journal.
    """

    name: str
    """What messages call this journal. It never holds a password."""

    @abc.abstractmethod
    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        """Run one query, whose parameters are written `?`. Raises `JournalError`."""

    @abc.abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """Make the queries inside agree. Don't print, wait or open a harness in it."""

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of the journal."""

    @abc.abstractmethod
    def reopen(self) -> "Reader":
        """Another reader of this journal, for another thread."""

    @abc.abstractmethod
    def pending_commands(self) -> list[str]:
        """The commands from clients that no runner has dropped yet, oldest first."""

    @abc.abstractmethod
    def has_runner(self) -> bool:
        """Whether a live process has the journal open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def record(self, id: str) -> Record | None:
        """The record with exactly this stored id."""
        rows = self.rows("SELECT record FROM tasks WHERE id = ?", (id,))
        return self._decode(rows[0][0]) if rows else None

    def records_by_id(self, ids: Sequence[str]) -> dict[str, Record]:
        """Those of these stored ids that have a record."""
        found: dict[str, Record] = {}
        for start in range(0, len(ids), _PAGE_ROWS):
            page = ids[start : start + _PAGE_ROWS]
            sql = f"SELECT id, record FROM tasks WHERE id IN ({', '.join('?' * len(page))})"
            found |= {id: self._decode(data) for id, data in self.rows(sql, page)}
        return found

    def records(
        self,
        *,
        status: str | Collection[str] | None = None,
        name: str | None = None,
        roots: bool = False,
        since_ms: int | None = None,
        until_ms: int | None = None,
    ) -> Iterator[Record]:
        """Records, newest first, read a page at a time. `status` can also be "unfinished"."""
        wanted = {status} if isinstance(status, str) else set(status or ())
        if unknown := wanted - {"unfinished", *STATUSES}:
            raise BadValue(f"{min(unknown)!r} is not a status: use one of {', '.join(STATUSES)}")
        stored = sorted({each if each in FINAL_STATUSES else "unfinished" for each in wanted})
        tests = {"name = ?": name, "created_ms >= ?": since_ms, "created_ms < ?": until_ms}
        given = {test: value for test, value in tests.items() if value is not None}
        where = ["seq < ?", *given, *(["depth = 0"] if roots else [])]
        if stored:
            where.append("status IN ('" + "', '".join(stored) + "')")
        if stored and "completed" not in stored:
            where.append("status != 'completed'")  # Spelled out, so that the index is chosen.
        sql = f"SELECT seq, record FROM tasks WHERE {' AND '.join(where)} ORDER BY seq DESC LIMIT ?"
        exact = not wanted or "unfinished" in wanted
        before = 2**62
        while before:
            rows = self.rows(sql, (before, *given.values(), _PAGE_ROWS))
            before = rows[-1][0] if len(rows) == _PAGE_ROWS else 0
            for _, data in rows:
                record = self._decode(data)
                if exact or record.status in wanted:
                    yield record

    def below(self, id: str) -> Iterator[Record]:
        """All that `id` started, at any depth, in the order of their ids."""
        sql = "SELECT record FROM tasks WHERE id > ? AND id < ? ORDER BY id LIMIT ?"
        after = id + "/"
        while after:
            # "0" is the character after "/".
            page = [self._decode(data) for (data,) in self.rows(sql, (after, id + "0", _PAGE_ROWS))]
            after = page[-1].id if len(page) == _PAGE_ROWS else ""
            yield from page

    def resolve(self, id: str) -> Record | None:
        """The record that a person means: by the id given at the start, or by its stored form."""
        given = self.record(keys.escape(id))
        stored = self.record(id) if keys.may_be_stored_form(id) else None
        return keys.either(id, given, stored)

    def events(
        self, after: int = 0, limit: int = _PAGE_ROWS, *, stream: str | None = None
    ) -> list[Event]:
        """The next events after a cursor, or only the entries of one stream."""
        where, given = ("", ()) if stream is None else ("stream = ? AND", (stream,))
        sql = f"SELECT {_EVENT} FROM events WHERE {where} seq > ? ORDER BY seq LIMIT ?"
        return [Event(*row) for row in self.rows(sql, (*given, after, limit))]

    def entries(self, stream: str, after: int = 0) -> Iterator[Event]:
        """All of a stream's entries after a cursor."""
        while True:
            page = self.events(after, stream=stream)
            yield from page
            if len(page) < _PAGE_ROWS:
                return
            after = page[-1].seq

    def latest(self, count: int = 1, *, stream: str | None = None) -> list[Event]:
        """The last events, or the last entries of one stream, oldest first."""
        where, given = ("", ()) if stream is None else ("WHERE stream = ?", (stream,))
        sql = f"SELECT {_EVENT} FROM events {where} ORDER BY seq DESC LIMIT ?"
        return [Event(*row) for row in reversed(self.rows(sql, (*given, count)))]

    def history(self, record: Record, limit: int = _PAGE_ROWS) -> list[Event]:
        """The last events of one record, oldest first."""
        found: list[Event] = []
        seq = record.last_event
        while seq and len(found) < limit:
            rows = self.rows(f"SELECT {_EVENT} FROM events WHERE seq = ?", (seq,))
            found += [Event(*row) for row in rows]
            seq = found[-1].previous if rows else 0
        return found[::-1]

    def signals(self, *, pending: bool = True) -> list[Queued]:
        """The signals that wait to be received or, without `pending`, all of them."""
        return self._signals("WHERE pending" if pending else "")

    def signals_to(self, task: str) -> list[Queued]:
        """All the signals that one task was sent."""
        return self._signals("WHERE task = ?", task)

    def _signals(self, where: str, *given: str) -> list[Queued]:
        sql = f"SELECT seq, task, name, key, value, pending FROM signals {where} ORDER BY seq"
        return [Queued(*row[:5], bool(row[5])) for row in self.rows(sql, given)]  # type: ignore[call-arg]

    def old_entries(self, prefix: str, before_ms: int) -> list[int]:
        """The `seq` of some old entries, in streams whose names start with `prefix` and a slash."""
        sql = "SELECT seq FROM events WHERE stream >= ? AND stream < ? AND at_ms < ? LIMIT ?"
        return [seq for (seq,) in self.rows(sql, (prefix, prefix[:-1] + "0", before_ms, 5000))]

    def signalled(self, task: str, key: str) -> bool:
        """Whether a signal with this key was ever sent to this task."""
        return bool(self.rows("SELECT 1 FROM signals WHERE task = ? AND key = ?", (task, key)))

    def left_open(self) -> bool:
        """Whether the last runner hasn't closed the journal: it is still there, or it crashed."""
        return any(event.detail == OPENED for event in self.latest(stream=RUNS))

    def _decode(self, data: str | bytes) -> Record:
        try:
            return decode_record(data)
        except (msgspec.DecodeError, TypeError) as error:
            raise JournalError(
                f"{self.name} is damaged: a record can't be read ({error}); restore a backup"
            ) from error
