"""All that a client's waiters look for, in one statement that is planned once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec

from harness import JournalError
from harness.journal import Event, Move, Reader, Record, check_format, read_records
from harness_ext.postgres.connection import Rows

GLANCE = "SELECT * FROM harness.glance($1, $2, $3, $4)"


class Glance(Reader):
    """Answers from the rows of `harness.glance`, about only the replies and ids that it was for."""

    def __init__(self, name: str, rows: Rows) -> None:
        self.name = name
        (_, format, self._revision, self._move), *found = rows
        self._format = check_format(name, format)
        self._replies = {key: (seq, text) for kind, seq, key, text in found if kind == "reply"}
        self._tasks = {key: (seq, key, text) for kind, seq, key, text in found if kind == "task"}

    def revision(self) -> object:
        return self._revision

    def last_move(self) -> Move | None:
        return msgspec.json.decode(self._move, type=Move) if self._move else None

    def latest_of(self, streams: Sequence[str]) -> dict[str | None, Event]:
        found = ((name, *self._replies[name]) for name in streams if name in self._replies)
        return {name: Event(seq, 0, "", "entry", text, 0, name) for name, seq, text in found}

    def unfinished_among(self, ids: Sequence[str]) -> set[str]:
        return {id for id in ids if id in self._tasks and self._tasks[id][2] is None}

    def records_by_id(self, ids: Sequence[str]) -> dict[str, Record]:
        rows = [self._tasks[id] for id in ids if id in self._tasks]
        return {record.id: record for record in read_records(self.name, self._format, rows)}

    def snapshot(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        """It holds nothing."""

    def _refuse(self, *given: Any, **named: Any) -> Any:
        raise JournalError("a glance answers only about replies and ends")

    rows = reopen = pending_commands = has_runner = _refuse
