"""Runs jobs on the host's event loop. A subclass supplies the primitives of trio or asyncio.

Most jobs never wait, and a task of their own would cost more than they do. So a worker task runs
one job after another, and more workers come only when a job does wait. On asyncio anyone can keep a
task and cancel it later, so there a worker ends with the first job whose code has kept it.
"""

import abc
import concurrent.futures
import contextvars
import functools
import os
import threading
import time
import types
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol, TypeVar

import trio

from harness.define.errors import HarnessError
from harness.runtime.io.threads import ThreadCall, Threads

T = TypeVar("T")
_SLICE_SECONDS = 0.002  # How long jobs may keep the host's own tasks from running.
_LAST_JOB_PATIENCE_SECONDS = 0.025
_IDLE_WORKERS_MAX = 256
_WORKERS_PER_PASS_MAX = 64  # Each begins a job before any task of the host's has a turn.

VIRTUAL_EPOCH = int(time.time())
"""What the wall clock shows when a test's clock shows 0."""
VIRTUAL_THREAD_PATIENCE_SECONDS = 0.5
"""How long a test's clock waits for a thread before it jumps."""


def protected(cls: type[T]) -> type[T]:
    """Keep Ctrl-C from landing half-way through a method. It costs nothing at run time."""
    for member in vars(cls).values():
        if isinstance(member, types.FunctionType):
            trio.lowlevel.enable_ki_protection(member)
    return cls


class Flag(Protocol):
    """A `trio.Event` or an `asyncio.Event`."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class Job:
    """Code for a worker to run, which can be cancelled alone."""

    __slots__ = ("is_cancelled", "stop_worker")

    def __init__(self) -> None:
        self.is_cancelled = False
        self.stop_worker: Callable[[], object] | None = None

    async def run(self) -> None:
        """Do the job. An exception that gets out stops the harness."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Cancel whatever the job is waiting for."""
        if not self.is_cancelled:
            self.is_cancelled = True
            if self.stop_worker is not None:
                self.stop_worker()


class Errand(Job):
    """A job that is just a function."""

    __slots__ = ("_fn",)

    def __init__(self, fn: Callable[[], Awaitable[object]]) -> None:
        super().__init__()
        self._fn = fn

    async def run(self) -> None:
        if not self.is_cancelled:
            await self._fn()


