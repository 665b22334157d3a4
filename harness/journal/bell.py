"""The named pipes by which a client wakes the runner of a journal file, and the runner its clients.

Neither carries anything, and both sides also look unasked, so a lost ring only costs time.
"""

import errno
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from harness.journal.placement import identity
from harness.journal.sqlite_file import beside, create_private

_HAS_CHIMES = sys.platform == "linux"


def ring(path: str) -> None:
    """Wake the runner that has hung its bell at this path, if there is one."""
    # With no runner, or a bell that is full of rings already, there is nobody to tell.
    with suppress(OSError):
        bell = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            if stat.S_ISFIFO(os.fstat(bell).st_mode):
                os.write(bell, b"!")
        finally:
            os.close(bell)


def is_heard(journal: Path) -> bool | None:
    """Whether a runner listens for the bell, or None if the bell can't tell."""
    # Only a runner keeps the bell open for reading. Testing its lock could turn one away.
    try:
        os.close(os.open(bell := beside(journal, "bell"), os.O_WRONLY | os.O_NONBLOCK))
    except OSError as error:
        return False if error.errno in (errno.ENXIO, errno.ENOENT) else None
    return bell.is_fifo() or None


class Ear:
    """A client's end of the chime. `descriptor` is None where there can't be one.

    When a pipe's last writer closes it, Linux reports a hang-up to each reader that was there
    before. So one runner wakes any number of clients, and needs to know of none.
    """

    def __init__(self, journal: Path | None) -> None:
        self._path = str(beside(journal, "chime")) if journal and _HAS_CHIMES else None
        self.descriptor: int | None = None

    def listen(self) -> None:
        """Forget the chimes so far. `descriptor` hangs up at the next."""
        self.close()
        if self._path is not None:
            with suppress(OSError):  # No runner is up, or it is another user's.
                self.descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)

    def close(self) -> None:
        """Stop listening."""
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


class Bell:
    """The runner's end. `descriptor` is None on a file system that has no named pipes."""

    def __init__(self, journal: Path) -> None:
        self._path = beside(journal, "bell")
        self._chime = str(beside(journal, "chime"))
        self.descriptor = self._hang()

    def chime(self) -> None:
        """Wake the clients that wait for a commit."""
        with suppress(OSError):  # None does.
            os.close(os.open(self._chime, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW))

    def _hang(self) -> int | None:
        self._path.unlink(missing_ok=True)
        try:
            os.mkfifo(self._path, 0o600)
        except OSError:
            create_private(self._path)  # Tells a reader that a silent bell means nothing.
            return None
        if _HAS_CHIMES:
            with suppress(OSError):  # A runner that crashed has left its own.
                os.mkfifo(self._chime, 0o600)
        return os.open(self._path, os.O_RDWR | os.O_NONBLOCK)

    def _is_in_place(self, descriptor: int) -> bool:
        mine = os.fstat(descriptor)
        return identity(self._path) == (mine.st_ino, mine.st_dev)

    def quieten(self) -> None:
        """Take back the rings so far, and hang the bell again if it was removed or replaced."""
        if self.descriptor is None:
            return
        # The runner also looks for commands unasked, so it can do without a bell that won't hang.
        with suppress(OSError):
            if not self._is_in_place(self.descriptor) and (new := self._hang()) is not None:
                os.dup2(new, self.descriptor, inheritable=False)
                os.close(new)
            os.read(self.descriptor, 2**16)

    def close(self) -> None:
        """Remove the bell and the chime, unless the bell at that path is another runner's."""
        if self.descriptor is not None:
            with suppress(OSError):
                if self._is_in_place(self.descriptor):
                    self._path.unlink()
                    os.unlink(self._chime)
            os.close(self.descriptor)
