"""Last tries for work that may be crashing the process: one at a time, so that blame is sure."""

from collections import deque

from harness.rules import transitions
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.life import Life
from harness.runtime.core.node import Node
from harness.runtime.core.table import Table
from harness.runtime.io.loop import Loop
from harness.runtime.io.timers import Timers

# A suspect that runs this long shares the process again, so that the others aren't held for ever.
_ALONE_MS_MAX = 10_000
_ALONE_MS_MIN = 1000
_ALL_MS = 60_000


class Suspects:
    """While any is being tried, all other recovered work is `suspended`."""

    def __init__(
        self, loop: Loop, life: Life, table: Table, agenda: Agenda, restart_limit: int
    ) -> None:
        self._loop, self._life, self._table, self._agenda = loop, life, table, agenda
        self._restart_limit = restart_limit
        self.on_trial: Node | None = None
        self._suspended: list[Node] = []
        self._queue: deque[Node] = deque()
        self._alone_ms = _ALONE_MS_MAX
        self._timer = Timers(loop, loop.steady_ms, lambda _: self.try_next())

    def has_one_try_left(self, node: Node) -> bool:
        """Whether one more crash would end some work."""
        return node.record.crashes >= max(1, self._restart_limit - 1)

    def round_up(self, suspects: list[Node], recovered: list[Node]) -> None:
        """Line up some of the work that is about to run again."""
        self._queue += suspects
        if self._queue:
            self._suspended = recovered
            for node in recovered:
                node.suspended = True
            self._alone_ms = max(_ALONE_MS_MIN, min(_ALONE_MS_MAX, _ALL_MS // len(self._queue)))

    def try_next(self) -> None:
        """End the trial that is on, if there is one, and go on."""
        self.on_trial = None
        self._timer.set("", None)
        while self._queue and not self._life.is_over:
            node = self._queue.popleft()
            node.suspended = False
            if node.record.crashes:
                # Stored before it runs: the next recovery blames the record that was marked last.
                record = transitions.count_crashes(node.record, self._restart_limit)
                self._table.save(node, record, "recovered", "last try: it runs alone")
            self._agenda.advance(node)
            if node.record.crashes:
                self.on_trial = node
                self._timer.set("", self._loop.steady_ms() + self._alone_ms)
                return
        suspended, self._suspended = self._suspended, []
        for node in suspended:
            node.suspended = False
            self._agenda.advance(node)
