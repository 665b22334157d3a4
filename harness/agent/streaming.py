"""Stores a reply's text as it streams."""

from collections.abc import Callable

from harness.agent.entries import Delta, Retracted
from harness.agent.log import Log
from harness.agent.model import Reasoning, Text
from harness.define.context import Context
from harness.define.values import storable

# Pieces that come sooner than this are stored together, unless one may come before a pause.
_DELTA_MS = 50
_BEFORE_A_PAUSE = tuple(".:!?\n。：！？")  # noqa: RUF001


class Deltas:
    """The text of a run's open request."""

    def __init__(self, ctx: Context, log: Log, now_ms: Callable[[], int]) -> None:
        self._ctx, self._log, self._now_ms = ctx, log, now_ms
        self._held: list[str] = []
        self._held_is_reasoning = False
        self._stored_ms = 0

    def write(self, piece: Text | Reasoning) -> None:
        """Take the next piece."""
        if self._held_is_reasoning != isinstance(piece, Reasoning):
            self.flush()
            self._held_is_reasoning = isinstance(piece, Reasoning)
        self._held.append(piece.text)
        waited_ms = abs(self._now_ms() - self._stored_ms)
        if waited_ms >= _DELTA_MS or piece.text.endswith(_BEFORE_A_PAUSE):
            self.flush()

    def flush(self) -> None:
        """Store the pieces that are held."""
        if self._held:
            text, self._held = storable("".join(self._held)), []
            self._log.add(self._ctx, Delta(text, self._held_is_reasoning, self._log.requests))
            self._stored_ms = self._now_ms()

    def retract(self) -> None:
        """Take back what has streamed."""
        if self._log.streamed:
            self._log.add(self._ctx, Retracted(self._log.requests))

    def write_whole(self, text: str) -> None:
        """Give watchers the text of a reply that didn't stream."""
        if text.strip():
            self._log.add(self._ctx, Delta(storable(text)))
