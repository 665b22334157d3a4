"""What the scheduler needs from a place that keeps journals."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import msgspec

from harness.define.errors import JournalError
from harness.define.policies import Bounds
from harness.journal.formats import FORMAT, read_records
from harness.journal.reader import Move, Reader
from harness.journal.sharing import SharedLimits
from harness.journal.wanted import Wanted
from harness.rules.records import Event, Queued, Record, encode_record

Sync = Literal["full", "normal"]


class Batch(msgspec.Struct):
    """The changes of one commit, which are stored all together or not at all."""

    inserted: dict[str, Record] = {}
    updated: dict[str, Record] = {}
    events: list[Event] = []
    signals: list[Queued] = []
    consumed: list[int] = []
    """Signals, by `seq`, that are no longer pending. They may be among `signals`."""
    forgotten: list[str] = []
    """Roots whose records and signals are deleted, with all below them, before the rest applies."""
    erased: list[int] = []
    """Events, by `seq`, that are deleted, before the rest applies."""
    dropped: list[int] = []
    """Single records and signals, by `seq`, that are deleted, before the rest applies."""
    posted: list[tuple[str, str]] = []
    """Commands for other partitions, each after a stored id that says which."""

    @property
    def deletes(self) -> bool:
        """Whether it deletes anything."""
        return bool(self.forgotten or self.erased or self.dropped)

    @property
    def ids(self) -> list[str]:
        """The work whose records it stores, or that it has a signal for."""
        return [*self.inserted, *self.updated, *(signal.task for signal in self.signals)]

    @property
    def rows(self) -> int:
        """How many rows it adds or rewrites."""
        return len(self.inserted) + len(self.updated) + len(self.events) + len(self.signals)

    def parts(self, rows: int) -> Iterator["Batch"]:
        """Batches of at most this many `rows` that do the same, one after another."""
        yield Batch(forgotten=self.forgotten, erased=self.erased, dropped=self.dropped)
        inserted, updated = iter(self.inserted.items()), iter(self.updated.items())
        while records := dict(itertools.islice(inserted, rows)):
            yield Batch(inserted=records)
        while records := dict(itertools.islice(updated, rows)):
            yield Batch(updated=records)
        for at in range(0, len(self.events), rows):
            yield Batch(events=self.events[at : at + rows])
        for at in range(0, len(self.signals), rows):
            yield Batch(signals=self.signals[at : at + rows])
        yield Batch(consumed=self.consumed, posted=self.posted)

    def inserted_rows(
        self, encode: Callable[[Record], bytes] = encode_record
    ) -> list[tuple[Any, ...]]:
        """(seq, id, depth, name, status, created_ms, record, dormant_until_ms) for each new one."""
        return [
            (
                r.seq,
                r.id,
                r.id.count("/"),
                r.name,
                "unfinished" if r.ended_ms is None else r.status,
                r.created_ms,
                encode(r),
                r.wait and r.dormant_until_ms,
            )
            for r in self.inserted.values()
        ]


class Store(Reader):
    """A journal that is open for its one runner. Every method raises `JournalError` on failure.

    It is in today's format. Queries must work while `commit` runs on another thread.
    """

    remote = False
    """Whether a commit waits on a network, and so never runs on the event loop."""
    doorbell: int | None = None
    """A descriptor that becomes readable when a command comes. Without one, the runner polls."""
    limits: SharedLimits | None = None
    """Where slots and exclusive keys come from, if other runners share them."""
    drops_later = False
    """Whether `drop_commands` waits for nothing, and they are gone by the next commit."""
    outlives_close = False
    """Whether a worker has it, which gives it up after the harness has called `close`."""
    seq_floor = 0
    """Each new `seq` is above this, so that no two partitions give out the same."""
    COMMANDS_AT_ONCE = 500
    COMMAND_BYTES_AT_ONCE = 16 * 2**20
    """`commands` stops at the one that reaches either bound, so any backlog fits in memory."""

    def has_runner(self) -> bool:
        return True

    def connect(self, bounds: Bounds) -> Any:
        """An `AsyncClient` of the whole journal, if this is one of several partitions."""
        raise NotImplementedError

    @property
    def is_read_ahead(self) -> bool:
        """Whether a remote store has in memory what a recovery is likely to read."""
        return False

    def lacks(self, wanted: Wanted) -> bool:
        """Whether reading this would wait on a network. It never waits itself."""
        return False

    def fetch(self, wanted: Wanted) -> None:
        """Bring this into memory, and keep it there for a while, as later commits change it."""

    def confirm(self) -> None:
        """Raise unless this is still the one runner. A store that can be taken over checks here."""

    def pending_commands(self, holding: str = "") -> list[str]:
        with self.reopen() as reader:
            return reader.pending_commands(holding)

    def mark_moved(self, move: Move) -> None:
        """Store durably that the journal is going or gone. It then refuses runners and commands."""
        raise JournalError(f"{self.name} is in a store that can't record a move: back it up")

    def _records(self, sql: str, *given: Any) -> list[Record]:
        return read_records(self.name, FORMAT, self.rows(sql, given))

    @abc.abstractmethod
    def stage(self, batch: Batch) -> None:
        """Do the part of a commit that doesn't wait for a disk or a network.

        A large commit is staged as several batches, which are stored in order and all together.
        """

    @abc.abstractmethod
    def commit(self) -> None:
        """Make what is staged durable. After a failure, it may or may not be stored."""

    @abc.abstractmethod
    def commands(self) -> list[tuple[int, str]]:
        """Quieten the doorbell, and give the oldest commands from clients as (number, JSON)."""

    def share_commit(self, done: Callable[[bool], object]) -> None:
        """Try to commit what is staged with no thread. Unless `done` gets True, `commit` must."""
        done(False)

    def fetch_commands(self, done: Callable[[list[tuple[int, str]] | None], object]) -> None:
        """Try to give `done` what `commands` would, with no thread. It may get None."""
        done(None)

    def knows_unanswered(self, commands: list[tuple[int, str]]) -> bool:
        """Whether `latest_of` can tell, with no network, that these have no replies."""
        return False

    def commands_after(self, number: int) -> list[tuple[int, str]] | None:
        """As `commands`, without those up to one that it gave. None if those must be dropped first.

        Only a store whose commands appear in the order of their numbers can offer this.
        """
        return None

    @abc.abstractmethod
    def drop_commands(self, numbers: list[int]) -> None:
        """Remove commands whose effects are committed."""

    @abc.abstractmethod
    def release_space(self) -> bool:
        """Give back some of the space of deleted rows, between commits. True if more is left."""

    def wipe(self) -> bool:
        """Clear the store's files of deleted rows, between commits. False to be asked again."""
        return True


