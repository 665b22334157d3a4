"""Journals: the store interface, the records in a store, and opening one by its location."""

from harness.journal.apart import Apart
from harness.journal.copying import copy_journal, move_journal
from harness.journal.formats import FORMAT, check_format, read_records, upgraded_rows
from harness.journal.locations import Location, open_inbox, open_reader, open_store
from harness.journal.queries import Queries
from harness.journal.reader import Move, NoJournal, Reader
from harness.journal.sharing import Ask, News, Place, SharedLimits, Stall, Stalls
from harness.journal.store import Backend, Batch, Draft, Inbox, Store, Sync
from harness.journal.wanted import Wanted
from harness.journal.withdrawing import withdraw_command
from harness.rules import partitions
from harness.rules.commands import (
    REPLIES,
    Reply,
    Start,
    decode_command,
    encode_command,
    is_scattered,
    names_needed,
    places_of,
    starts_of,
)
from harness.rules.invariants import decode_record
from harness.rules.records import BACKUP, RESTORED, RUNS, Event, Queued, Record, encode_record

__all__ = [
    "BACKUP",
    "FORMAT",
    "REPLIES",
    "RESTORED",
    "RUNS",
    "Apart",
    "Ask",
    "Backend",
    "Batch",
    "Draft",
    "Event",
    "Inbox",
    "Location",
    "Move",
    "News",
    "NoJournal",
    "Place",
    "Queries",
    "Queued",
    "Reader",
    "Record",
    "Reply",
    "SharedLimits",
    "Stall",
    "Stalls",
    "Start",
    "Store",
    "Sync",
    "Wanted",
    "check_format",
    "copy_journal",
    "decode_command",
    "decode_record",
    "encode_command",
    "encode_record",
    "is_scattered",
    "move_journal",
    "names_needed",
    "open_inbox",
    "open_reader",
    "open_store",
    "partitions",
    "places_of",
    "read_records",
    "starts_of",
    "upgraded_rows",
    "withdraw_command",
]
