"""The formats of journals, and how the records of each are read."""

from collections.abc import Callable, Iterable

import msgspec

from harness.define.errors import JournalError
from harness.journal.apart import rejoined
from harness.rules.invariants import decode_record
from harness.rules.records import Record, encode_record
from harness.rules.upgrades import upgrade_record

FORMAT = 2
_DECODERS: dict[int, Callable[[str | bytes], Record]] = {1: upgrade_record, 2: decode_record}
_UNREADABLE = msgspec.MsgspecError, TypeError, ValueError, LookupError, RecursionError


def damaged(name: str, cause: object) -> JournalError:
    """The error for a journal that holds what no runner would have written."""
    return JournalError(f"{name} is damaged ({cause}): restore it from a backup")


def check_format(name: str, found: object) -> int:
    """Refuse a format that this release doesn't know."""
    if not isinstance(found, int) or found not in _DECODERS:
        raise JournalError(
            f"{name} has format {found}, and this release reads formats up to {FORMAT}: "
            "upgrade Harness"
        )
    return found


def read_records(name: str, format: int, rows: Iterable[tuple[int, str, str]]) -> list[Record]:
    """Today's records for the rows (seq, id, record) of a journal in any format."""
    decode, records = _DECODERS[format], []
    for seq, id, data in rows:
        try:
            record = decode(data)
            records.append(rejoined(record) if record.apart else record)
        except _UNREADABLE as error:
            raise damaged(name, f"the record of {id!r} can't be read: {error}") from error
        if record.seq != seq or record.id != id:
            raise damaged(name, f"the row of {id!r} holds another record")
    return records


def upgraded_rows(
    name: str, format: int, rows: list[tuple[int, str, str]]
) -> list[tuple[int, str, int | None]]:
    """(seq, record, dormant_until_ms) for each of these rows that a migration has to change."""
    records = read_records(name, format, rows)
    fresh = ((r.seq, encode_record(r).decode(), r.dormant_until_ms) for r in records)
    return [new for (seq, _, old), new in zip(rows, fresh, strict=True) if new != (seq, old, None)]
