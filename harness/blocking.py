"""`open_harness` for scripts and notebooks: the same methods, with no `await`.

The harness runs on trio, in a thread of its own, and a stand-in passes each call over to it.
"""

import atexit
import builtins
import functools
import inspect
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar, Unpack

import trio

from harness.define.errors import HarnessError
from harness.define.extension import Extension
from harness.define.handle import Handle
from harness.define.outcome import Outcome
from harness.define.policies import Bounds
from harness.define.registry import Registry
from harness.journal import Location, Reader, Store
from harness.rules.recovery import Recovery
from harness.runtime.host import opening
from harness.runtime.host.harness import Harness
from harness.runtime.io.loop import refuse_in_child

__all__ = ["BlockingHandle", "BlockingHarness", "open_harness"]

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_END = object()


def open_harness(
    journal: Location | Store, *extensions: Extension, **options: Unpack[opening.Options]
) -> "BlockingHarness":
    """Open a journal and run it until `close`, the end of a `with` block, or the program's end."""
    return BlockingHarness(_Portal(lambda: opening.open_harness(journal, *extensions, **options)))


class _Portal:
    """The thread, and the way into it."""

    def __init__(self, opener: Callable[[], Any]) -> None:
        self._ended: Future[None] = Future()
        self._lock = threading.Lock()
        self._open = False
        self._process = os.getpid()
        opened: Future[Any] = Future()
        self._thread = threading.Thread(
            target=trio.run, args=(self._serve, opener, opened), name="harness", daemon=True
        )
        self._thread.start()
        self.harness = opened.result()
        atexit.register(self.close)

    async def _serve(self, opener: Callable[[], Any], opened: Future[Any]) -> None:
        self._token, self._stop = trio.lowlevel.current_trio_token(), trio.Event()
        async with trio.open_nursery() as self._calls:
            try:
                async with opener() as h:
                    self._open = True
                    opened.set_result(h)
                    await self._stop.wait()
                self._ended.set_result(None)
            except BaseException as error:
                (self._ended if opened.done() else opened).set_exception(error)
            with self._lock:
                self._open = False
            # Calls that got in just before then are queued ahead of this.
            self._token.run_sync_soon((last := trio.Event()).set)
            await last.wait()

    def run(self, fn: Callable[[], Any]) -> Any:
        """Call `fn` on the thread, await what it returns if need be, and wait for that."""
        if os.getpid() != self._process:
            refuse_in_child()
        if threading.current_thread() is self._thread:
            raise HarnessError("an `async def` can't use the blocking harness: use `ctx.harness`")
        future: Future[Any] = Future()
        scope = trio.CancelScope()

        async def finish(awaitable: Any) -> None:
            with scope:
                try:
                    future.set_result(await awaitable)
                except Exception as error:
                    future.set_exception(error)

        def begin() -> None:
            try:
                if inspect.isawaitable(result := fn()):
                    self._calls.start_soon(finish, result)
                else:
                    future.set_result(result)
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            if not self._open:
                self._ended.result()
                raise HarnessError("the harness is closed: use it inside its `with` block")
            self._token.run_sync_soon(begin)
        try:
            return self.stand_in(future.result())
        finally:
            if not future.done():  # Ctrl-C stops the waiting, and not the work.
                with suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(scope.cancel)

    def stand_in(self, value: Any) -> Any:
        """`value`, in a form that another thread can use."""
        if isinstance(value, Handle):
            return BlockingHandle(self, value)
        if isinstance(value, list) and value and _is_bound_to_loop(value[0].__class__):
            return [self.stand_in(each) for each in value]
        if isinstance(value, AsyncIterator):
            return self._iterate(lambda: anext(value, _END), getattr(value, "aclose", None))
        if inspect.isgenerator(value):
            return self._iterate(lambda: next(value, _END), None)
        return _StandIn(self, value) if _is_bound_to_loop(value.__class__) else value

    def _iterate(self, step: Callable[[], Any], close: Callable[[], Any] | None) -> Iterator[Any]:
        try:
            while self._open and (item := self.run(step)) is not _END:
                yield item
        finally:
            if close is not None and self._open:
                with suppress(HarnessError, RuntimeError):
                    self.run(close)

    def close(self) -> None:
        """Close the harness, and raise what stopped it, if anything did."""
        atexit.unregister(self.close)
        if os.getpid() != self._process:
            return  # A forked child has no such thread, and the journal is its parent's.
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._stop.set)
        self._thread.join()
        self._ended.result()


@functools.lru_cache(maxsize=256)
def _is_bound_to_loop(cls: type) -> bool:
    """Whether it is a part of the harness that only the harness's thread may touch."""
    if issubclass(cls, Handle | Registry | Reader):
        return True
    ours = cls.__module__.partition(".")[0] in ("harness", "harness_ext")
    return ours and any(map(inspect.iscoroutinefunction, vars(cls).values()))


