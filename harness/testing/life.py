"""One life of a simulated process: the store through which it writes, and dies."""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, cast

import anyio
import attrs

from harness.define.errors import JournalError
from harness.journal import Batch, Reader, Store
from harness.rules.invariants import checked
from harness.testing import loops
from harness.testing.disk import Disk

Mode = Literal["crash", "close", "power", "kill"]
F = TypeVar("F", bound=Callable[..., Any])

current_life: ContextVar["Life | None"] = ContextVar("current_life", default=None)


@attrs.frozen
class Moment:
    """A place at which a process can stop: either side of a commit, or ahead of an `@effect`."""

    side: Literal["before", "after"]
    of: Batch | str


class Life(Store):
    """Wraps a store, and tells `at_moment` of each moment. After a crash it stores nothing."""

    def __init__(self, store: Store, disk: Disk, at_moment: Callable[[Moment], None]) -> None:
        self._store, self._disk, self.at_moment = store, disk, at_moment
        self.name, self.remote, self.doorbell = store.name, store.remote, store.doorbell
        self.queries = store.queries
        self.stopped_by: Mode | None = None
        self.process_scope, self.host_scope = anyio.CancelScope(), anyio.CancelScope()
        self._call_soon, self._thread = loops.way_in(), threading.get_ident()

    @property
    def dead(self) -> bool:
        """Whether it was stopped in any way but a clean close."""
        return self.stopped_by not in (None, "close")

    def stop(self, mode: Mode) -> None:
        """Crash now, or make the host leave `open_harness`. Any thread may call this."""
        if not self.dead:
            self.stopped_by = mode
            self._disk.frozen = self.dead
            self.on_loop((self.process_scope if self.dead else self.host_scope).cancel)

    def on_loop(self, fn: Callable[[], object]) -> None:
        """Call `fn` on the loop's thread, and at once if this is it."""
        if threading.get_ident() == self._thread:
            fn()
        else:
            self._call_soon(fn)

    def reach(self, moment: Moment) -> None:
        """Pass a moment, unless the process dies at it or is dead already."""
        self._check_alive()
        self.at_moment(moment)
        self._check_alive()

    def _check_alive(self) -> None:
        if self.dead:
            raise JournalError(f"the process that had {self.name} open has crashed (simulated)")

    def stage(self, batch: Batch) -> None:
        self._batch = batch
        for record in (*batch.inserted.values(), *batch.updated.values()):
            checked(record)
        self.reach(Moment("before", batch))
        self._store.stage(batch)

    def commit(self) -> None:
        self._check_alive()
        self._store.commit()
        self.reach(Moment("after", self._batch))

    def drop_commands(self, numbers: list[int]) -> None:
        self._check_alive()
        self._store.drop_commands(numbers)

    def release_space(self) -> bool:
        self._check_alive()
        return self._store.release_space()

    def wipe(self) -> bool:
        self._check_alive()
        return self._store.wipe()

    def commands(self) -> list[tuple[int, str]]:
        return self._store.commands()

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._store.rows(sql, parameters)

    def confirm(self) -> None:
        self._store.confirm()

    def reopen(self) -> Reader:
        return self._store.reopen()

    def snapshot(self) -> AbstractContextManager[None]:
        return self._store.snapshot()

    def close(self) -> None:
        self._store.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)


def effect(fn: F) -> F:
    """Mark a function or method of a fake as acting on the world outside the process.

    `every_crash` also stops the process ahead of each call. After a crash, a call from code that is
    being unwound, as in a `finally` block, raises instead: a dead process would never make it.
    """

    def reach() -> None:
        if life := current_life.get():
            life.reach(Moment("before", fn.__qualname__.rpartition("<locals>.")[2]))

    @functools.wraps(fn)
    def plain(*args: Any, **kwargs: Any) -> Any:
        reach()
        return fn(*args, **kwargs)

    @functools.wraps(fn)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        reach()
        return await fn(*args, **kwargs)

    return cast(F, awaited if inspect.iscoroutinefunction(fn) else plain)
