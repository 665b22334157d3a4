"""The questions that can be asked of a journal in any store."""

import abc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Self, TypeVar, get_args

import msgspec
from msgspec.structs import astuple

from harness.define.errors import BadValue, JournalError
from harness.define.outcome import FinalStatus
from harness.journal.formats import FORMAT, damaged, read_records
from harness.journal.queries import SQLITE, Queries
from harness.rules import keys
from harness.rules.partitions import Partition
from harness.rules.records import (
    BACKUP,
    LOOPS,
    NEVER_MS,
    OPENED,
    RESTORED,
    RUNS,
    Event,
    EventKind,
    Queued,
    Record,
)

T = TypeVar("T")
FINAL_STATUSES: tuple[str, ...] = get_args(FinalStatus)
STATUSES = ("pending", "held", "running", "waiting", "blocked", "ending", *FINAL_STATUSES)
Dormant = tuple[int, int, str]  # A row's `dormant_until_ms`, `seq` and `id`.
_PAGE_ROWS = 500
_FAR = 2**62
_SIGNAL_ROWS = list[tuple[int, str, str, str | None, str, bool | int, int]]


class _EventRow(msgspec.Struct, array_like=True):
    """Not a tuple, whose annotations msgspec would read again for each query."""

    seq: int
    at_ms: int
    task: str
    kind: EventKind
    detail: str
    previous: int
    stream: str | None


def _pages(names: Sequence[str]) -> Iterator[str]:
    """Names as JSON lists, each short enough for one query."""
    for start in range(0, len(names), _PAGE_ROWS):
        yield msgspec.json.encode(names[start : start + _PAGE_ROWS]).decode()


class NoJournal(JournalError):
    """No runner has made a journal at this place yet, or it has been deleted."""


class Move(msgspec.Struct, frozen=True):
    """The last move that a journal took part in. Both its ends have the same `token`."""

    token: str
    to: str
    state: Literal["leaving", "left", "arrived"]


