"""Opens a journal and runs it for the length of a block."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Any, TypedDict, Unpack

from harness.define.errors import BadValue
from harness.define.extension import Extension
from harness.define.policies import Bounds, Duration
from harness.define.registry import Registry
from harness.journal import Location, Store, Sync, open_store
from harness.journal.wanted import Wanted
from harness.runtime.host.assembly import Runner
from harness.runtime.host.harness import Harness
from harness.runtime.host.lifecycle import Lifecycle
from harness.runtime.host.listener import Listener
from harness.runtime.host.operations import Operations
from harness.runtime.host.partition import PartitionHarness
from harness.runtime.host.pruning import Pruning
from harness.runtime.host.retaining import Retain, Retention
from harness.runtime.io.loop import Loop
from harness.runtime.io.trio_loop import TrioLoop


class Options(TypedDict, total=False):
    """The options of `open_harness`, on any event loop."""

    sync: Sync
    paused: bool
    restart_limit: int
    deps: Any
    bounds: Bounds
    clock: Callable[[], float]
    retain: Duration | Retain | None


def open_harness(
    journal: Location | Store, *extensions: Extension, **options: Unpack[Options]
) -> AbstractAsyncContextManager[Harness]:
    """Open or create a journal, recover its unfinished work, and run it inside the block.

    `sync="normal"` survives the death of the process, but not a power loss. With `paused=True`
    nothing changes until `resume`. Work that `restart_limit` crashes in a row cut off is ended.
    `deps` reaches running code as `ctx.deps`, and `clock` stands in for `time.time`. With
    `retain`, it keeps pruning what is older than that.
    """
    return open_on(TrioLoop, journal, *extensions, **options)


@asynccontextmanager
async def open_on(
    make_loop: Callable[[], Loop],
    journal: Location | Store,
    *extensions: Extension,
    sync: Sync = "full",
    paused: bool = False,
    restart_limit: int = 5,
    deps: Any = None,
    bounds: Bounds = Bounds(),  # noqa: B008
    clock: Callable[[], float] | None = None,
    retain: Duration | Retain | None = None,
) -> AsyncIterator[Harness]:
    """`open_harness`, for one kind of event loop."""
    if sync not in ("full", "normal"):
        raise BadValue(f"`sync` must be 'full' or 'normal', not {sync!r}")
    if not isinstance(restart_limit, int) or restart_limit < 1:
        raise BadValue(f"`restart_limit` must be a whole number from 1, not {restart_limit!r}")
    retention = None if retain is None else Retention(Retain.of(retain, bounds))
    registry, loop = Registry(extensions), make_loop()
    with ExitStack() as stack:

        def enter() -> Store:
            return stack.enter_context(journal if given else open_store(journal, sync))  # type: ignore[arg-type]

        given = isinstance(journal, Store)
        store = enter() if given else await loop.in_thread(enter)
        if store.remote and store.lacks(wanted := Wanted.at_opening()):
            await loop.in_thread(lambda: store.fetch(wanted))
        runner = Runner(store, loop, registry, bounds, restart_limit, clock or loop.wall_seconds)
        operations = Operations(runner, pruning := Pruning(runner))
        listener = Listener(runner, operations, pruning)
        life = Lifecycle(runner, listener, pruning, retention, operations.schedules)
        kind = Harness if store.partition.of == 1 else PartitionHarness
        runner.harness = kind(runner, operations, pruning, life, deps)
        try:
            with loop.host_scope() as life.stop_host:
                if paused:
                    await life.preview()
                else:
                    await life.resume()
                yield runner.harness
        except Exception:
            if life.error is None:  # Otherwise this one is only its echo.
                raise
        finally:
            try:
                await life.close()
            finally:
                if store.remote and not given:
                    await loop.in_thread(stack.close)
        if life.error is not None:
            raise life.error
