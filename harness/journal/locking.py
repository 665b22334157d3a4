"""The runner's locks, of a kind that nothing else in its process can drop.

A process loses its POSIX locks on a file when it closes any descriptor of that file, as a tool that
copies or searches the journal's folder does. These locks belong to one descriptor each instead.
"""

import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.define.errors import JournalBusy
from harness.journal.sqlite_file import beside

# The bytes that each SQLite connection keeps read-locked, as (start, length), by its file format.
_DATABASE_IN_USE = 0x40000002, 510
_INDEX_IN_USE = 128, 1
_descriptors: set[int] = set()


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    _descriptors.add(descriptor := os.open(path, flags, 0o600))
    try:
        yield descriptor
    finally:
        if descriptor in _descriptors:  # In a forked child it is closed already.
            _descriptors.remove(descriptor)
            # A child that is between its fork and its exec would keep the lock for a moment.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@contextmanager
def sole_runner(path: Path) -> Iterator[None]:
    """Hold the lock that makes this the journal's one runner."""
    if path.exists() and path.stat().st_nlink > 1:
        raise JournalBusy(
            f"{path} has a hard link, through which another runner could be using it unseen: "
            "remove the link, or use a symbolic one"
        )
    with _opened(beside(path, "lock"), os.O_RDWR | os.O_CREAT) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JournalBusy(
                f"another runner has {path} open: stop it first, or send it commands with "
                "`harness.connect`"
            ) from None
        yield


@contextmanager
def marked_in_use(path: Path) -> Iterator[None]:
    """Double SQLite's own marks. Without them, another program would delete the live WAL."""
    with _opened(path, os.O_RDONLY) as database, _opened(beside(path, "shm"), os.O_RDONLY) as index:
        if sys.platform == "linux":
            for descriptor, span in ((database, _DATABASE_IN_USE), (index, _INDEX_IN_USE)):
                request = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, *span, 0)
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        yield


def _let_go_in_child() -> None:
    # Or the locks would outlive a killed runner for as long as its children do.
    while _descriptors:
        with suppress(OSError):
            os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_let_go_in_child)
