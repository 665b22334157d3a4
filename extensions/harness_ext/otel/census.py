"""Counts the work of a process's journals, on the thread that collects metrics."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import attrs

from harness import Harness, JournalError
from harness.journal import NoJournal, Reader
from harness_ext.otel.recorder import is_a_workers

_LET_GO_KEPT = 100
_ANSWER_SECONDS_MAX = 1  # All the application's other metrics wait for a collection.
_LONG_COUNT_SECONDS = 1
_REST_PER_LONG_COUNT = 10


@attrs.define
class Figures:
    """How much work there is of each kind, and when the oldest of each status was started."""

    counts: Counter[str] = attrs.field(factory=Counter)
    oldest_ms: dict[str, int] = attrs.field(factory=dict)

    @classmethod
    def of(cls, partition: Reader) -> "Figures":
        """Read all that isn't completed."""
        counts, oldest_ms = Counter[str](), dict[str, int]()
        for record in partition.records(status=("unfinished", "failed", "aborted", "orphaned")):
            counts["in doubt"] += record.in_doubt
            if record.ended_ms is None and record.has_code:
                counts[status := record.status] += 1
                counts["unfinished"] += 1
                oldest_ms[status] = min(record.created_ms, oldest_ms.get(status, 2**62))
        return cls(counts, oldest_ms)


@attrs.define(eq=False)
class _Journal:
    """A whole journal, however many of its partitions are open here."""

    reopen: Callable[[], Reader]
    now_ms: Callable[[], int]
    open: int = 0
    _parts: dict[int, tuple[int, Figures]] = attrs.field(factory=dict)  # As of some `seq`.
    _rests_until: float = 0

    def figures(self) -> list[Figures]:
        """Those of each partition. It counts again where anything has happened."""
        if (began := time.monotonic()) >= self._rests_until:
            with self.reopen() as whole:
                self._count(whole)
            if (seconds := time.monotonic() - began) > _LONG_COUNT_SECONDS:
                self._rests_until = time.monotonic() + _REST_PER_LONG_COUNT * seconds
        return [figures for _, figures in self._parts.values()]

    def _count(self, whole: Reader) -> None:
        move, partitions, heads = whole.read(
            lambda: (whole.last_move(), whole.partitions(), whole.heads([None])[None]),
            _ANSWER_SECONDS_MAX,
        )
        if move is not None and move.state != "arrived":
            raise NoJournal(f"{whole.name} has been moved")
        before = self._parts if len(self._parts) == len(heads) else {}
        self._parts = {
            n: before[n] if n in before and before[n][0] == seq else (seq, Figures.of(partition))
            for n, (partition, seq) in enumerate(zip(partitions, heads, strict=True))
        }


class Census:
    """A worker lets go of a journal whose work only waits, so it goes on counting the last few."""

    def __init__(self) -> None:
        self._journals: dict[object, _Journal] = {}
        self._let_go: dict[object, None] = {}
        self._lock = threading.Lock()  # Never held during a read.

    @contextmanager
    def including(self, h: Harness) -> Iterator[None]:
        """Count the journal of a harness that is open for the length of the block."""
        whole, stays = h.journal.whole(), is_a_workers(h)
        key = whole.name
        with self._lock:
            if (journal := self._journals.get(key)) is None:
                journal = self._journals[key] = _Journal(whole.reopen, h.now_ms)
            if stays:  # With no reference to the harness. A closed reader can make another.
                with whole.reopen() as reader:
                    journal.reopen, journal.now_ms = reader.reopen, _now_ms
            journal.open += 1
            self._let_go.pop(key, None)
        try:
            yield
        finally:
            with self._lock:
                journal.open -= 1
                if not journal.open:
                    self._let_go[key] = None
                    if not stays:
                        self._forget(key)
                    elif len(self._let_go) > _LET_GO_KEPT:
                        self._forget(next(iter(self._let_go)))

    def _forget(self, key: object) -> None:
        if key in self._let_go:
            del self._let_go[key], self._journals[key]

    def take(self) -> tuple[Counter[str], Counter[str]] | None:
        """The counts, and the ages in ms. None if there is no journal."""
        with self._lock:
            journals = self._journals.copy()
        counts, ages_ms, found = Counter[str](), Counter[str](), False
        for key, journal in journals.items():
            try:
                parts = journal.figures()
            except NoJournal:
                with self._lock:
                    self._forget(key)
            except (JournalError, TimeoutError):
                if key in self._journals:  # No figure is better than one that hides a journal.
                    raise
            else:
                found, now_ms = True, journal.now_ms()
                for part in parts:
                    counts += part.counts
                    ages_ms |= Counter({each: now_ms - ms for each, ms in part.oldest_ms.items()})
        return (counts, ages_ms) if found else None


def _now_ms() -> int:
    return round(time.time() * 1000)
