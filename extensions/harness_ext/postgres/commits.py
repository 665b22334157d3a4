"""Turns a batch of any size into calls of `harness.commit`."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from harness import JournalError
from harness.journal import Apart, Batch, Event, Queued, partitions
from harness_ext.postgres.connection import DURABLE, Connection
from harness_ext.postgres.long_texts import LongTexts

T = TypeVar("T")
PART_BYTES_MAX = 8 * 2**20  # libpq moves what is left of a message each time it has sent a piece.
_MESSAGE_BYTES_MAX = 10**9  # Past 1 GiB, the server hangs up on a message.
_ROW_BYTES = 150  # About what a row takes without its long texts.
_BYTES_STORED_EACH_SECOND = 2**21  # By a slow server.
_IF_STORED = """SELECT CASE
    WHEN harness.commit($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15)"""
_COMMIT = f"{_IF_STORED} THEN '' END FROM {DURABLE}"
_EXCHANGE = f"{_IF_STORED} THEN harness.exchange($16, $1, $2, $3, $17)::text END FROM {DURABLE}"


class _Row(msgspec.Struct, gc=False):
    seq: int
    id: str
    depth: int
    name: str
    status: str
    created_ms: int
    record: str
    dormant_until_ms: int | None


class _Large(msgspec.Struct, gc=False):
    seq: int
    field: str
    value: msgspec.Raw | None  # None for one that is to go.


class Part(NamedTuple):
    """As much of a batch as goes into one message."""

    forgotten: Sequence[str] = ()
    erased: Sequence[int] = ()
    dropped: Sequence[int] = ()
    tasks: Sequence[_Row] = ()
    events: Sequence[Event] = ()
    signals: Sequence[Queued] = ()
    consumed: Sequence[int] = ()
    posted: Sequence[tuple[int, str]] = ()
    large: Sequence[_Large] = ()

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        size = _ROW_BYTES * sum(map(len, self))
        for row in self.tasks:
            size += len(row.record)
        for event in self.events:
            size += len(event.detail)
        for signal in self.signals:
            size += len(signal.value)
        for large in self.large:
            size += len(large.value or "")
        for _, command in self.posted:
            size += len(command)
        return size


def split(batch: Batch, apart: Apart) -> list[Part]:
    """The parts of a batch, in the order in which they apply. Nearly always there is one."""
    rows = Batch(batch.inserted | batch.updated).inserted_rows(apart.encode)
    large = [_Large(seq, field, None) for seq, field in apart.gone]
    large += [_Large(*written) for written in apart.written]
    apart.gone, apart.written = [], []
    tasks = [_Row(*(*row[:6], row[6].decode(), row[7])) for row in rows]
    posted = [(partitions.slot_of(id), command) for id, command in batch.posted]
    added = tasks, batch.events, batch.signals, batch.consumed, posted, large
    whole = Part(batch.forgotten, batch.erased, batch.dropped, *added)
    if whole.size <= PART_BYTES_MAX:
        return [whole]
    runs: tuple[list[list[_Row]], list[list[Event]], list[list[Queued]]] = (
        list(_runs(tasks, lambda row: len(row.id) + len(row.record))),
        list(_runs(batch.events, lambda event: len(event.task) + len(event.detail))),
        list(_runs(batch.signals, lambda signal: len(signal.task) + len(signal.value))),
    )
    letters = list(_runs(posted, lambda letter: len(letter[1])))
    values = list(_runs(large, lambda row: len(row.value or "")))
    if all(len(each) == 1 for each in (*runs, letters, values)):
        return [whole]
    return [
        Part(batch.forgotten, batch.erased, batch.dropped),
        *(Part(tasks=run) for run in runs[0]),
        *(Part(large=run) for run in values if run),
        *(Part(events=run) for run in runs[1]),
        *(Part(signals=run) for run in runs[2]),
        Part(consumed=batch.consumed),
        *(Part(posted=run) for run in letters if run),
    ]


def _runs(rows: list[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    start = size = 0
    for index, row in enumerate(rows):
        if size >= PART_BYTES_MAX:
            yield rows[start:index]
            start, size = index, 0
        size += _ROW_BYTES + size_of(row)
    yield rows[start:]


def send(
    connection: Connection, part: Part, *fence: Any, exchange: tuple[Any, ...] = ()
) -> str | None:
    """Store a part, given (journal, epoch, number, lease, sync). None if it is fenced off.

    With `exchange`, as (whole, told), it gives the reply of `harness.exchange`.
    """
    long = LongTexts()
    part = part._replace(
        tasks=[replace(row, record=long.fold(row.record)) for row in part.tasks],
        signals=[replace(signal, value=long.fold(signal.value)) for signal in part.signals],
        large=[
            replace(row, value=row.value and _quoted(long.fold(row.value))) for row in part.large
        ],
    )
    encoded = [msgspec.json.encode(each) if each else b"" for each in part]
    if (size := sum(map(len, encoded)) + long.size) > _MESSAGE_BYTES_MAX:
        raise JournalError("PostgreSQL can't store a row of 1 GB: lower `Bounds.value_bytes_max`")
    given = *fence, *(spell_nuls(each.decode()) or None for each in encoded), long.joined()
    usual = connection.silence_seconds
    connection.silence_seconds += size / _BYTES_STORED_EACH_SECOND
    [(reply,)] = connection.call(_EXCHANGE if exchange else _COMMIT, (*given, *exchange))
    connection.silence_seconds = usual
    return reply  # type: ignore[no-any-return]


def _quoted(text: str) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(text))


def spell_nuls(json: str) -> str:
    """Text can't hold a NUL, and one in a client's name for a task would fail every commit."""
    if r"\u0000" not in json:
        return json
    return re.sub(r"\\\\|(\\u0000)", lambda found: r"\\x00" if found[1] else found[0], json)
