"""The reads of a host, written once for `Harness` and for clients."""

import itertools
from collections.abc import Collection
from typing import Any

import attrs

from harness.define.handle import Handle
from harness.define.questions import Question
from harness.journal.reader import Reader
from harness.rules import loading
from harness.rules.records import Event, Record
from harness.rules.schedules import SCHEDULES, ScheduleState


def record(reader: Reader, target: str | Handle[Any]) -> Record | None:
    """The record that a host means: by a handle, the id it gave, or a stored id."""
    return reader.record(target.id) if isinstance(target, Handle) else reader.resolve(target)


def questions(reader: Reader) -> list[Question]:
    """The open questions, oldest first."""
    records = Filter("unfinished", "question").select(reader)[::-1]
    return [loading.question_of(r) for r in records if r.kind == "question" and not r.stopping]


def page(
    reader: Reader, after: int, stream: str | None, until: str | None
) -> tuple[list[Event], bool]:
    """A watcher's next events, and whether the work with the stored id `until` is over.

    If it is, no event after its end is given. Beside a writer, call this in a snapshot.
    """
    events = reader.events(after, stream=stream)
    if until is None or reader.unfinished_among([until]):
        return events, False
    ended = reader.record(until)
    return [event for event in events if not ended or event.seq <= ended.last_event], True


def schedules(reader: Reader) -> list[ScheduleState]:
    """The schedules, by name."""
    states = (reader.decoded(entry, ScheduleState | None) for entry in reader.entries(SCHEDULES))
    found = {state.name: state for state in states if state}
    return [found[name] for name in sorted(found)]


@attrs.frozen
class Filter:
    """Which records a host wants. The times are those of their starts."""

    status: str | Collection[str] | None = None
    name: str | None = None
    roots: bool = False
    since_ms: int | None = None
    until_ms: int | None = None

    def select(self, reader: Reader, limit: int | None = None) -> list[Record]:
        """The committed ones, newest first."""
        return [*itertools.islice(reader.records(**attrs.asdict(self, recurse=False)), limit)]

    def admits_status(self, status: str) -> bool:
        """Whether it can select unfinished work that has this status."""
        statuses = {self.status} if isinstance(self.status, str) else set(self.status or ())
        return not statuses or not statuses.isdisjoint({"unfinished", status})

    def admits(self, new: Record) -> bool:
        """Whether it would select root work that is about to be started."""
        return (
            self.admits_status(new.status)
            and self.name in (None, new.name)
            and (self.since_ms is None or self.since_ms <= new.created_ms)
            and (self.until_ms is None or new.created_ms < self.until_ms)
        )
