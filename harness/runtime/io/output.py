"""A task's output: its head and its tail, in bounded memory."""

import codecs
import threading

from harness.define.values import storable
from harness.rules.failures import clip


class Output:
    """Any thread may write to it."""

    def __init__(self, stored: str, bytes_max: int) -> None:
        self._bytes_max = bytes_max
        self._text = stored
        self._fresh: list[str] = []
        self._fresh_chars = 0
        self._chars_to_show = bytes_max - len(stored)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._lock = threading.Lock()

    def write(self, piece: str | bytes) -> bool:
        """Add text. True if this is the first since the last `take`."""
        with self._lock:
            text = piece if isinstance(piece, str) else self._decode(piece)
            first = not self._fresh
            self._fresh.append(text)
            self._fresh_chars += len(text) + 1
            if self._fresh_chars > 4 * self._bytes_max:
                # Wider than what is kept, so that `take` cuts through this seam and marks it.
                joined = "".join(self._fresh)
                if len(joined) > 2 * self._bytes_max:
                    joined = joined[: self._bytes_max] + joined[-self._bytes_max :]
                self._fresh, self._fresh_chars = [joined], len(joined)
            return first

    def take(self) -> tuple[str, str]:
        """All the output, and what watchers are shown of the new part: in all, only the head."""
        with self._lock:
            fresh, self._fresh, self._fresh_chars = storable("".join(self._fresh)), [], 0
        shown = fresh[: max(0, self._chars_to_show)]
        self._chars_to_show -= len(shown)
        self._text = clip(self._text + fresh, self._bytes_max)
        return self._text, shown
