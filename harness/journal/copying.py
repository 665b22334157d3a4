"""Copies a journal, whole, between any two stores."""

import itertools
import os
from collections.abc import Callable
from contextlib import closing

from harness.define.errors import JournalError
from harness.journal.locations import Location, backend_of, open_inbox, open_store, path_of
from harness.journal.reader import Reader
from harness.journal.sqlite_file import beside
from harness.journal.store import Batch, Store

_ROWS_AT_ONCE = 5000


def copy_journal(open_source: Callable[[], Reader], to: Location) -> None:
    """Copy one moment of a journal, which may be in use, to a place that has none.

    A copy that is cut off leaves no journal there.
    """
    with open_source() as source:
        if backend_of(to):
            with open_store(to) as store:
                commands = _copy(source, store, rows_at_once=None)
        else:
            path = path_of(to)
            if path.exists() or beside(path, "wal").exists():
                raise JournalError(f"{path} or its -wal file exists: copy to a new name")
            partial = beside(path, f"partial-{os.getpid()}")
            try:
                with open_store(partial) as store:
                    commands = _copy(source, store, _ROWS_AT_ONCE)
                    while store.release_space():  # Unlike the close, this reports a full disk.
                        pass
                partial.rename(path)
            finally:
                for file in (partial, *(beside(partial, end) for end in ("wal", "shm", "lock"))):
                    file.unlink(missing_ok=True)
    if commands:
        with closing(open_inbox(to)) as inbox:
            for command in commands:
                inbox.put(command)


def _copy(source: Reader, store: Store, rows_at_once: int | None) -> list[str]:
    if store.latest():
        raise JournalError(f"{store.name} is not empty: copy to a new name")
    # Commands first: one that is applied meanwhile is then in the copy with its reply.
    commands = source.pending_commands()
    batch = Batch()

    def flush(last: bool = False) -> None:
        nonlocal batch
        if last or (rows_at_once and len(batch.inserted) + len(batch.events) >= rows_at_once):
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
    return commands
