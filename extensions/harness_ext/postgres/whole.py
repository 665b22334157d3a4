"""Reads all the partitions of a journal as one. With a single one, it adds nothing to any query."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import msgspec

from harness import BadValue
from harness.extend import storable
from harness.journal import FORMAT, REPLIES, Event, NoJournal, Reader, Record, Reply, partitions
from harness_ext.postgres.address import Place, Server
from harness_ext.postgres.connection import Rows
from harness_ext.postgres.glance import GLANCE, Glance
from harness_ext.postgres.queries import POSTGRES, in_all_partitions
from harness_ext.postgres.reader import PostgresReader, Snapshot

T = TypeVar("T")
_LAST_SEQS = """SELECT given, (SELECT array_agg(coalesce((
        SELECT seq FROM harness.events WHERE journal = part AND stream = given
            AND harness.head(stream) = harness.head(given) AND hashtext(stream) = hashtext(given)
        ORDER BY seq DESC LIMIT 1
    ), 0) ORDER BY number) FROM unnest({0}::bigint[]) WITH ORDINALITY parts (part, number))
    FROM json_array_elements_text({1}) given"""
_LAST_SEQS_OF_ALL = """SELECT NULL, array_agg(coalesce((
        SELECT seq FROM harness.events WHERE journal = part ORDER BY seq DESC LIMIT 1
    ), 0) ORDER BY number) FROM unnest({0}::bigint[]) WITH ORDINALITY parts (part, number)"""
_LAST_AT_SLOTS = """SELECT found.* FROM json_each_text({1}) given (name, slot), LATERAL (
    SELECT seq, at_ms, task, kind, detail, previous, stream FROM harness.events
    WHERE journal = harness.home({0}, slot::integer) AND stream = name
        AND harness.head(stream) = harness.head(name) AND hashtext(stream) = hashtext(name)
    ORDER BY seq DESC LIMIT 1) found"""
_slot_of = functools.lru_cache(4096)(partitions.slot_of)
_AS_THEY_ARE = {_LAST_SEQS, _LAST_SEQS_OF_ALL, _LAST_AT_SLOTS}


class _Part(PostgresReader):
    """One partition, read in the snapshots of the whole."""

    first_page_rows = 8  # A merge needs the first of each, and perhaps no more.

    def __init__(self, whole: "WholeReader", partition: partitions.Partition) -> None:
        vars(self).update(vars(whole), partition=partition, _opened=ExitStack())


class WholeReader(PostgresReader):
    """What comes from several partitions is in order of time, by their owners' clocks."""

    def __init__(self, server: Server, place: Place) -> None:
        super().__init__(server, place.journal)
        self._unchecked: Place | None = place

    def _check(self, seen: Snapshot) -> None:
        # Only at first. Whoever is reading when the count is raised can go on.
        if self._unchecked is not None:
            self._unchecked.check_count(self.name, seen.of)
            self._unchecked = None

    def _aim(self, sql: str, seen: Snapshot) -> tuple[str, Any]:
        if seen.of == 1:
            return super()._aim(sql, seen)
        return sql if sql in _AS_THEY_ARE else in_all_partitions(sql), seen.ids

    def _is_one(self) -> bool:
        return self._seen().of == 1

    def reopen(self) -> Reader:
        return WholeReader(self._database.server, Place(self.journal))

    def partitions(self) -> Sequence[Reader]:
        if (count := self._seen().of) == 1:
            return [self]
        return [_Part(self, partitions.Partition(number, count)) for number in range(count)]

    def serial(self) -> int:
        return int(self._seen().ids[1:-1].split(",")[0])

    def revision(self) -> object:
        return self._seen().revision

    def glance(
        self,
        streams: Sequence[str],
        ids: Sequence[str],
        seen: object,
        query: Callable[[Reader], T],
        wanted: float,
    ) -> T:
        database, slots = self._database, {each: partitions.slot_in(each) for each in streams}
        if self._unchecked or database.format != FORMAT or None in slots.values():
            return super().glance(streams, ids, seen, query, wanted)
        given = self.journal, seen, _json(slots), _json({id: _slot_of(id) for id in ids})
        rows = database.run(lambda it: it.call(GLANCE, given), writes=False, wanted=wanted)
        if not rows:
            raise NoJournal(f"there is no journal at {self.name}")
        return query(Glance(self.name, rows))

    def heads(self, streams: Sequence[str | None]) -> dict[str | None, list[int]]:
        def query() -> dict[str | None, list[int]]:
            if self._is_one():
                return super(WholeReader, self).heads(streams)
            named = [storable(stream) for stream in streams if stream is not None]
            rows: Rows = self.rows(_LAST_SEQS, [_json(named)]) if named else []
            found: dict[str | None, list[int]] = dict(
                rows + (self.rows(_LAST_SEQS_OF_ALL) if None in streams else [])
            )
            return {stream: found[stream and storable(stream)] for stream in streams}

        return self.read(query)

    def records(self, **wanted: Any) -> Iterator[Record]:
        if len(parts := self.partitions()) == 1:
            return super().records(**wanted)
        newest_first = (part.records(**wanted) for part in parts)
        return heapq.merge(*newest_first, key=lambda record: record.created_ms, reverse=True)

    def events(self, after: int = 0, limit: int = 500, *, stream: str | None = None) -> list[Event]:
        def query() -> list[Event]:
            if self._is_one():
                return super(WholeReader, self).events(after, limit, stream=stream)
            parts = self._writers_of(stream)
            if after and len(parts) > 1:
                raise BadValue(
                    "these events are in several partitions, so one `after` can't say how far each "
                    "was read: read each of `partitions()`, or use a client's `watch`"
                )
            return [*_by_time(part.events(after, limit, stream=stream) for part in parts)][:limit]

        return self.read(query)

    def entries(self, stream: str, after: int = 0) -> Iterator[Event]:
        if self._is_one() or after:
            return super().entries(stream, after)
        return _by_time(part.entries(stream) for part in self._writers_of(stream))

    def _writers_of(self, stream: str | None) -> list[Reader]:
        parts, heads = self.read(lambda: (self.partitions(), self.heads([stream])[stream]))
        return [part for part, head in zip(parts, heads, strict=True) if head or stream is None]

    def latest(self, count: int = 1, *, stream: str | None = None) -> list[Event]:
        def query() -> list[Event]:
            events = super(WholeReader, self).latest(count, stream=stream)
            if self._is_one():
                return events
            return sorted(set(events), key=lambda event: (event.at_ms, event.seq))[-count:]

        return self.read(query)

    def latest_of(self, streams: Sequence[str]) -> dict[str | None, Event]:
        return self.read(functools.partial(self._latest_of, streams)) if streams else {}

    def _latest_of(self, streams: Sequence[str]) -> dict[str | None, Event]:
        if (count := self._seen().of) == 1:
            return super().latest_of(streams)
        slots = {s: partitions.slot_in(s) if s.startswith(REPLIES) else None for s in streams}
        known = {stream: slot for stream, slot in slots.items() if slot is not None}
        events = self._events(_LAST_AT_SLOTS, _json(known)) if known else []
        if others := [stream for stream in slots if stream not in known]:
            events += self._events(POSTGRES.last_entry_of_each, _json(others))
        lasts = defaultdict(list)
        for event in events:
            lasts[event.stream or ""].append(event)
        found: dict[str | None, Event] = {}
        for stream, each in lasts.items():
            if not (stream.startswith(REPLIES) and stream.endswith(partitions.EVERYWHERE)):
                found[stream] = max(each, key=lambda event: event.at_ms)
            elif len(each) == count:
                found[stream] = _one_reply(set(each))
        return found

    def left_open(self) -> bool:
        parts = self.partitions()
        return super().left_open() if len(parts) == 1 else any(part.left_open() for part in parts)

    def awaits_restore(self) -> bool:
        if len(parts := self.partitions()) == 1:
            return super().awaits_restore()
        return any(part.awaits_restore() for part in parts)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _by_time(parts: Iterator[Any]) -> Iterator[Event]:
    given: set[int] = set()  # When a partition is divided, both halves get some of its entries.
    for event in heapq.merge(*parts, key=lambda event: event.at_ms):
        if event.task or event.seq not in given:
            given.update(() if event.task else (event.seq,))
            yield event


def _one_reply(events: set[Event]) -> Event:
    """The reply to a command that every partition has applied: a refusal, or the sum of counts."""
    replies = [msgspec.json.decode(event.detail, type=Reply) for event in events]
    refusal = next((reply for reply in replies if reply.error), None)
    reply = refusal or Reply(sum(reply.result for reply in replies))
    return msgspec.structs.replace(max(events, key=lambda e: e.at_ms), detail=_json(reply))
