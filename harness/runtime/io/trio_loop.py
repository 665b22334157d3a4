"""The primitives of trio."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio

from harness.runtime.io.loop import VIRTUAL_EPOCH, VIRTUAL_THREAD_PATIENCE_SECONDS, Flag, Loop


class TrioLoop(Loop):
    """Workers are system tasks, so no deadline of the host's reaches them, and no Ctrl-C."""

    def __init__(self) -> None:
        super().__init__()
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError("trio isn't running: on asyncio, use `harness.aio.open_harness`")
        self._token = trio.lowlevel.current_trio_token()
        self._clock: Any = trio.lowlevel.current_clock()
        self.virtual = hasattr(self._clock, "autojump_threshold")
        if self.virtual:
            self.wall_seconds = lambda: VIRTUAL_EPOCH + float(self._clock.current_time())

    flag = staticmethod(trio.Event)
    pause = staticmethod(trio.lowlevel.checkpoint)
    current_task = staticmethod(trio.lowlevel.current_task)

    def spawn(self, work: Callable[[Callable[[], object]], Awaitable[None]]) -> None:
        async def worker() -> None:
            with trio.CancelScope() as scope:
                await work(scope.cancel)

        trio.lowlevel.spawn_system_task(worker, name="harness worker")

    async def wait(self, flag: Flag, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await flag.wait()

    async def wait_shielded(self, flag: Flag) -> None:
        with trio.CancelScope(shield=True):
            await flag.wait()

    async def wait_readable(self, descriptor: int, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await trio.lowlevel.wait_readable(descriptor)

    def count_threads(self, change: int) -> None:
        if not self.virtual:
            return
        # The clock jumps when all tasks wait, which would time out every thread at once.
        clock = self._clock
        threads, usual = _threads.pop(clock, (0, clock.autojump_threshold))
        if threads := threads + change:
            _threads[clock] = threads, usual
        patience = VIRTUAL_THREAD_PATIENCE_SECONDS if threads > 0 else 0
        clock.autojump_threshold = max(usual, patience)

    def from_thread(self, fn: Callable[[], object]) -> None:
        self._token.run_sync_soon(fn)

    @contextmanager
    def host_scope(self) -> Iterator[Callable[[], object]]:
        with trio.CancelScope() as scope:
            yield scope.cancel

    def own_deadline(self) -> float:
        return trio.current_effective_deadline()

    def is_teardown(self, error: BaseException) -> bool:
        return isinstance(error, trio.Cancelled | KeyboardInterrupt)

    def steady_ms(self) -> int:
        return round(float(self._clock.current_time()) * 1000)


_threads: dict[object, tuple[int, float]] = {}