class Loop(abc.ABC):
    """The workers of one harness."""

    virtual = False
    """Whether time is a test's. Then nothing depends on the real clock, so runs repeat."""
    name = "trio"
    sees_deadlines = True
    """Whether `own_deadline` can always tell."""
    wall_seconds: Callable[[], float] = time.time
    """The time since the epoch."""

    def __init__(self) -> None:
        self.on_error: Callable[[BaseException], None] = lambda error: None
        self.thread = threading.get_ident()
        self._context = contextvars.copy_context()
        self._threads = Threads(self.from_thread)
        self._ready: deque[Job] = deque()
        self._waiting: dict[Job, None] = {}
        self._last: Job | None = None
        self._last_since = 0.0
        self._idle: list[Flag] = []
        self._workers = 0
        self._available = 0  # Workers that will look for a job before long.
        self._others_woken = False  # Whether other tasks were woken, and may be about to add work.
        self._gone: Flag | None = None
        _loops.add(self)

    @abc.abstractmethod
    def flag(self) -> Flag:
        """A new event."""

    @abc.abstractmethod
    def spawn(self, work: Callable[[Callable[[], object]], Awaitable[None]]) -> None:
        """Run `work(stop)` in a new task, which only `stop` cancels."""

    @abc.abstractmethod
    async def pause(self) -> None:
        """Let other tasks run, and be cancelled if that is due."""

    @abc.abstractmethod
    async def wait(self, flag: Flag, seconds: float) -> None:
        """Wait for a flag, but no longer than this."""

    @abc.abstractmethod
    async def wait_shielded(self, flag: Flag) -> None:
        """Wait for a flag, putting off any cancellation."""

    @abc.abstractmethod
    async def wait_readable(self, descriptor: int, seconds: float) -> None:
        """Wait until there is something to read, but no longer than this, which may be infinite."""

    @abc.abstractmethod
    def from_thread(self, fn: Callable[[], object]) -> None:
        """Have the loop's thread call `fn` soon."""

    @abc.abstractmethod
    def host_scope(self) -> AbstractContextManager[Callable[[], object]]:
        """A block of the current task, with a function that cancels just that block."""

    @abc.abstractmethod
    def current_task(self) -> object:
        """The task that is running."""

    @abc.abstractmethod
    def own_deadline(self) -> float:
        """Finite if the running code has set itself one, and `-inf` in a cancelled scope."""

    @abc.abstractmethod
    def is_teardown(self, error: BaseException) -> bool:
        """Whether an error in a job that wasn't cancelled means that the program is ending."""

    @abc.abstractmethod
    def count_threads(self, change: int) -> None:
        """Tell a test's clock, which waits for threads, that more or fewer are at work."""

    async def in_thread(self, fn: Callable[[], T], *, for_tool: bool = False) -> T:
        """Run `fn` to its end, cancelled or not. A tool's result outlives a cancellation."""
        done = self.flag()

        def finish() -> None:
            self.count_threads(-1)
            done.set()

        call = ThreadCall(functools.partial(contextvars.copy_context().run, fn), finish)
        self._threads.start(call)
        self.count_threads(1)
        await (self.wait_uncancelled if for_tool else self.wait_shielded)(done)
        if call.error is not None:
            raise call.error
        return call.result  # type: ignore[no-any-return]

    def wait_uncancelled(self, flag: Flag) -> Awaitable[None]:
        """As `wait_shielded`, in a job that has no scope of its own. No cancellation follows."""
        return self.wait_shielded(flag)

    def watch_task(self) -> Callable[[], int] | None:
        """What gives another number once someone could cancel the running task, if anyone can."""
        return None

    def steady_ms(self) -> int:
        """A time that no one can set."""
        return round(time.monotonic() * 1000)

    def submit(self, job: Job) -> None:
        """Run a job soon, after those that came before it."""
        self._ready.append(job)
        if not self._available:
            self._call_worker()

    def submit_last(self, job: Job) -> None:
        """Run the one job that gains from waiting until no other is ready."""
        self._last = job
        self._last_since = 0.0
        if not self._available:
            self._call_worker()

    def start(self, fn: Callable[[], Awaitable[object]]) -> Job:
        """Submit a function."""
        self.submit(job := Errand(fn))
        return job

    def wake(self, flag: Flag) -> None:
        """Set a flag, and let its waiters run before the last job does."""
        self._others_woken = True
        flag.set()

    async def answer(self, ask: Callable[[Callable[[T], object]], None]) -> T:
        """What `ask` passes to its callback, now or later, on this loop. It can't be cancelled."""
        answers, flag = list[T](), self.flag()

        def take(answer: T) -> None:
            answers.append(answer)
            flag.set()

        ask(take)
        if not answers:
            await self._wait_for_answer(flag)
        return answers[0]

    def _wait_for_answer(self, flag: Flag) -> Awaitable[None]:
        return self.wait_shielded(flag)

    def run_from_thread(self, fn: Callable[[], Awaitable[T]], jobs: list[Job]) -> T:
        """Run `fn` as a job and block until it ends. Meanwhile it is in `jobs`, to be cancelled."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        async def relay() -> None:
            jobs.append(job)
            self.count_threads(-1)
            try:
                future.set_result(await fn())
            except BaseException as error:
                stopped = HarnessError("the wait was cancelled by an abort, a timeout or a close")
                future.set_exception(stopped if job.is_cancelled else error)
            finally:
                self.count_threads(1)
                jobs.remove(job)

        job = Errand(relay)
        self.from_thread(lambda: self.submit(job))
        return future.result()

    async def close(self) -> None:
        """Cancel the jobs that are left, and wait for every worker to end."""
        self._gone = self.flag()
        for job in [*self._ready, *self._waiting]:
            job.cancel()
        for flag in self._idle:
            flag.set()
        if self._workers:
            await self.wait_shielded(self._gone)

    def _call_worker(self) -> None:
        self._available += 1
        if self._idle and self._gone is None:
            self._idle.pop().set()
        else:
            self._workers += 1
            self.spawn(self._work)

    async def _work(self, stop: Callable[[], object]) -> None:
        try:
            while await self._take_jobs(stop) and await self._rest():
                pass
        finally:
            self._workers -= 1
            if self._gone is not None and not self._workers:
                self._gone.set()

    async def _rest(self) -> bool:
        if self._gone is not None or len(self._idle) >= _IDLE_WORKERS_MAX:
            return False
        self._idle.append(flag := self.flag())
        try:
            await flag.wait()
        except BaseException:
            if flag not in self._idle:  # It was called and then cancelled, as the program ends.
                self._available -= 1
                self._call_worker()
            raise
        finally:
            if unneeded := (self._gone is not None or not flag.is_set()) and flag in self._idle:
                self._idle.remove(flag)
        return not unneeded

    async def _take_jobs(self, stop: Callable[[], object]) -> bool:
        """Run jobs while there are any. False if this worker was cancelled along with one."""
        ready, clock = self._ready, time.perf_counter
        slice_end = clock() + _SLICE_SECONDS
        self._others_woken = False
        holders = self.watch_task()
        own_holders = holders and holders()
        try:
            while ready or self._last is not None:
                if (self._others_woken and not ready) or (clock() > slice_end and not self.virtual):
                    if self._available > 1:
                        break
                    await self.pause()
                    self._others_woken = False
                    slice_end = clock() + _SLICE_SECONDS
                    self._hurry_last_job()
                    continue
                if ready:
                    job = ready.popleft()
                elif self._last is not None:
                    job, self._last, self._others_woken = self._last, None, self.virtual
                job.stop_worker = stop
                try:
                    await self._drive(job)
                except BaseException as error:
                    if not job.is_cancelled or isinstance(error, Exception):
                        self.on_error(error)
                    return False
                finally:
                    job.stop_worker = None
                if job.is_cancelled or (holders and holders() != own_holders):
                    self._hurry_last_job()
                    return False
            return True
        finally:
            self._available -= 1
            if not self._available and (ready or self._last is not None):
                self._call_worker()

    def _hurry_last_job(self) -> None:
        if self._last is not None and self._ready and not self.virtual:
            self._last_since = self._last_since or time.perf_counter()
            if time.perf_counter() - self._last_since > _LAST_JOB_PATIENCE_SECONDS:
                self._ready.appendleft(self._last)
                self._last = None

    @types.coroutine
    def _drive(self, job: Job) -> Generator[Any, Any, None]:
        """`await job.run()` in context variables of its own, calling for help if it waits."""
        within = self._context.copy().run
        coroutine: Coroutine[Any, Any, None] = job.run()
        try:
            request = within(coroutine.send, None)
        except StopIteration:
            return
        self._available -= 1
        self._waiting[job] = None
        # Two for one, so that the workers double with each pass while many jobs wait.
        wanted = min(len(self._ready) + (self._last is not None), _WORKERS_PER_PASS_MAX)
        for _ in range(min(2, wanted - self._available)):
            self._call_worker()
        try:
            while True:
                step: Callable[[Any], Any] = coroutine.send
                try:
                    reply = yield request
                except BaseException as error:
                    step, reply = coroutine.throw, error
                request = within(step, reply)
        except StopIteration:
            return
        finally:
            del self._waiting[job]
            self._available += 1
            self._others_woken = True


def refuse_in_child(*arguments: object) -> NoReturn:
    """Raise what a forked process gets for using its parent's harness."""
    raise HarnessError(
        "this process is a fork of the one that opened the harness, which only that one can use: "
        "reach its journal with `harness.connect`, or open the harness after the fork"
    )


def _disown_in_child() -> None:
    # The child would wait for threads that it lacks, or run its parent's work a second time.
    for loop in _loops:
        loop._ready.clear()
        vars(loop).update(
            dict.fromkeys(("submit", "submit_last", "from_thread", "flag"), refuse_in_child),
            _last=None,
        )


_loops: weakref.WeakSet[Loop] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_in_child)