class _StandIn:
    def __init__(self, portal: _Portal, target: Any) -> None:
        self._portal, self._target = portal, target

    def _forward(self, name: str) -> Any:
        if not inspect.isfunction(getattr(type(self._target), name, None)):
            return self._portal.run(lambda: getattr(self._target, name))
        method = getattr(self._target, name)

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._portal.run(functools.partial(method, *args, **kwargs))

        return call

    if not TYPE_CHECKING:  # Or a checker would accept any name.
        __getattr__ = _forward

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *dir(self._target)]

    def __repr__(self) -> str:
        return f"<blocking {self._target!r}>"


class BlockingHandle(Handle[T_co]):
    """A `Handle` whose methods block. It is still one, so that it can be an argument or a field."""

    __slots__ = ("_portal", "_target")

    def __init__(self, portal: _Portal, target: Handle[T_co]) -> None:
        super().__init__(target.id, target._host)
        self._portal, self._target = portal, target

    @property
    def idempotency_key(self) -> str:
        key: str = self._portal.run(lambda: self._target.idempotency_key)
        return key

    def outcome(self) -> Outcome[T_co]:  # type: ignore[override]
        target = self._target
        if target.ended is not None:  # Only decoding is left, which needs no other thread.
            return target._host.read(target.ended, target)
        outcome: Outcome[T_co] = self._portal.run(target.outcome)
        return outcome

    def result(self) -> T_co:  # type: ignore[override]
        return self.outcome().unwrap()

    def state(self) -> Any:
        return self._portal.run(self._target.state)

    def abort(self) -> bool:  # type: ignore[override]
        return bool(self._portal.run(self._target.abort))


if TYPE_CHECKING:
    # Each turns the type of a method of `Harness` into that of its blocking form, so that the
    # parameters are written once. A test sees to it that no method is left out.
    _Method: TypeAlias = Callable[Concatenate[Harness, P], T]
    _Blocking: TypeAlias = Callable[Concatenate[Any, P], T]

    def _same(method: _Method[P, T]) -> _Blocking[P, T]: ...
    def _waits(method: _Method[P, Awaitable[T]]) -> _Blocking[P, T]: ...
    def _iterates(method: _Method[P, AsyncIterator[T]]) -> _Blocking[P, Iterator[T]]: ...
    def _starts(method: _Method[P, Awaitable[Handle[T]]]) -> _Blocking[P, BlockingHandle[T]]: ...
    def _starts_all(
        method: _Method[P, Awaitable[list[Handle[T]]]],
    ) -> _Blocking[P, list[BlockingHandle[T]]]: ...
    def _finds(
        method: _Method[P, Awaitable[Handle[T] | None]],
    ) -> _Blocking[P, BlockingHandle[T] | None]: ...


class BlockingHarness(_StandIn):
    """Has every method of `Harness`, and each blocks until it is done. Threads can share it."""

    if TYPE_CHECKING:
        bounds: Bounds
        deps: Any
        journal: Reader
        paused: bool
        recovery: Recovery
        registry: Registry
        on_commit: builtins.list[Callable[[float], object]]
        on_forget: builtins.list[Callable[[str], object]]

        abort = _waits(Harness.abort)
        add_schedule = _waits(Harness.add_schedule)
        answer = _waits(Harness.answer)
        append = _waits(Harness.append)
        backfill = _waits(Harness.backfill)
        backup = _waits(Harness.backup)
        call = _waits(Harness.call)
        delete = _waits(Harness.delete)
        discard = _waits(Harness.discard)
        drain = _waits(Harness.drain)
        erase = _waits(Harness.erase)
        erased_up_to = _same(Harness.erased_up_to)
        handle = _finds(Harness.handle)
        hold = _waits(Harness.hold)
        idle = _waits(Harness.idle)
        list = _same(Harness.list)
        live = _same(Harness.live)
        local = _same(Harness.local)
        next_due_ms = _same(Harness.next_due_ms)
        now_ms = _same(Harness.now_ms)
        pause_schedule = _waits(Harness.pause_schedule)
        prune = _waits(Harness.prune)
        questions = _same(Harness.questions)
        read = _waits(Harness.read)
        record = _same(Harness.record)
        release = _waits(Harness.release)
        remove_schedule = _waits(Harness.remove_schedule)
        request = _waits(Harness.request)
        restore = _waits(Harness.restore)
        resume = _waits(Harness.resume)
        resume_schedule = _waits(Harness.resume_schedule)
        retry = _starts(Harness.retry)
        schedules = _same(Harness.schedules)
        send = _waits(Harness.send)
        settle = _waits(Harness.settle)
        start = _starts(Harness.start)
        start_all = _starts_all(Harness.start_all)
        trigger = _starts(Harness.trigger)
        watch = _iterates(Harness.watch)

        def apply(
            self,
            fn: Callable[Concatenate[Harness, P], Awaitable[T]],
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> T: ...

    def __init__(self, portal: _Portal) -> None:
        super().__init__(portal, portal.harness)

    def close(self) -> None:
        """Stop running code and let go of the journal. The next open goes on from there."""
        self._portal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