class Inbox(Protocol):
    """Where other processes leave commands, whether or not a runner is up."""

    def awaits_migration(self, seconds: float | None = None) -> bool:
        """Whether a runner of an older format may be the one to take its commands."""

    def put(self, *commands: str, seconds: float | None = None) -> dict[int, str] | None:
        """Store commands durably and in order, in one commit, and ring the runner's doorbell.

        If the journal has partitions, this gives the `uid` of the last command for each alone.
        A store that is out of reach for `seconds` raises `TimeoutError`, and may have them.
        """

    def pending(self) -> list[tuple[int, str]]:
        """The commands that no runner has dropped yet, oldest first."""

    def close(self) -> None:
        """Let go of the inbox."""


class Draft(Protocol):
    """A new journal, of which nobody can find any part until it is published."""

    def add(self, batch: Batch) -> None:
        """Add records, events and signals."""

    def publish(self, commands: Iterable[str], move: Move | None) -> None:
        """Make all of it durable and visible in one step."""


class Backend(Protocol):
    """What an entry point of the group `harness.stores` names, for the URL scheme of its name."""

    def open_store(self, url: str, sync: Sync, *, moved_ok: bool = False) -> Store: ...
    def open_reader(self, url: str, *, missing_ok: bool = False) -> Reader: ...
    def open_inbox(self, url: str) -> Inbox: ...
    def partitions_of(self, url: str) -> list[str]: ...
    def open_draft(self, url: str) -> AbstractContextManager[Draft]: ...
