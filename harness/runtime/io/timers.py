"""Many timers, for the price of one sleeping task."""

import heapq
from collections.abc import Callable

from harness.runtime.io.loop import Flag, Loop

# The event loop's clock stands still while the machine is suspended, and ignores a set clock.
_RECHECK_SECONDS = 1
_FIRED_AT_ONCE = 256


class Timers:
    """Calls `fire(key)` once `now_ms()` has reached the time that was last set for the key."""

    def __init__(self, loop: Loop, now_ms: Callable[[], int], fire: Callable[[str], None]) -> None:
        self._loop, self._now_ms, self._fire = loop, now_ms, fire
        self._due: dict[str, int] = {}
        self._heap: list[tuple[int, str]] = []  # It also has times that no longer hold.
        self._alarm: Flag | None = None
        self._running = False

    def set(self, key: str, due_ms: int | None) -> None:
        """Set, move or, with None, cancel a timer."""
        if due_ms is None:
            self._due.pop(key, None)
            return
        if self._due.get(key) == due_ms:
            return
        self._due[key] = due_ms
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = sorted((due, key) for key, due in self._due.items())
            self.recheck()
        elif not self._heap or due_ms < self._heap[0][0]:
            self.recheck()
        heapq.heappush(self._heap, (due_ms, key))

    def next_ms(self) -> int | None:
        """When the first timer is due."""
        heap = self._heap
        while heap and self._due.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def recheck(self) -> None:
        """Look at the clock soon."""
        if self._alarm is not None:
            self._alarm.set()
        elif not self._running:
            self._running = True
            self._loop.start(self._run)

    async def _run(self) -> None:
        fired = 0
        while (due_ms := self.next_ms()) is not None:
            seconds = (due_ms - self._now_ms()) / 1000
            if seconds <= 0:
                _, key = heapq.heappop(self._heap)
                del self._due[key]
                self._fire(key)
                if not (fired := (fired + 1) % _FIRED_AT_ONCE):
                    await self._loop.pause()
                continue
            self._alarm = self._loop.flag()
            patience = seconds if self._loop.virtual else min(seconds, _RECHECK_SECONDS)
            await self._loop.wait(self._alarm, patience)
            self._alarm = None
        self._running = False
