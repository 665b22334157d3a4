"""What an owner remembers of its journal, so that the event loop needn't wait for a read.

Nobody else writes to the journal, so a copy that takes in each commit stays true.
"""

import bisect
import operator
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import attrs
from msgspec.structs import replace

from harness.journal import Batch, Event, Queued, Record, encode_record

_ROW_BYTES = 600  # About what the objects of a row take, beside its texts.
_RESTING_BYTES_MAX = 2 * 2**20
_BUSY_BYTES_MAX = 256 * 2**20  # For all the journals of a process.
_TAIL_BYTES_MAX = 2**20
# The runner holds the large values of work that is awake, so forgetting those frees little.
_AWAKE_BYTES_MAX = 2**16
_TURNS_SPARED = 4  # What was just fetched must last until it is read.
_SEQ = operator.attrgetter("seq")


def lineage(id: str) -> Iterator[str]:
    """An id, and then those above it."""
    while id:
        yield id
        id = id.rpartition("/")[0]


@attrs.define(eq=False)
class Tree:
    """What is known of a root and all below it."""

    name: str
    records: dict[str, Record | None] = attrs.field(factory=dict)
    whole: set[str] = attrs.field(factory=set)
    """The ids of work whose signals are all here, as are all records and signals below it."""
    signals: dict[int, Queued] = attrs.field(factory=dict)
    keys: dict[tuple[str, str], bool] = attrs.field(factory=dict)
    awake: set[str] = attrs.field(factory=set)
    sizes: dict[int, int] = attrs.field(factory=dict)  # By `seq`.
    surveyed: bool = False  # Whether it is whole, or has been found too large for that.
    too_large: set[str] = attrs.field(factory=set)
    bytes: int = 0
    spared_until: int = 0

    def is_whole(self, id: str) -> bool:
        """Whether all is known of some work and of what it started."""
        return self.name in self.whole or not self.whole.isdisjoint(lineage(id))

    def knows(self, id: str) -> bool:
        """Whether `records.get` is right about an id."""
        return id in self.records or self.is_whole(id)


@attrs.define(eq=False)
class Tail:
    """All the entries of a stream after `floor`, which is 0 if there are no others."""

    name: str
    floor: int
    entries: list[Event] = attrs.field(factory=list)
    too_large: bool = False
    bytes: int = 0
    spared_until: int = 0


