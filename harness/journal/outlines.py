"""Pages through a journal's rows without their texts, so that no one query takes long."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from harness.journal.queries import Queries
from harness.journal.reader import FINAL_STATUSES, Reader

_PAGE_ROWS = 500


class Outline(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A record, an event or a signal."""

    seq: int
    id: str  # Its own, or that of its task.
    bytes: int
    open: bool | int  # Whether a record is unfinished, or a signal pending.
    at_ms: int  # Of an event.
    label: str | None  # An entry's stream, or a signal's key.


Pages = Iterator[list[Outline]]


class Outlines:
    """Each page is read when it is asked for, so rows can be deleted in between."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._queries = reader, reader.queries

    def unfinished(self) -> Pages:
        """Unfinished records, newest first."""
        return self._not_completed("unfinished")

    def failed(self) -> Pages:
        """Records that have ended in any way but success."""
        for status in FINAL_STATUSES:
            yield from self._not_completed(status) if status != "completed" else ()

    def _not_completed(self, status: str) -> Pages:
        return self._records(self._reader.status_tests([status]), 2**62)

    def roots(self, last_seq: int) -> Pages:
        """The roots up to a `seq`, newest first."""
        return self._records("AND depth = 0", last_seq + 1)

    def _records(self, tests: str, before: int) -> Pages:
        sql = self._queries.outline_records.replace(Queries.FILTERS, tests)
        return self._pages(sql, "seq", before)

    def by_id(self, ids: Sequence[str]) -> list[Outline]:
        """Those of a few hundred ids that have a record."""
        return self._rows(self._queries.outline_by_id, msgspec.json.encode(ids).decode())

    def below(self, id: str) -> Pages:
        """All that some work started, each record ahead of those below it."""
        return self._pages(self._queries.outline_down, "id", id + "/", id + "0")

    def from_below(self, id: str) -> Pages:
        """The same, backwards."""
        return self._pages(self._queries.outline_up, "id", id + "0", id + "/")

    def events(self, after: int = 0) -> Pages:
        """Events, oldest first."""
        return self._pages(self._queries.outline_events, "seq", after)

    def entries(self, stream: str) -> Pages:
        """One stream's entries, oldest first."""
        return self._pages(self._queries.outline_entries, "seq", 0, stream)

    def signals(self) -> Pages:
        """All signals, oldest first."""
        return self._pages(self._queries.outline_signals, "seq", 0)

    def some_signals_within(self, id: str) -> list[Outline]:
        """A page of the signals to some work and to all below it."""
        return self._rows(self._queries.outline_signals_within, id, id + "/", id + "0", _PAGE_ROWS)

    def _pages(self, sql: str, cursor: str, start: object, *given: object) -> Pages:
        while page := self._rows(sql, start, *given, _PAGE_ROWS):
            yield page
            if len(page) < _PAGE_ROWS:
                return
            start = getattr(page[-1], cursor)

    def _rows(self, sql: str, *given: Any) -> list[Outline]:
        return self._reader.typed(self._reader.rows(sql, given), list[Outline])
