"""Many timers, for the price of one sleeping task."""

import heapq
from collections.abc import Awaitable, Callable

from harness.runtime.io import slices
from harness.runtime.io.loop import Flag, Loop

# The event loop's clock stands still while the machine is suspended, and ignores a set clock.
_RECHECK_SECONDS = 1


class Timers:
    """Calls `fire(key)` once `now_ms()` has reached the time that was last set for the key.

    `fire` gives True if it has done a whole slice of work. Between slices, `rest()` is awaited.
    """

    def __init__(
        self,
        loop: Loop,
        now_ms: Callable[[], int],
        fire: Callable[[str], bool | None],
        rest: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        self._loop, self._now_ms, self._fire = loop, now_ms, fire
        self._rest = rest
        self._due: dict[str, int] = {}
        self._heap: list[tuple[int, str]] = []  # It also has times that no longer hold.
        self._alarm: Flag | None = None
        self._running = False
        self.is_behind = False
        """Whether timers that are due are waiting for their turn."""

    def __contains__(self, key: str) -> bool:
        return key in self._due

    def set(self, key: str, due_ms: int | None) -> None:
        """Set, move or, with None, cancel a timer."""
        if due_ms is None:
            self._due.pop(key, None)
            return
        if self._due.get(key) == due_ms:
            return
        self._due[key] = due_ms
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = list(zip(self._due.values(), self._due, strict=True))
            heapq.heapify(self._heap)
            self.recheck()
        elif not self._heap or due_ms < self._heap[0][0]:
            self.recheck()
        heapq.heappush(self._heap, (due_ms, key))

    def next_key(self) -> str | None:
        """The key of the first timer."""
        heap = self._heap
        while heap and self._due.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][1] if heap else None

    def next_ms(self) -> int | None:
        """When the first timer is due."""
        return None if self.next_key() is None else self._heap[0][0]

    def recheck(self) -> None:
        """Look at the clock soon."""
        if self._alarm is not None:
            self._alarm.set()
        elif not self._running:
            self._running = True
            self._loop.start(self._run)

    async def _run(self) -> None:
        left = slices.ITEMS_MAX
        while self._heap:
            due_ms, key = self._heap[0]
            holds = self._due.get(key) == due_ms
            seconds = (due_ms - self._now_ms()) / 1000 if holds else 0
            if seconds <= 0 and not left:
                self.is_behind = True
                if self._rest is not None:
                    await self._rest()
                await self._loop.pause()
                left, self.is_behind = slices.ITEMS_MAX, False
                continue
            if seconds <= 0:
                heapq.heappop(self._heap)
                left -= 1
                if holds:
                    del self._due[key]
                    left = 0 if self._fire(key) else left
                continue
            left = slices.ITEMS_MAX
            self._alarm = self._loop.flag()
            patience = seconds if self._loop.virtual else min(seconds, _RECHECK_SECONDS)
            await self._loop.wait(self._alarm, patience)
            self._alarm = None
        self._running = False
