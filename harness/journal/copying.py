"""Copies a journal, whole, between any two stores."""

import itertools
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from harness.define.errors import JournalError
from harness.journal.locations import Location, backend_of, open_inbox, open_store, path_of
from harness.journal.reader import Reader
from harness.journal.sqlite_file import beside, check_place, explained
from harness.journal.store import Batch, Store

_ROWS_AT_ONCE = 5000


def copy_journal(open_source: Callable[[], Reader], to: Location) -> None:
    """Copy one moment of a journal, which may be in use, to a place that has none.

    A copy that is cut off leaves no work there.
    """
    with open_source() as source:
        if backend_of(to):
            with open_store(to) as store:
                _copy(source, store, to, rows_at_once=None)
        else:
            _copy_to_file(source, path_of(to))


def _copy_to_file(source: Reader, path: Path) -> None:
    check_place(path)
    for file in (path, beside(path, "wal"), beside(path, "inbox")):
        if file.exists():
            raise JournalError(f"{file} exists: copy to a new name")
    partial = beside(path, f"partial-{os.getpid()}")
    try:
        with open_store(partial) as store:
            _copy(source, store, path, _ROWS_AT_ONCE)
            while store.release_space():  # Unlike the close, this reports a full disk.
                pass
        with explained(path):
            partial.rename(path)
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    finally:
        for file in (partial, *(beside(partial, end) for end in ("wal", "shm", "lock"))):
            file.unlink(missing_ok=True)


def _copy(source: Reader, store: Store, to: Location, rows_at_once: int | None) -> None:
    if store.latest():
        raise JournalError(f"{store.name} is not empty: copy to a new name")
    # Commands first: one that is applied meanwhile is then in the copy with its reply.
    commands = source.pending_commands()
    batch = Batch()

    def flush(last: bool = False) -> None:
        nonlocal batch
        if last or (rows_at_once and len(batch.inserted) + len(batch.events) >= rows_at_once):
            # They come newest first. Stored in that order, they would leave each page half empty.
            batch.inserted = dict(sorted(batch.inserted.items(), key=lambda item: item[1].seq))
            store.stage(batch)
            store.commit()
            batch = Batch()

    with source.snapshot():
        records = source.records()
        while page := list(itertools.islice(records, 500)):
            batch.inserted |= {record.id: record for record in page}
            flush()
        cursor = 0
        while events := source.events(cursor):
            batch.events += events
            cursor = events[-1].seq
            flush()
        batch.signals = source.signals(pending=False)
    flush(last=True)
    if commands:
        with closing(open_inbox(to)) as inbox:
            for command in commands:
                inbox.put(command)
