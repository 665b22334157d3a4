"""Journals: the store interface, the records in a store, and opening one by its location."""

from harness.journal.copying import copy_journal
from harness.journal.locations import Location, open_inbox, open_reader, open_store
from harness.journal.reader import Reader
from harness.journal.store import FORMAT, Backend, Batch, Inbox, Store, Sync
from harness.rules.commands import Start, decode_command
from harness.rules.records import Event, Queued, Record, decode_record, encode_record

__all__ = [
    "FORMAT",
    "Backend",
    "Batch",
    "Event",
    "Inbox",
    "Location",
    "Queued",
    "Reader",
    "Record",
    "Start",
    "Store",
    "Sync",
    "copy_journal",
    "decode_command",
    "decode_record",
    "encode_record",
    "open_inbox",
    "open_reader",
    "open_store",
]