class Memory:
    """Hold `lock` to use it. What hasn't been used for longest goes first, and busy trees last."""

    _all: WeakSet["Memory"] = WeakSet()

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.trees: dict[str, Tree] = {}
        self.tails: dict[str, Tail] = {}
        self.last_event: list[Event] | None = None
        self._homes: dict[int, tuple[Tree, str]] = {}  # Of each record and signal, by `seq`.
        self._tails_by_seq: dict[int, Tail] = {}
        self._resting = OrderedDict[Tree | Tail, int]()  # With the bytes that it is counted for.
        self._busy = OrderedDict[Tree | Tail, int]()
        self._resting_bytes = self._busy_bytes = self._turn = 0
        self._missed: dict[object, list[Batch]] = {}
        self._all.add(self)

    def tree(self, id: str) -> Tree:
        """The tree that an id is in, which is made if need be."""
        name = id.partition("/")[0]
        return self.trees.get(name) or self.trees.setdefault(name, Tree(name))

    @contextmanager
    def fetching(self) -> Iterator[list[Batch]]:
        """Gives the commits that come during a fetch, to be taken in again after its rows."""
        with self.lock:
            missed = self._missed[token := object()] = []
        try:
            yield missed
        finally:
            with self.lock:
                del self._missed[token]

    def spare(self, ids: Iterable[str]) -> None:
        """Keep the small trees that are wanted along with a fetch, which might push them out."""
        with self.lock:
            for id in ids:
                if (tree := self.trees.get(id.partition("/")[0])) and tree.bytes <= _TAIL_BYTES_MAX:
                    tree.spared_until = self._turn + _TURNS_SPARED

    def commit(self, batches: list[Batch]) -> None:
        """Take in a commit that has been stored."""
        with self.lock:
            for missed in self._missed.values():
                missed += batches
            self.take_in(batches, [])

    def take_in(self, batches: list[Batch], fetched: Iterable[Tree | Tail]) -> None:
        """Apply some commits, for the first time or again, and let go of what is too much."""
        changed = dict.fromkeys(fetched)
        for each in changed:
            each.spared_until = self._turn + _TURNS_SPARED
        for batch in batches:
            if batch.forgotten or batch.dropped or batch.erased:
                self._delete(batch)
            for record in batch.inserted.values():
                if not (tree := self.tree(record.id)).is_whole(record.id):
                    tree.whole.add(record.id)
                    tree.surveyed |= record.id == tree.name
            for records in (batch.inserted, batch.updated):
                for record in records.values():
                    changed[self.put_record(record)] = None
            for signal in batch.signals:
                changed[self.put_signal(signal)] = None
            for seq in batch.consumed:
                if seq in self._homes and seq in (signals := self._homes[seq][0].signals):
                    signals[seq] = replace(signals[seq], pending=False)
            for event in batch.events if self.tails else ():
                if (tail := self.tails.get(event.stream or "")) and event.seq > tail.floor:
                    self.put_entry(tail, event)
                    changed[tail] = None
            if batch.events:
                self.last_event = [max(*batch.events, *self.last_event or batch.events, key=_SEQ)]
        self._turn += 1
        for each in changed:
            self._cut_down(each)
        if (excess := self._resting_bytes - _RESTING_BYTES_MAX) > 0:
            self._resting_bytes -= self._trim(self._resting, excess)
        if (excess := self._busy_bytes - self._busy_bytes_max) > 0:
            self._busy_bytes -= self._trim(self._busy, excess)

    def put_record(self, record: Record) -> Tree:
        """Remember a record."""
        awake = record.ended_ms is None and not (record.wait and record.dormant_until_ms)
        size = sum(map(len, record.apart.values())) if record.apart else len(encode_record(record))
        size = min(size, _AWAKE_BYTES_MAX) if awake and record.apart else size
        tree = self._weigh(record.seq, record.id, size)
        tree.records[record.id] = record
        (tree.awake.add if awake else tree.awake.discard)(record.id)
        return tree

    def put_signal(self, signal: Queued) -> Tree:
        """Remember a signal."""
        tree = self._weigh(signal.seq, signal.task, len(signal.value))
        tree.signals[signal.seq] = signal
        if signal.key is not None:
            tree.keys[signal.task, signal.key] = True
        return tree

    def put_absent(self, id: str) -> Tree:
        """Remember that an id has no record, unless one is known."""
        if id not in (tree := self.tree(id)).records:
            tree.records[id] = None
            tree.bytes += _ROW_BYTES + len(id)
        return tree

    def put_free(self, root: str) -> Tree:
        """Remember that no work has this id, and so none is below it."""
        (tree := self.put_absent(root)).whole.add(root)
        tree.surveyed = True
        return tree

    def put_entry(self, tail: Tail, entry: Event) -> None:
        """Remember an entry."""
        if entry.seq not in self._tails_by_seq:
            self._tails_by_seq[entry.seq] = tail
            bisect.insort(tail.entries, entry, key=_SEQ)
            tail.bytes += _ROW_BYTES + len(entry.detail)

    def _weigh(self, seq: int, id: str, size: int) -> Tree:
        tree, size = self.tree(id), size + _ROW_BYTES
        tree.bytes += size - tree.sizes.get(seq, 0)
        tree.sizes[seq], self._homes[seq] = size, (tree, id)
        return tree

    def _delete(self, batch: Batch) -> None:
        for id in batch.forgotten:
            if tree := self.trees.get(id.partition("/")[0]):
                homes = ((seq, self._homes[seq][1]) for seq in tree.sizes)
                self._drop([seq for seq, each in homes if id in lineage(each)])
                tree.keys = {k: sent for k, sent in tree.keys.items() if id not in lineage(k[0])}
        self._drop(batch.dropped)
        for seq in batch.erased:
            if tail := self._tails_by_seq.pop(seq, None):
                entry = tail.entries.pop(bisect.bisect_left(tail.entries, seq, key=_SEQ))
                tail.bytes -= _ROW_BYTES + len(entry.detail)
            if self.last_event and self.last_event[0].seq == seq:
                self.last_event = None

    def _drop(self, seqs: list[int]) -> None:
        for seq in seqs:
            if seq in self._homes:
                tree, id = self._homes.pop(seq)
                tree.bytes -= tree.sizes.pop(seq)
                if (signal := tree.signals.pop(seq, None)) is None:
                    tree.records.pop(id, None)
                    tree.awake.discard(id)
                else:
                    tree.keys.pop((id, signal.key or ""), None)

    def note_use(self, used: Tree | Tail) -> None:
        """Put something last in line to be forgotten."""
        self._resting_bytes -= self._resting.pop(used, 0)
        self._busy_bytes -= self._busy.pop(used, 0)
        size = used.bytes + _ROW_BYTES
        if isinstance(used, Tree) and used.awake:
            self._busy[used] = size
            self._busy_bytes += size
        else:
            self._resting[used] = size
            self._resting_bytes += size

    @property
    def _busy_bytes_max(self) -> int:
        return _BUSY_BYTES_MAX // len(self._all)

    def _cut_down(self, changed: Tree | Tail) -> None:
        """One that keeps growing is always the last in line, and mustn't push out all the rest."""
        first_to_go = False
        if changed.bytes > _TAIL_BYTES_MAX and changed.spared_until < self._turn:
            if isinstance(changed, Tail):
                self._forget_entries(changed, changed.bytes - _TAIL_BYTES_MAX // 2)
            else:
                first_to_go = not changed.awake or changed.bytes > self._busy_bytes_max // 2
        self.note_use(changed)
        if first_to_go:
            (self._busy if changed in self._busy else self._resting).move_to_end(changed, False)

    def _forget_entries(self, tail: Tail, size: int) -> None:
        count, left = 0, tail.bytes - size
        while tail.bytes > left:
            entry, count = tail.entries[count], count + 1
            del self._tails_by_seq[entry.seq]
            tail.floor, tail.bytes = entry.seq, tail.bytes - _ROW_BYTES - len(entry.detail)
        del tail.entries[:count]
        tail.too_large = False

    def _trim(self, line: OrderedDict[Tree | Tail, int], excess: int) -> int:
        freed = 0
        while freed < excess and (first := next(iter(line))).spared_until < self._turn:
            freed += line.pop(first)
            if isinstance(first, Tail):
                self._forget_entries(self.tails.pop(first.name), first.bytes)
            else:
                del self.trees[first.name]
                for seq in first.sizes:
                    del self._homes[seq]
        return freed
