"""Gives a rerun's concurrent waits their ends in the order in which those came."""

from harness.runtime.io.loop import Flag, Loop, protected

_PASSES_TO_GATHER = 8  # Of the event loop, for tasks that start tasks to come to their waits.
_Queue = list[tuple[int, Flag]]


@protected
class Turns:
    """The ends that an earlier run may have seen go first, and then those that are new."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._old, self._new = loop, _Queue(), _Queue()
        self.are_given = False

    async def replay(self, end_seq: int) -> None:
        """Wait for the turn of an end that came before this run."""
        await self._join(self._old, end_seq)

    async def follow(self, end_seq: int) -> None:
        """Wait until the code has gone on from all the older ends that it asks for."""
        await self._join(self._new, end_seq)

    async def _join(self, queue: _Queue, end_seq: int) -> None:
        if not self.are_given:
            self.are_given = True
            self._loop.start(self._give)
        queue.append((end_seq, flag := self._loop.flag()))
        await flag.wait()

    async def _give(self) -> None:
        quiet = 0
        try:
            while self._old or quiet < _PASSES_TO_GATHER:
                if self._old:
                    for _ in range(_PASSES_TO_GATHER):
                        await self._loop.pause()
                    self._wake(self._old)
                    quiet = 0
                await self._loop.pause()
                quiet += 1
        finally:
            self.are_given = False
            self._wake(self._old)
            self._wake(self._new)

    def _wake(self, queue: _Queue) -> None:
        for _, flag in sorted(queue, key=lambda turn: turn[0]):
            self._loop.wake(flag)
        queue.clear()
