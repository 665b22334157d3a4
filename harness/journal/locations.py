"""Opens a journal by its path or URL."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

from harness.define.errors import JournalError
from harness.journal.inbox import SqliteInbox
from harness.journal.reader import Reader
from harness.journal.sqlite import SqliteStore
from harness.journal.sqlite_draft import draft_file
from harness.journal.sqlite_reader import SqliteReader
from harness.journal.store import Backend, Draft, Inbox, Store, Sync

Location = str | os.PathLike[str]


def backend_of(location: Location) -> Backend | None:
    """The backend for a URL, or None for a path."""
    scheme = re.match(r"\s*([A-Za-z][\w+]*)://", location) if isinstance(location, str) else None
    if scheme is None:
        return None
    from importlib.metadata import entry_points  # Slow to import, and only URLs need it.

    for point in entry_points(group="harness.stores", name=scheme[1].lower()):
        backend: Backend = point.load()
        return backend
    raise JournalError(f"no store takes {scheme[0]} URLs: pass a path, or a postgresql:// URL")


def path_of(location: Location) -> Path:
    """The file that a path names, with `~` and links followed."""
    if os.fspath(location) in ("", ":memory:"):
        raise JournalError(f"a journal needs the path of a file, not {location!r}")
    return Path(os.path.realpath(os.path.expanduser(location)))


def open_store(location: Location, sync: Sync = "full", *, moved_ok: bool = False) -> Store:
    """Open a journal as its one runner, creating or migrating it if need be."""
    if backend := backend_of(location):
        return backend.open_store(str(location), sync, moved_ok=moved_ok)
    return SqliteStore(path_of(location), sync, moved_ok=moved_ok)


def open_reader(location: Location, *, missing_ok: bool = False) -> Reader:
    """Open a journal for queries, which change nothing.

    With `missing_ok`, nothing is read yet, and `Reader.poll` tells when there is a journal.
    """
    if backend := backend_of(location):
        return backend.open_reader(str(location), missing_ok=missing_ok)
    return SqliteReader(path_of(location), missing_ok=missing_ok)


def open_inbox(location: Location) -> Inbox:
    """Open a journal's inbox of commands."""
    if backend := backend_of(location):
        return backend.open_inbox(str(location))
    # A move seals the inbox, but that file may have been tidied away since.
    SqliteReader(path := path_of(location), missing_ok=True).poll(lambda reader: None)
    return SqliteInbox(path)


def partitions_of(location: Location) -> list[Location]:
    """The location of each partition of a journal that exists, at which a runner can open it."""
    backend = backend_of(location)
    return [*backend.partitions_of(str(location))] if backend else [location]


def open_draft(location: Location) -> AbstractContextManager[Draft]:
    """Begin a new journal at a place that has none."""
    backend = backend_of(location)
    return backend.open_draft(str(location)) if backend else draft_file(path_of(location))
