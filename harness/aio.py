"""`open_harness` and `connect` for asyncio. Phases, tools and hooks run on the host's own loop."""

import asyncio
import contextvars
import math
import sys
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol, Unpack

from harness.client import connect_async as connect
from harness.define.extension import Extension
from harness.journal import Location, Store
from harness.runtime.host.harness import Harness
from harness.runtime.host.opening import Options, open_on
from harness.runtime.io.loop import VIRTUAL_EPOCH, Flag, Loop

__all__ = ["connect", "open_harness"]

_HALTED = "the harness has stopped"
_timeouts = contextvars.ContextVar[tuple[asyncio.Timeout, ...]]("timeouts", default=())


def open_harness(
    journal: Location | Store, *extensions: Extension, **options: Unpack[Options]
) -> AbstractAsyncContextManager[Harness]:
    """`harness.open_harness`, inside a running asyncio loop."""
    return open_on(_AsyncioLoop, journal, *extensions, **options)


class _VirtualClock(Protocol):
    """What `harness.testing` puts on a loop. It must know what is worth waiting for."""

    own_descriptors: set[int]

    def count_threads(self, change: int) -> None: ...


class _Flag:
    """As `asyncio.Event`, at a third of the cost."""

    __slots__ = ("__weakref__", "_is_set", "_loop", "_waiters")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_set = loop, False
        self._waiters: dict[asyncio.Future[None], None] = {}

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self) -> None:
        if not self._is_set:
            waiter: asyncio.Future[None] = asyncio.Future(loop=self._loop)
            self._waiters[waiter] = None
            try:
                await waiter
            finally:
                del self._waiters[waiter]


class _Worker(asyncio.Task[None]):
    """Notes who has a hold on it, and each `asyncio.timeout`, which asyncio has no way to list."""

    _is_spent = False

    def holders(self) -> int:
        """How many references there are to it, or 0 once it is of no use to another job."""
        return 0 if self._is_spent else sys.getrefcount(self) + weakref.getweakrefcount(self)

    def cancel(self, msg: Any = None) -> bool:
        self._is_spent = True
        return super().cancel(msg)

    def add_done_callback(self, fn: Any, /, **options: Any) -> None:
        self._is_spent = True  # Someone waits for its end, as the end of the code that it ran.
        super().add_done_callback(fn, **options)

    def cancelling(self) -> int:
        # Entering a timeout is the one thing that tells its task, by this call.
        if (caller := sys._getframe(1)).f_code is asyncio.Timeout.__aenter__.__code__:
            _timeouts.set((*filter(_is_pending, _timeouts.get()), caller.f_locals["self"]))
        return super().cancelling()


def _is_pending(timeout: Any) -> bool:
    return timeout._timeout_handler is not None


def _anyio_deadline() -> float:
    """When the running task's scopes cancel it. Minus infinity if they have."""
    anyio = sys.modules.get("anyio")
    return float(anyio.current_effective_deadline()) if anyio else math.inf


class _AsyncioLoop(Loop):
    name = "asyncio"
    sees_deadlines = False

    def __init__(self) -> None:
        super().__init__()
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(
                "asyncio isn't running: on trio, use `harness.open_harness`"
            ) from None
        self._clock: _VirtualClock | None = getattr(self._loop, "harness_clock", None)
        self.virtual = self._clock is not None
        if self.virtual:
            self.wall_seconds = lambda: VIRTUAL_EPOCH + self._loop.time()
        self._tasks: set[asyncio.Task[None]] = set()
        # Nothing but the end of the whole program cancels this one.
        self._canary: asyncio.Task[Any] | None = None
        self._closed = asyncio.Event()

    async def close(self) -> None:
        self._closed.set()
        await super().close()

    def flag(self) -> Flag:
        return _Flag(self._loop)

    def spawn(self, work: Callable[[Callable[[], object]], Awaitable[None]]) -> None:
        async def worker() -> None:
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                self.spawn(work)  # It is counted on, and a close would wait for it.
            else:
                await work(task.cancel)
            finally:
                self._tasks.discard(task)

        # Not through the loop's task factory, which may be eager: a job must not begin in here.
        if self._canary is None:
            self._canary = asyncio.Task(self._closed.wait(), loop=self._loop, name="harness canary")
        # Up to its `sleep`, since a task that is cancelled ahead of its first step runs nothing.
        (coroutine := worker()).send(None)
        self._tasks.add(task := _Worker(coroutine, loop=self._loop, name="harness worker"))

    async def pause(self) -> None:
        await asyncio.sleep(0)

    async def wait(self, flag: Flag, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await flag.wait()

    async def wait_shielded(self, flag: Flag) -> None:
        put_off = None
        # A cancelled scope of anyio's would cancel this again in each pass of the loop.
        anyio = sys.modules.get("anyio")
        with anyio.CancelScope(shield=True) if anyio else nullcontext():
            while not flag.is_set():
                try:
                    await flag.wait()
                except asyncio.CancelledError as cancellation:
                    put_off = cancellation
        if put_off is not None:
            raise put_off

    async def _wait_for_answer(self, flag: Flag) -> None:
        try:
            await flag.wait()  # A shield costs more than the wait, and is seldom needed.
        except asyncio.CancelledError:
            await self.wait_shielded(flag)
            raise

    async def wait_readable(self, descriptor: int, seconds: float) -> None:
        readable = asyncio.Event()
        self._loop.add_reader(descriptor, readable.set)
        own = self._clock.own_descriptors if self._clock else set()
        own.add(descriptor)
        try:
            await (readable.wait() if seconds == math.inf else self.wait(readable, seconds))
        finally:
            own.discard(descriptor)
            self._loop.remove_reader(descriptor)

    async def wait_uncancelled(self, flag: Flag) -> None:
        while not flag.is_set():
            with suppress(asyncio.CancelledError):  # Its worker then ends with the job.
                await flag.wait()

    def count_threads(self, change: int) -> None:
        if self._clock:
            self._clock.count_threads(change)

    def from_thread(self, fn: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(fn)

    @contextmanager
    def host_scope(self) -> Iterator[Callable[[], object]]:
        task, asked = self.current_task(), list[bool]()
        try:
            yield lambda: asked.append(task.cancel(_HALTED))
        except asyncio.CancelledError as error:
            if not asked:
                raise
            # Another's cancellation goes on. But anyio would take this one for a stranger's and let
            # it out of a cancelled scope, which will deliver its own again.
            if task.cancelling() > 1 and not (error.args == (_HALTED,) and _anyio_deadline() < 0):
                raise
        finally:
            if any(asked):
                task.uncancel()

    def current_task(self) -> Any:
        return asyncio.current_task(self._loop)

    def own_deadline(self) -> float:
        return 0 if any(map(_is_pending, _timeouts.get())) else _anyio_deadline()

    def watch_task(self) -> Callable[[], int]:
        return self.current_task().holders  # type: ignore[no-any-return]

    def steady_ms(self) -> int:
        return round(self._loop.time() * 1000)

    def is_teardown(self, error: BaseException) -> bool:
        ending = self._canary is not None and self._canary.cancelling() > 0
        return (ending and isinstance(error, asyncio.CancelledError)) or isinstance(
            error, KeyboardInterrupt
        )