class Reader(abc.ABC):
    """Read-only queries on what a journal has committed. None needs the application's code.

    A subclass supplies `rows`, over the tables `tasks`, `events` and `signals` of one journal, and
    `queries` unless SQLite's will do.
    """

    name: str
    """What messages call this journal. It never holds a password."""
    queries: Queries = SQLITE
    partition = Partition()
    """The part of a journal that this reads."""
    first_page_rows = _PAGE_ROWS

    @abc.abstractmethod
    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        """Run one query, written as those in `queries` are. Raises `JournalError`."""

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
    def pending_commands(self, holding: str = "") -> list[str]:
        """The commands from clients that no runner has dropped yet, oldest first.

        Only those whose JSON holds the text `holding` are given.
        """

    @abc.abstractmethod
    def has_runner(self) -> bool:
        """Whether a live process has the journal open."""

    def stored_format(self) -> int:
        """The format that the journal has, which a runner can raise between two snapshots."""
        return FORMAT

    def last_move(self) -> Move | None:
        """The move that brought the journal here, or that took it away."""
        return None

    def whole(self) -> "Reader":
        """A reader of all the journal, if this has one partition. It is closed with this."""
        return self

    def partitions(self) -> Sequence["Reader"]:
        """A reader of each partition. Only within one does `seq` say what came first."""
        return [self]

    def reader_of(self, id: str) -> "Reader":
        """The one of `partitions` that has a stored id."""
        return next(each for each in self.partitions() if each is self or each.partition.has(id))

    def serial(self) -> int:
        """A number that no other journal of this name has had, or 0 if the store keeps none."""
        return 0

    def revision(self) -> object:
        """A value that differs after each commit with an event."""
        return self.latest()

    def heads(self, streams: Sequence[str | None]) -> dict[str | None, list[int]]:
        """The last `seq`, or 0, in each of `partitions`: of each stream, and for None of all."""
        latest = self.latest_of([stream for stream in streams if stream is not None])
        for event in self.latest() if None in streams else ():
            latest[None] = event
        return {stream: [latest[stream].seq if stream in latest else 0] for stream in streams}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def read(self, query: Callable[[], T], seconds: float | None = None) -> T:
        """Call `query` inside a snapshot, and again in a new one if that is cut off.

        A store that is out of reach for `seconds` raises `TimeoutError`.
        """
        with self.snapshot():
            return query()

    def glance(
        self,
        streams: Sequence[str],
        ids: Sequence[str],
        seen: object,
        query: Callable[["Reader"], T],
        wanted: float,
    ) -> T:
        """`read`, for a query that asks only for these replies and the ends of this work.

        It asks for neither while the `revision` is `seen`. So a store can fetch all that at once.
        The answer is `wanted` in that many seconds, though a later one is no error.
        """
        return self.read(lambda: query(self))

    def poll(self, query: Callable[["Reader"], T | None], seconds: float | None = None) -> T | None:
        """`read` for one who waits: None while `query` finds nothing, or there's no journal yet.

        If the journal has been moved, then waiting here is in vain, and this raises instead.
        """

        def look() -> T | None:
            if (found := query(self)) is None:
                self.check_not_moved()
            return found

        try:
            return self.read(look, seconds)
        except NoJournal:
            return None

    def check_not_moved(self) -> None:
        """Raise if the journal now lives somewhere else."""
        match self.last_move():
            case Move(state="left", to=to):
                raise JournalError(f"{self.name} was moved to {to}: use it there")
            case Move(state="leaving", to=to):
                raise JournalError(
                    f"{self.name} is being moved to {to}: if that `harness copy` was cut off, run "
                    "it again to finish it"
                )

    def record(self, id: str) -> Record | None:
        """The record with exactly this stored id."""
        found = self._records(self.queries.record, id)
        return found[0] if found else None

    def records_by_id(self, ids: Sequence[str]) -> dict[str, Record]:
        """Those of these stored ids that have a record."""
        if len(ids) == 1:  # Its own query takes half as long.
            return {each.id: each for each in self._records(self.queries.record, *ids)}
        sql = self.queries.records_by_id
        return {each.id: each for page in _pages(ids) for each in self._records(sql, page)}

    def unfinished_among(self, ids: Sequence[str]) -> set[str]:
        """Those of these stored ids whose work has not ended. It reads no record."""
        sql = self.queries.unfinished_among
        return {id for page in _pages(ids) for (id,) in self.rows(sql, (page,))}

    def records(
        self,
        *,
        status: str | Collection[str] | None = None,
        name: str | None = None,
        roots: bool = False,
        since_ms: int | None = None,
        until_ms: int | None = None,
        dormant: bool = True,
    ) -> Iterator[Record]:
        """Records, newest first, read a page at a time. `status` can also be "unfinished".

        Without `dormant`, it skips the parked work that a restart leaves unread.
        """
        wanted = {status} if isinstance(status, str) else set(status or ())
        if unknown := wanted.difference(choices := (*STATUSES, "unfinished")):
            raise BadValue(f"{min(unknown)!r} is not a status: use one of {', '.join(choices)}")
        stored = sorted({each if each in FINAL_STATUSES else "unfinished" for each in wanted})
        tests = ("AND depth = 0 " if roots else "") + self.status_tests(stored, dormant)
        sql = self.queries.records.replace(Queries.FILTERS, tests)
        span = -_FAR if since_ms is None else since_ms, _FAR if until_ms is None else until_ms
        exact = not wanted or "unfinished" in wanted
        before, most = _FAR, self.first_page_rows
        while before:
            page = self._records(sql, before, name, *span, most)
            before, most = page[-1].seq if len(page) == most else 0, min(4 * most, _PAGE_ROWS)
            yield from page if exact else (each for each in page if each.status in wanted)

    def dormant_names(self) -> Iterator[str]:
        """The names that some dormant record has."""
        name = ""
        while found := self.rows(self.queries.dormant_name, (name,)):
            [(name,)] = self.typed(found, list[tuple[str]])
            yield name

    def dormant(self, name: str, after: Dormant | None, limit: int) -> list[Dormant]:
        """The next dormant rows of a name, those that are due first."""
        until_ms, seq, _ = after or (-NEVER_MS, 0, "")
        rows = self.rows(self.queries.dormant, (name, until_ms, seq, limit))
        return self.typed(rows, list[Dormant])

    def status_tests(self, stored: Sequence[str], dormant: bool = True) -> str:
        """The `FILTERS` for rows with any of these values of `status`, or with any at all."""
        tests = ["AND status IN ('" + "', '".join(stored) + "')"] if stored else []
        if indexed := bool(stored) and "completed" not in stored:
            tests.append("AND status != 'completed'")  # Spelled out, so that the index is chosen.
        more = self.queries.awake if not dormant else self.queries.awake_or_not * indexed
        return " ".join([*tests, more] if more and self.stored_format() > 1 else tests)

    def below(self, id: str) -> Iterator[Record]:
        """All that `id` started, at any depth, in the order of their ids."""
        after = id + "/"
        while after:
            # "0" is the character after "/".
            page = self._records(self.queries.records_between, after, id + "0", _PAGE_ROWS)
            after = page[-1].id if len(page) == _PAGE_ROWS else ""
            yield from page

    def resolve(self, id: str) -> Record | None:
        """The record that a person means: by the id given at the start, or by its stored form."""
        return keys.either(id, *map(self.record, keys.meanings(id)))

    def events(
        self, after: int = 0, limit: int = _PAGE_ROWS, *, stream: str | None = None
    ) -> list[Event]:
        """The next events after a cursor, or only the entries of one stream."""
        if stream is None:
            return self._events(self.queries.events, after, limit)
        return self._events(self.queries.entries, stream, after, limit)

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
        if stream is None:
            return self._events(self.queries.last_events, count)[::-1]
        return self._events(self.queries.last_entries, stream, count)[::-1]

    def latest_of(self, streams: Sequence[str]) -> dict[str | None, Event]:
        """The last entry of each of these streams that has one."""
        sql = self.queries.last_entry_of_each
        return {each.stream: each for page in _pages(streams) for each in self._events(sql, page)}

    def history(self, record: Record, limit: int = _PAGE_ROWS) -> list[Event]:
        """The last events of one record, oldest first."""
        found: list[Event] = []
        seq = record.last_event
        while seq and len(found) < limit:
            found += (event := self._events(self.queries.event, seq))
            seq = event[0].previous if event else 0
        return found[::-1]

    def signals(self, *, pending: bool = True) -> list[Queued]:
        """The signals that wait to be received or, without `pending`, all of them."""
        return self._signals(self.queries.pending_signals if pending else self.queries.signals)

    def signals_to(self, task: str) -> list[Queued]:
        """All the signals that one task was sent."""
        return self._signals(self.queries.signals_to, task)

    def signals_between(self, first_seq: int, last_seq: int) -> list[Queued]:
        """The signals from one `seq` to another."""
        return self._signals(self.queries.signals_between, first_seq, last_seq)

    def unfinished_below(self, id: str) -> list[str]:
        """The ids of all unfinished work that `id` started, at any depth."""
        rows = self.rows(self.queries.unfinished_between, (id + "/", id + "0"))
        return [each for (each,) in rows]

    def signalled(self, task: str, key: str) -> bool:
        """Whether a signal with this key was ever sent to this task."""
        return bool(self.rows(self.queries.signalled, (task, key)))

    def left_open(self) -> bool:
        """Whether the last runner hasn't closed the journal: it is still there, or it crashed."""
        return any(event.detail == OPENED for event in self.latest(stream=RUNS))

    def loops(self) -> list[str]:
        """The event loops that runners have used, with that of the last runner last."""
        return [entry.detail.strip('"') for entry in self.latest(2, stream=LOOPS)]

    def awaits_restore(self) -> bool:
        """Whether this is a backup that no operator has let run yet."""
        return any(entry.detail == BACKUP for entry in self.latest(stream=RESTORED))

    def _records(self, sql: str, *given: Any) -> list[Record]:
        format, rows = self.read(lambda: (self.stored_format(), self.rows(sql, given)))
        return read_records(self.name, format, rows)

    def _events(self, sql: str, *given: Any) -> list[Event]:
        rows = self.rows(sql, given)  # Checking them costs more than a query that finds none.
        return [Event(*astuple(row)) for row in self.typed(rows, list[_EventRow])] if rows else []

    def _signals(self, sql: str, *given: Any) -> list[Queued]:
        rows = self.typed(self.rows(sql, given), _SIGNAL_ROWS)
        return [Queued(*row[:5], bool(row[5]), row[6]) for row in rows]

    def decoded(self, entry: Event, shape: Any) -> Any:
        """What an entry of one of the runner's own streams holds."""
        try:
            return msgspec.json.decode(entry.detail, type=shape)
        except msgspec.DecodeError as error:
            raise damaged(self.name, f"{entry.stream} can't be read: {error}") from error

    def typed(self, rows: list[tuple[Any, ...]], shape: type[T]) -> T:
        """Rows, checked. SQLite has no checksums, and gives whatever a damaged page holds."""
        try:
            return msgspec.convert(rows, shape)
        except msgspec.ValidationError as error:
            raise damaged(self.name, f"a row can't be read: {error}") from error
