"""Notices when a file that is open has been moved, deleted or replaced."""

import os
import time
from pathlib import Path

Identity = tuple[int, int]
_SECOND_NS = 10**9
_TICK_NS = 20 * 10**6  # Twice the coarsest tick of a kernel's clock.


def identity(path: str | Path) -> Identity | None:
    """Which file a path names now. No other file gets the same while this one is open."""
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_ino, found.st_dev


class Placement:
    """Some files of one folder, each with the identity that its path should have.

    Once a file's times have been read, Linux renews them at its next write, and a sync may then
    wait for its inode too. So this mostly reads just the folder's, which any rename changes.
    """

    def __init__(self, files: dict[str, Identity | None]) -> None:
        self._files = files
        self._folder = os.path.dirname(next(iter(files)))
        self._stamp: tuple[int, int, int] | None = None
        self._checked_ns = 0

    def displaced(self) -> list[str]:
        """The paths that no longer name their files."""
        now_ns = time.time_ns()
        try:
            folder = os.stat(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return [*self._files]
        stamp = folder.st_ino, folder.st_dev, (changed_ns := folder.st_ctime_ns)
        if stamp == self._stamp and 0 <= now_ns - self._checked_ns < _SECOND_NS:
            return []
        gone = [path for path, held in self._files.items() if identity(path) != held]
        # Two changes in one tick leave the same time, and some file systems tick every 2 s.
        tick_ns = _TICK_NS if changed_ns % _SECOND_NS else 2 * _SECOND_NS + _TICK_NS
        self._stamp = None if gone or now_ns - changed_ns < tick_ns else stamp
        self._checked_ns = now_ns
        return gone
