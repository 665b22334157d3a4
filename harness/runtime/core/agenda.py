"""The work that is to be looked at. Nothing here waits, so no two decisions interleave."""

from collections import deque
from collections.abc import Callable

from harness.runtime.core.node import Node
from harness.runtime.io.loop import protected


@protected
class Agenda:
    """It starts out on hold. `step` is the scheduler's."""

    step: Callable[[Node], None]

    def __init__(self) -> None:
        self._due: deque[Node] = deque()
        self._holds = 1

    def advance(self, node: Node) -> None:
        """Take whatever steps are due for some work. Calling it needlessly does no harm."""
        if self._holds:  # One step leads to others, and a chain of them can be long.
            self._due.append(node)
            return
        self._holds = 1
        try:
            self.step(node)
            while self._due and self._holds == 1:
                self.step(self._due.popleft())
        finally:
            self._holds -= 1

    def hold(self) -> None:
        """Take no step until each such call has had its `release`."""
        self._holds += 1

    def release(self) -> None:
        """Take the steps that were put off, in the order of the queues."""
        self._holds -= 1
        if self._due and not self._holds:
            self._due = deque(sorted(dict.fromkeys(self._due), key=Node.rank))
            self.advance(self._due.popleft())
