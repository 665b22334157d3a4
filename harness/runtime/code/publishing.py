"""Tells which live entries an earlier run of the same code has published already."""

import hashlib
from collections import Counter
from itertools import takewhile

from harness.journal import Reader


class Published:
    """The entries that some work added to one stream between two `seq`, each to be matched once.

    They are matched by value and not by position, so a rerun can go in another order, or leave out
    what it knows to be done. One that goes in the same order keeps only a page in memory.
    """

    def __init__(self, reader: Reader, stream: str, task: str, after: int, until: int) -> None:
        entries = takewhile(lambda entry: entry.seq <= until, reader.entries(stream, after))
        self._ahead = (entry.detail for entry in entries if entry.task == task)
        self._passed: Counter[bytes] = Counter()

    def take(self, entry: str) -> bool:
        """Whether one of them is equal to this entry, and hasn't been matched yet."""
        if self._passed and self._passed[digest := _digest(entry)]:
            self._passed[digest] -= 1
            return True
        for earlier in self._ahead:
            if earlier == entry:
                return True
            self._passed[_digest(earlier)] += 1
        return False


def _digest(entry: str) -> bytes:
    return hashlib.blake2b(entry.encode(), digest_size=16).digest()
