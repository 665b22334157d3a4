"""Opens a journal by its path or URL."""

import os
import re
from pathlib import Path

from harness.define.errors import JournalError
from harness.journal.inbox import SqliteInbox
from harness.journal.reader import Reader
from harness.journal.sqlite import SqliteStore
from harness.journal.sqlite_reader import SqliteReader
from harness.journal.store import Backend, Inbox, Store, Sync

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


def open_store(location: Location, sync: Sync = "full") -> Store:
    """Open a journal as its one runner, creating it if need be."""
    backend = backend_of(location)
    return (
        backend.open_store(str(location), sync) if backend else SqliteStore(path_of(location), sync)
    )


def open_reader(location: Location) -> Reader:
    """Open a journal for queries. This changes nothing, and never holds up a runner."""
    backend = backend_of(location)
    return backend.open_reader(str(location)) if backend else SqliteReader(path_of(location))


def open_inbox(location: Location) -> Inbox:
    """Open a journal's inbox of commands."""
    backend = backend_of(location)
    return backend.open_inbox(str(location)) if backend else SqliteInbox(path_of(location))
