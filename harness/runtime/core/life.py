"""Where a runner is in its life."""

from typing import Literal

from harness.define.errors import HarnessError
from harness.runtime.io.writer import Writer

Stage = Literal["paused", "starting", "running", "draining", "closing", "closed"]
_NEXT: dict[Stage, tuple[Stage, ...]] = {
    "paused": ("starting", "closing"),  # Nothing is marked, run or accepted.
    "starting": ("running", "draining", "closing"),  # Recovery is recorded, and no code runs yet.
    "running": ("draining", "closing"),
    "draining": ("closing",),  # Only what running code needs may begin.
    "closing": ("closed",),  # Code is being stopped, and nothing begins.
    "closed": (),
}


class Life:
    """A runner's stage, which only ever moves on, unless a drain is called off."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.stage: Stage = "paused"

    def move(self, stage: Stage) -> None:
        """Go on to a stage, unless the runner is there or past it."""
        if stage in _NEXT[self.stage]:
            self.stage = stage

    def call_off_drain(self) -> None:
        """Take the one step back."""
        if self.stage == "draining":
            self.stage = "running"

    @property
    def is_over(self) -> bool:
        """Whether the close has begun."""
        return self.stage == "closing" or self.stage == "closed"

    def check_alive(self) -> None:
        """Raise if the journal can no longer be used."""
        self._writer.check()
        if self.stage == "closed":
            raise HarnessError("the harness is closed: use it inside its `async with` block")

    def check_open(self) -> None:
        """Raise unless commands are accepted."""
        self.check_alive()
        if self.stage == "paused":
            raise HarnessError("the harness is paused: call `await h.resume()` first")
