"""Last tries for work that may be crashing the process: one at a time, so that blame is sure."""

from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from harness.runtime.io.timers import Timers
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

# A suspect that runs this long shares the process again, so that the others aren't held for ever.
_ALONE_MS_MAX = 10_000
_ALONE_MS_MIN = 1000
_ALL_MS = 60_000


class Suspects:
    """While any is being tried, all other recovered work is `benched`."""

    def __init__(self, k: "Scheduler") -> None:
        self._k = k
        self.benched: dict[Node, None] = {}
        self.on_trial: Node | None = None
        self._queue: deque[Node] = deque()
        self._alone_ms = _ALONE_MS_MAX
        self._timer = Timers(k.loop, k.loop.steady_ms, lambda _: self.try_next())

    def round_up(self, recovered: list[Node]) -> None:
        """Find those among the work about to run again that have one try left."""
        last = max(1, self._k.restart_limit - 1)
        self._queue += (node for node in recovered if node.record.crashes >= last)
        if self._queue:
            self.benched = dict.fromkeys(recovered)
            self._alone_ms = max(_ALONE_MS_MIN, min(_ALONE_MS_MAX, _ALL_MS // len(self._queue)))

    def try_next(self) -> None:
        """End the trial that is on, if there is one, and go on."""
        k, self.on_trial = self._k, None
        self._timer.set("", None)
        while self._queue and not k.closing:
            node = self._queue.popleft()
            del self.benched[node]
            if node.record.crashes:
                # Stored before it runs: the next recovery blames the record that was marked last.
                record = replace(node.record, crashes=k.restart_limit)
                k.table.save(node, record, "recovered", "last try: it runs alone")
            k.advance(node)
            if node.record.crashes:
                self.on_trial = node
                self._timer.set("", k.loop.steady_ms() + self._alone_ms)
                return
        benched, self.benched = self.benched, {}
        for node in benched:
            k.advance(node)
