"""The work that is to be looked at. No step waits, so no two decisions interleave."""

from collections import deque
from collections.abc import Callable

from harness.runtime.core.node import Node
from harness.runtime.io import slices
from harness.runtime.io.loop import protected
from harness.runtime.io.writer import Writer


@protected
class Agenda:
    """It starts out on hold. `step` is the scheduler's, and `later` the supervisor's.

    After a slice of steps, it holds itself until the code that is ready has had its turn. So a
    cascade of any length neither stalls the event loop nor has all its code in memory at once.
    """

    step: Callable[[Node], None]
    later: Callable[[Callable[[], None]], None]

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._due: deque[Node] = deque()
        self._holds = 1
        self._in_order = True
        self._ranks: dict[Node, int] = {}  # What has been taken from `_due` to be put in order.

    def advance(self, node: Node) -> None:
        """Take whatever steps are due for some work. Calling it needlessly does no harm."""
        if self._holds:  # One step leads to others, and a chain of them can be long.
            self._due.append(node)
        elif len(self._writer.batch.events) > slices.BATCH_MAX:
            self._due.append(node)
            self._put_off()
        else:
            self._holds = 1
            try:
                self.step(node)
            finally:
                self._holds -= 1
            if self._due:
                self._take_steps()

    def hold(self) -> None:
        """Take no step until each such call has had its `release`."""
        self._holds += 1

    def release(self) -> None:
        """Take the steps that were put off, in the order of the queues."""
        self._in_order = not (self._due or self._ranks)
        self._go_on()

    def do_first(self, work: slices.Sliced) -> bool:
        """As `Writer.in_one_commit`, with no step taken between the slices."""

        def on_hold() -> slices.Sliced:
            for _ in work:
                self.hold()
                yield
                yield from work
                self.release()

        return self._writer.in_one_commit(on_hold())

    def _go_on(self) -> None:
        self._holds -= 1
        if not (self._holds or self._in_order):
            due, ranks = self._due, self._ranks
            for _ in range(min(len(due), slices.ROWS_MAX)):
                node = due.popleft()
                # As `Node.rank`, whose tuples would take several times as long to sort.
                ranks[node] = node.record.seq - (node.record.priority << 64)
            if due:
                self._put_off()
                return
            due += sorted(ranks, key=ranks.__getitem__)
            self._ranks, self._in_order = {}, True
        self._take_steps()

    def _take_steps(self) -> None:
        left = slices.ITEMS_MAX
        self._holds += 1
        try:
            while self._due and self._holds == 1 and left:
                left -= 1
                self.step(self._due.popleft())
        finally:
            self._holds -= 1
        if self._due and not self._holds:
            self._put_off()

    def _put_off(self) -> None:
        self._holds += 1
        self.later(self._go_on)
