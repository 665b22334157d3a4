"""Work whose start is durable, and that no runner has taken up yet."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec

from harness.define.definition import Definition
from harness.journal import Reader, Record
from harness.rules import commands, keys, orders


class Queued(NamedTuple):
    """The command that will start some work, and its record as far as that can be foreseen."""

    uid: str
    record: Record


def starts_in(texts: Iterable[str], definitions: Mapping[str, Definition]) -> list[Queued]:
    """The work that these commands ask for, in their order."""
    found = []
    for text in texts:
        with suppress(msgspec.DecodeError, RecursionError):  # A runner drops such a command.
            command = commands.decode_command(text)
            found += [
                Queued(command.uid, _record_of(start, definitions.get(start.name)))
                for start in commands.starts_of(command)
            ]
    return found


def still_to_come(reader: Reader, starts: list[Queued]) -> list[Queued]:
    """Those that will be new to the journal. Read the inbox first, or one could slip between."""
    replied = reader.latest_of([*{commands.reply_stream(each.uid) for each in starts}])
    taken = reader.records_by_id([each.record.id for each in starts])
    return [
        each
        for each in starts
        if each.record.id not in taken and commands.reply_stream(each.uid) not in replied
    ]


def _record_of(start: commands.Start, definition: Definition | None) -> Record:
    kind = definition.kind if definition else "tool"
    order = orders.Order(kind, start.name, start.input, start.version)
    first = orders.root_record(
        0, keys.escape(start.id), order, start.sent_ms, "", start.metadata, 0
    )
    return orders.on_terms(first, orders.Terms(start.timeout_ms, start.priority, start.at_ms))
