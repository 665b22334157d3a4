"""What a run reports, and how a child's text becomes events within bounded memory."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

LINE_CHARS_MAX = 4 * 2**20
_decode = msgspec.json.Decoder().decode


class ProcessEvent(msgspec.Struct, frozen=True, gc=False):
    """A piece of output, or a sign of life. `value` is the parsed `text` of a JSON line."""

    kind: Literal["text", "stderr", "json", "malformed", "heartbeat"]
    text: str = ""
    value: Any = None

    @property
    def meaningful(self) -> bool:
        """Whether this is neither a heartbeat nor a line that isn't JSON."""
        return self.kind != "heartbeat" and self.kind != "malformed"


class BackstopWarning(msgspec.Struct, frozen=True):
    """A run has used `ratio` of its `timeout`. `at_ms` is the time since the epoch."""

    at_ms: int
    ratio: float
    threshold_seconds: float
    backstop_seconds: float
    elapsed_seconds: float


class Summary(msgspec.Struct, frozen=True):
    """How a command ended. A negative `exit_code` is the signal that ended it."""

    status: Literal["success", "error", "timeout"]
    reason: Literal["exit", "signal", "backstop", "idle"]
    exit_code: int | None
    duration_seconds: float
    events: int  # The meaningful ones from stdout.
    stdout: str
    stderr: str
    stdout_chars_cut: int = 0
    result: Any = None  # The value of the last meaningful JSON line.


class Excerpt:
    """The head and the tail of a text of any length."""

    def __init__(self, head_chars: int, tail_chars: int) -> None:
        self.chars_cut = 0
        self._head_chars, self._tail_chars = head_chars, tail_chars
        self._head = self._tail = ""

    def add(self, text: str) -> None:
        """Append to the text."""
        room = self._head_chars - len(self._head)
        self._head += text[:room]
        tail = self._tail + text[room:]
        excess = max(0, len(tail) - self._tail_chars)
        self._tail = tail[excess:]
        self.chars_cut += excess

    def __str__(self) -> str:
        cut = f"\n[{self.chars_cut:,} characters cut]\n" if self.chars_cut and self._head else ""
        return self._head + cut + self._tail


class JsonLines:
    """Makes an event of each line. One that is too long is dropped, and counts as malformed."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._chars = 0

    def feed(self, text: str, final: bool) -> Iterator[ProcessEvent]:
        """The events of the lines that `text` completes."""
        *lines, rest = (text + "\n" * final).split("\n")
        for line in lines:
            if self._chars:
                chars, line = self._chars + len(line), "".join(self._parts) + line
                self._parts, self._chars = [], 0
                if chars > LINE_CHARS_MAX:
                    yield ProcessEvent("malformed", f"{line[:200]} [{chars:,} characters in all]")
                    continue
            if line := line.strip():
                yield _event_of(line)
        self._chars += len(rest)
        if rest and self._chars <= LINE_CHARS_MAX:
            self._parts.append(rest)


def _event_of(line: str) -> ProcessEvent:
    try:
        value = _decode(line.removeprefix("\ufeff"))
    except (msgspec.DecodeError, RecursionError):
        return ProcessEvent("malformed", line)
    beat = isinstance(value, dict) and value.get("type") == "heartbeat"
    return ProcessEvent("heartbeat" if beat else "json", line, value)
