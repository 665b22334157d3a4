"""Follows the events of a journal, whose partitions each have an order of their own."""

import heapq
from typing import NamedTuple

from harness.define.errors import BadValue
from harness.journal.reader import Reader
from harness.rules.records import Event


def is_past(heads: list[int], seqs: list[int]) -> bool:
    """Whether any partition has got further. A new one begins where the one it came from was."""
    return any(head > seqs[number % len(seqs)] for number, head in enumerate(heads))


def checked(after: int, last_seq: int = 2**62) -> int:
    """A watcher's `after`. One that no event had would make it skip events in silence."""
    if type(after) is not int or after < 0:
        raise BadValue(f"`after` is an event's `seq` or an item's `cursor`, not {after!r:.100}")
    if after > last_seq:
        raise BadValue(
            "`after` is past the last event, so it is from another journal, or from before this "
            "one was restored: watch from 0 or from now"
        )
    return after


class Origin(NamedTuple):
    """Tells a journal from a later one of the same name, by its oldest event and its `serial`."""

    serial: int
    seq: int
    at_ms: int

    @classmethod
    def of(cls, reader: Reader) -> "Origin | None":
        """None if the journal has no event. Call this in a snapshot."""
        oldest = (event for part in reader.partitions() for event in part.events(0, 1))
        return next((cls(reader.serial(), event.seq, event.at_ms) for event in oldest), None)

    def leads_to(self, later: "Origin | None") -> bool:
        """Whether both are of one journal, which may have lost its oldest events in between."""
        if later is None or self.serial:
            return later is not None and later.serial == self.serial
        return later == self or later.seq > self.seq


class Cursor:
    """Gives all events, or the entries of a stream, that come after a `seq` in each partition."""

    def __init__(self, seqs: list[int], stream: str | None = None) -> None:
        self.seqs, self._stream = seqs, stream
        self._ends: list[int] | None = None

    @classmethod
    def after(cls, reader: Reader, seq: int, stream: str | None) -> "Cursor":
        """The cursor that one number stands for. It is refused if that doesn't say enough."""
        found = reader.heads([*{stream, None}])
        heads, seq = found[stream], checked(seq, max(found[None]))
        if len(heads) == 1 or not seq:
            return cls([seq], stream)
        if stream is None or sum(map(bool, heads)) > 1 or 0 < max(heads) < seq:
            raise BadValue(
                f"{'the events' if stream is None else f'the entries of {stream!r}'} are in "
                "several partitions, so one `after` can't say how far each was read: watch from 0 "
                "or from now, or watch a stream that only work with one key writes to"
            )
        return cls([seq if head else 0 for head in heads], stream)

    @property
    def is_over(self) -> bool:
        """Whether it has been given an end, and has come to that."""
        return self._ends is not None and not is_past(self._ends, self.seqs)

    def end_here(self, reader: Reader) -> None:
        """Give nothing that is committed later, unless it has an end already."""
        self._ends = self._ends or reader.heads([self._stream])[self._stream]

    def end_with(self, reader: Reader, id: str) -> None:
        """Stop where the work with this stored id ended, if it has. Call this in a snapshot."""
        if self._ends is None and not reader.unfinished_among([id]):
            self._ends = reader.heads([self._stream])[self._stream]
            if (ended := reader.record(id)) is not None:
                own = 0 if len(self._ends) == 1 else reader.reader_of(id).partition.number
                self._ends[own] = min(self._ends[own], ended.last_event)

    def peek(self, reader: Reader) -> tuple[list[Event], list[int]]:
        """The next events, each partition's in order, and the `seqs` for after them."""
        parts, pages = reader.partitions(), []
        seqs = [self.seqs[number % len(self.seqs)] for number in range(len(parts))]
        heads = reader.heads([self._stream])[self._stream] if len(parts) > 1 else [seqs[0] + 1]
        for number, part in enumerate(parts):
            found = heads[number] > seqs[number]
            page = part.events(seqs[number], stream=self._stream) if found else []
            end = self._ends[number % len(self._ends)] if self._ends else None
            pages.append([event for event in page if end is None or event.seq <= end])
            seqs[number] = page[-1].seq if page else max(seqs[number], end or 0)
        return [*heapq.merge(*pages, key=lambda event: event.at_ms)], seqs
