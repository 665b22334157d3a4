"""A journal whose process a test opens, stops and opens again, step by step."""

import functools
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, cast

import anyio
import anyio.abc

from harness import Extension, Harness, HarnessError, JournalError, aio, open_harness
from harness.journal import Location, Reader, open_reader, open_store
from harness.journal.locations import backend_of, path_of
from harness.journal.sqlite import SqliteStore
from harness.testing import loops, report
from harness.testing.disk import Disk
from harness.testing.life import Life, Mode, Moment, current_life
from harness.testing.patience import out_of_patience


class Simulation:
    """One journal, and the processes that run it one after another. `simulate` makes one."""

    def __init__(self, location: Location, disk: Disk, nursery: anyio.abc.TaskGroup) -> None:
        self.location = location
        self.disk = disk
        self.uses_disk = True
        """Whether writes pass through `disk`, which is slower, and only a power cut needs."""
        self.nursery = nursery
        self.life: Life | None = None
        self.at_moment: Callable[[Moment], None] = lambda moment: None
        self._clock = loops.clock_reader()
        self._epoch = int(time.time()) - self._clock()
        self._gone = anyio.Event()
        self._opened_with: tuple[Sequence[Extension], dict[str, Any]] = (), {}
        self._reader: Reader | None = None
        self._harness: Harness | None = None

    def now(self) -> float:
        """What the harness's wall clock shows, in seconds since the epoch."""
        return self._epoch + self._clock()

    def jump(self, seconds: float) -> None:
        """Set the wall clock forward or back. To let time pass, sleep."""
        self._epoch += seconds
        if self._harness is not None and self.life is not None:
            # In virtual time no timer wakes just to look at the clock.
            self._harness._runner.timers.recheck()

    @property
    def journal(self) -> Reader:
        """Queries on what is stored, whether or not a harness is open."""
        if self.life is not None:
            return self.life
        self._reader = self._reader or open_reader(self.location)
        return self._reader

    def tree(self) -> str:
        """The stored work, as a few lines of text."""
        return report.tree(self.journal)

    async def open(self, *extensions: Extension, **options: Any) -> Harness:
        """Start a process, as `open_harness` does. It runs in the background until `stop`."""
        self._opened_with = extensions, options
        opened: list[Harness | Exception] = []
        ready = anyio.Event()

        async def stay_open(h: Harness) -> None:
            opened.append(h)
            ready.set()
            await anyio.sleep_forever()

        async def process() -> None:
            try:
                await self.live(stay_open, extensions, options)
                opened.append(JournalError("the simulated process stopped while it was opening"))
            except Exception as error:
                if ready.is_set():
                    raise
                opened.append(error)
            ready.set()

        self.nursery.start_soon(process)
        await ready.wait()
        if isinstance(opened[0], Exception):
            raise opened[0]
        return opened[0]

    async def stop(self, mode: Mode = "crash", *, when: Callable[[], object] | None = None) -> None:
        """End the process by a "crash", a clean "close" or a "power" cut: now, or just `when`."""
        if mode not in ("crash", "close", "power"):
            raise HarnessError(f"a simulation stops by 'crash', 'close' or 'power', not {mode!r}")
        if mode == "power" and backend_of(self.location):
            raise HarnessError("a power cut can only be simulated below a SQLite file")
        if (life := self.life) is None:
            raise HarnessError("there is no process to stop: call `open` first")
        gone = self._gone
        await self._once(when or (lambda: True), functools.partial(life.stop, mode))
        await gone.wait()

    async def restart(self, mode: Mode = "crash") -> Harness:
        """`stop`, then `open` as last time."""
        await self.stop(mode)
        extensions, options = self._opened_with
        return await self.open(*extensions, **options)

    async def until(self, condition: Callable[[], object], *, patience: float = 10) -> None:
        """Let work run until `condition()` holds, and fail after `patience` real seconds."""
        await self._once(condition, lambda: None, patience)

    async def _once(
        self, condition: Callable[[], object], then: Callable[[], None], patience: float = 10
    ) -> None:
        __tracebackhide__ = True
        settled = anyio.Event()
        errors: list[Exception] = []

        def check(last: bool = False) -> None:
            if settled.is_set():
                return
            try:
                if condition():
                    then()
                    settled.set()
                elif last:
                    raise AssertionError(f"that didn't hold within {patience} s:\n{self.tree()}")
            except Exception as error:
                errors.append(error)
                settled.set()

        check()
        if not settled.is_set():
            with loops.after_each_step(check):
                # A thread can make it true with no step of any task, so look now and then too.
                give_up = time.monotonic() + patience
                while not settled.is_set():
                    with anyio.CancelScope() as scope, out_of_patience(0.1, scope.cancel):
                        await settled.wait()
                    check(last=time.monotonic() > give_up)
        if errors:
            raise errors[0]

    async def live(
        self,
        main: Callable[[Harness], Awaitable[object]],
        extensions: Sequence[Extension],
        options: dict[str, Any],
    ) -> None:
        """Run `main(h)` as one process, until it returns or the process is stopped."""
        __tracebackhide__ = True
        if self.life is not None:
            raise HarnessError("the last process is still running: `stop` it first")
        sync = options.get("sync", "full")
        if backend_of(self.location):
            store = open_store(self.location, sync)
        elif self.uses_disk:
            store = SqliteStore(path_of(self.location), sync, vfs=self.disk.name)
        else:
            store = SqliteStore(path_of(self.location), cast(Any, "off"))
        life = self.life = Life(store, self.disk, lambda moment: self.at_moment(moment))
        self._gone = anyio.Event()
        opener = open_harness if loops.running() == "trio" else aio.open_harness
        token = current_life.set(life)
        try:
            with loops.ending_strays(lambda: current_life.get() is life), life.process_scope:
                async with opener(life, *extensions, **{"clock": self.now, **options}) as h:
                    self._harness = h
                    with life.host_scope:
                        await main(h)
        except (JournalError, ExceptionGroup) as error:
            if not life.dead or ExceptionGroup("", [error]).split(JournalError)[1]:
                raise
        finally:
            self._harness = None
            current_life.reset(token)
            life.close()
            if life.stopped_by == "power":
                self.disk.lose_unsynced()
            if life.dead and not backend_of(self.location):
                # The index in shared memory knows of a last checkpoint that wrote nothing.
                Path(f"{path_of(self.location)}-shm").unlink(missing_ok=True)
            self.life, self.disk.frozen = None, False
            self._gone.set()


@asynccontextmanager
async def simulate(
    location: Location | None = None, *, real_time: bool = False
) -> AsyncIterator[Simulation]:
    """A `Simulation` on the journal at `location`, or on a new one that is removed afterwards.

    The running loop is in virtual time meanwhile. With `real_time` it keeps the clock that it has.
    """
    __tracebackhide__ = True
    with ExitStack() as stack:
        if not real_time:
            stack.enter_context(loops.virtual_time())
        if location is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="harness-"))
            location = Path(folder, "journal.db")
        disk = Disk()
        stack.callback(disk.unregister)
        try:
            async with anyio.create_task_group() as nursery:
                simulation = Simulation(location, disk, nursery)
                stack.callback(lambda: simulation._reader and simulation._reader.close())
                yield simulation
                nursery.cancel_scope.cancel()
            return
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            (error,) = group.exceptions
        raise error
