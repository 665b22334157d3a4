"""Locks between processes, of a kind that nothing else in a process can drop.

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
# The two bytes after SQLite's. A runner write-locks the first. It needs the second too before it
# writes to the file, and a reader that can't use the WAL's index read-locks that.
_RUNNER = 0x40000200, 1
_UNCHANGING = 0x40000201, 1
_FLOCK = struct.Struct("hhqqi4x")
FOLLOWS_THE_FILE = sys.platform == "linux"
"""Whether there are byte locks that belong to a descriptor, and hold under any name of a file."""
_descriptors: set[int] = set()


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """A descriptor for locks, which a forked child doesn't keep."""
    _descriptors.add(descriptor := os.open(path, flags, 0o600))
    try:
        yield descriptor
    finally:
        if descriptor in _descriptors:  # In a forked child it is closed already.
            _descriptors.remove(descriptor)
            # A child that is between its fork and its exec would keep the lock for a moment.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
                _try_lock(descriptor, fcntl.F_UNLCK, (0, 0))
            os.close(descriptor)


def _try_lock(descriptor: int, kind: int, span: tuple[int, int]) -> bool:
    if sys.platform == "linux":
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, *span, 0))
        except BlockingIOError:
            return False
    return True


def _busy(path: Path) -> JournalBusy:
    return JournalBusy(
        f"another runner has {path} open: stop it first, or send it commands with `harness.connect`"
    )


@contextmanager
def sole_runner(path: Path) -> Iterator[None]:
    """Hold the lock that makes this the journal's one runner."""
    if path.exists() and path.stat().st_nlink > 1:
        raise JournalBusy(
            f"{path} has a hard link, through which another runner could be using it unseen: "
            "remove the link, or use a symbolic one"
        )
    with opened(beside(path, "lock"), os.O_RDWR | os.O_CREAT) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(path) from None
        yield


@contextmanager
def sole_writer(path: Path) -> Iterator[int]:
    """Lock the file itself, against a runner that knows it by another name or lock file."""
    with opened(path, os.O_RDWR) as descriptor:
        if not _try_lock(descriptor, fcntl.F_WRLCK, _RUNNER):
            raise _busy(path)
        yield descriptor


def may_change(descriptor: int) -> bool:
    """Whether no reader needs the file `unchanging`. If so, none can from now on."""
    return _try_lock(descriptor, fcntl.F_WRLCK, _UNCHANGING)


@contextmanager
def unchanging(path: Path) -> Iterator[bool]:
    """Keep a runner that starts from writing to the file. False if one has started already."""
    with opened(path, os.O_RDONLY) as descriptor:
        held = True
        with suppress(OSError):  # Where there are no locks, there can be no runner either.
            held = _try_lock(descriptor, fcntl.F_RDLCK, _UNCHANGING)
        yield held


@contextmanager
def marked_in_use(path: Path) -> Iterator[None]:
    """Double SQLite's own marks. Without them, another program would delete the live WAL."""
    with opened(path, os.O_RDONLY) as database, opened(beside(path, "shm"), os.O_RDONLY) as index:
        _try_lock(database, fcntl.F_RDLCK, _DATABASE_IN_USE)
        _try_lock(index, fcntl.F_RDLCK, _INDEX_IN_USE)
        yield


def _let_go_in_child() -> None:
    # Or the locks would outlive a killed runner for as long as its children do.
    while _descriptors:
        with suppress(OSError):
            os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_let_go_in_child)
