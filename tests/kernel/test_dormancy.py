"""A restart leaves parked tasks unread, and they still wake, block and end as they should."""

from contextlib import asynccontextmanager

import anyio
import pytest

from harness import (
    Context,
    Done,
    Extension,
    Handle,
    Receive,
    Signal,
    Sleep,
    Step,
    Task,
    phase,
)
from harness.journal import open_store
from tests.crashes.small_slices import small_slices
from tests.kernel.conftest import open_harness

PAGE = 5
MANY = 60
HOUR = 3600
paged = pytest.mark.usefixtures("small_pages")


@pytest.fixture
def small_pages():
    with small_slices(items=PAGE, rows=50, batch=500, parked=PAGE):
        yield


class Poke(Signal):
    pass


def code(fields=int, *, phases=("end",), doc="", **options):
    """An extension with the task `Waiter`, in one of its forms."""

    class Base(Task[str]):
        seconds: int | None
        listens: bool
        size: fields = 0

        @phase
        async def wait(self, ctx: Context) -> Step[str]:
            if not self.listens:
                return Sleep(self.seconds, then=self.end)
            return Receive(Poke, then=self.poked, timeout=self.seconds, on_timeout=self.end)

        @phase
        async def poked(self, ctx: Context, poke: Poke) -> Step[str]:
            return Done("poked")

    async def end(self, ctx: Context) -> Step[str]:
        return Done("time")

    inside = {name: phase(end) for name in phases} | {"__doc__": doc}
    if options.pop("extra", False):
        inside |= {"__annotations__": {"friend": Handle[str] | None}, "friend": None}
    ext = Extension("app")
    ext.Waiter = ext.task(**options)(type(Base)("Waiter", (Base,), inside))
    return ext


async def park(h, ext, last_size=0):
    """On a time, on a signal, and on either, in turn. Task n is due after n + 1 hours."""
    seconds = [None if n % 3 == 1 else (n + 1) * HOUR for n in range(MANY)]
    sizes = {MANY - 2: last_size}
    await h.start_all(
        {f"w{n}": ext.Waiter(seconds[n], n % 3 > 0, sizes.get(n, 0)) for n in range(MANY)}
    )
    await h.idle()


@pytest.fixture
def counting(location):
    """`async with counting(ext) as (h, read)`: `read` has each id whose record a query gave."""

    @asynccontextmanager
    async def opened(*extensions, **options):
        store, read = open_store(location), []
        records = store._records
        store._records = lambda *query: [read.append(r.id) or r for r in records(*query)]
        async with open_harness(store, *extensions, **options) as h:
            await h.idle()
            yield h, read

    return opened


@paged
async def test_a_restart_reads_one_page_of_them_however_many_there_are(ending, counting):
    async with ending(ext := code()) as h:
        await park(h, ext)
    for _ in range(2):
        async with counting(code()) as (h, read):
            assert (len(read), h.recovery.decisions) == (PAGE, {})
            assert h.next_due_ms() == h.record("w0").due_ms
            await h.prune(0)


@paged
async def test_each_wakes_at_its_time_or_by_its_signal_or_abort(opened, autojump_clock):
    async with opened(ext := code()) as h:
        await park(h, ext)
        due = {record.id: record.due_ms for record in h.live()}
    async with opened(ext) as h:
        assert await h.send("w58", Poke()) == await h.send("w59", Poke()) == "delivered"
        assert await h.abort("w57")
        await anyio.sleep(2 * MANY * HOUR)
        assert [await (await h.handle(id)).result() for id in ("w58", "w59")] == ["poked"] * 2
        assert h.record("w57").status == "aborted"
        for id in (f"w{n}" for n in range(57)):
            assert h.record(id).ended_ms == due[id]
        assert h.next_due_ms() is None


@paged
async def test_idle_waits_for_all_that_became_due_while_it_was_down(opened, mock_clock):
    async with opened(ext := code()) as h:
        await h.start_all([ext.Waiter(HOUR, False) for _ in range(MANY)])
        await h.start_all([ext.Waiter(1, False) for _ in range(MANY)], at=HOUR / 2, timeout=0.5)
        await h.idle()
    mock_clock.jump(2 * HOUR)
    async with opened(ext) as h:
        await h.idle()
        assert [len(h.list(status=each)) for each in ("completed", "aborted")] == [MANY, MANY]


@paged
async def test_the_next_time_due_passes_over_work_that_has_ended(opened):
    async with opened(ext := code()) as h:
        await park(h, ext)
    async with opened(ext) as h:
        for n in range(30):
            await h.abort(f"w{n}")
        await h.idle()
        assert h.next_due_ms() == h.record("w30").due_ms


@pytest.mark.parametrize(
    "change",
    [{"doc": "Reworded."}, {"extra": True}, {"phases": ("end", "later")}],
    ids=["a docstring", "a field with a default", "a phase"],
)
@paged
async def test_a_deploy_that_only_adds_reads_no_more(opened, counting, change):
    async with opened(ext := code()) as h:
        await park(h, ext)
    async with counting(code(**change)) as (h, read):
        assert len(read) == PAGE


@paged
async def test_a_narrower_type_blocks_the_one_task_that_it_cannot_read(opened, counting):
    async with opened(wide := code(int | float)) as h:
        await park(h, wide, last_size=0.5)
    async with opened(code(), paused=True) as h:
        assert [*h.recovery.decisions] == ["w58"]
    async with counting(code()) as (h, read):
        assert (h.recovery.blocked, len(set(read))) == (1, MANY)
        assert h.record("w58").status == "blocked"
    async with counting(code()) as (h, read):
        assert (h.recovery.blocked, len(read)) == (1, PAGE + 1)
    async with opened(wide) as h:
        assert {record.status for record in h.live()} == {"waiting"}


@pytest.mark.parametrize("installed", ["at the open", "while it runs"])
@paged
async def test_a_rollback_blocks_what_the_newer_code_parked(ending, opened, installed):
    old, new = code(), code(extra=True)
    async with opened(old) as h:
        await park(h, old)
    async with ending(new if installed == "at the open" else old) as h:
        h.registry.install(new)
        await h.start(new.Waiter(None, True), id="newer")
        await h.idle()
    async with opened(old) as h:
        assert {id: each.action for id, each in h.recovery.decisions.items()} == {"newer": "block"}


@pytest.mark.parametrize(
    ("deployed", "counted"),
    [
        (lambda: Extension("app"), {"blocked": MANY}),
        (lambda: code(phases=()), {"blocked": MANY}),
        (lambda: code(version=2), {"blocked": MANY}),
        (lambda: code(replay="unsafe"), {"interrupted": MANY}),
    ],
    ids=["no task", "no phase", "no migration", "now unsafe"],
)
@paged
async def test_a_restart_counts_all_that_other_code_stops(opened, deployed, counted):
    async with opened(ext := code()) as h:
        await park(h, ext)
    async with opened(deployed()) as h:
        assert {name: getattr(h.recovery, name) for name in counted} == counted


@paged
async def test_parked_tasks_keep_their_keys_their_children_and_their_early_signals(opened, log):
    ext = code()

    @ext.task(exclusive=lambda task: task.key)
    class Owner(Task[None]):
        key: str | None

        @phase
        async def begin(self, ctx: Context) -> Step[None]:
            log.append(ctx.id)
            if self.key is None:
                ctx.start(ext.Waiter(None, True))
            return Receive(Poke, then=self.end)

        @phase
        async def end(self, ctx: Context, poke: Poke) -> Step[None]:
            return Done(None)

    @ext.task
    class Late(Task[None]):
        @phase
        async def begin(self, ctx: Context) -> Step[None]:
            return Sleep(HOUR, then=self.listen)

        @phase
        async def listen(self, ctx: Context) -> Step[None]:
            return Receive(Poke, then=self.end)

        @phase
        async def end(self, ctx: Context, poke: Poke) -> Step[None]:
            return Done(None)

    async with opened(ext) as h:
        await h.start_all({f"k{n}": Owner(str(n)) for n in range(20)})
        await h.start_all({f"o{n}": Owner(None) for n in range(20)})
        await h.start_all({f"l{n}": Late() for n in range(20)})
        await h.send("l19", Poke())
        await h.idle()
        now = h.now_ms() / 1000
    async with opened(ext, clock=lambda: now + 2 * HOUR) as h:
        await h.start(Owner("19"), id="rival")
        await h.abort("o19")
        await h.idle()
        assert "rival" not in log
        assert [h.record(id).status for id in ("o19/1", "l19")] == ["aborted", "completed"]
        await h.send("k19", Poke())
        await log.reaches("rival")


async def test_a_task_that_is_let_go_while_it_is_on_the_agenda_runs_once(opened, ext, log):
    @ext.task
    class Poked(Task[None]):
        @phase
        async def begin(self, ctx: Context) -> Step[None]:
            return Receive(Poke, then=self.poked)

        @phase
        async def poked(self, ctx: Context, poke: Poke) -> Step[None]:
            await log.stall("poked")

    async with opened(ext) as h:
        handle = await h.start(Poked())
        await h.idle()
        runner = h._runner
        runner.agenda.hold()  # As it is behind a long cascade.
        await h.send(handle, Poke())
        with small_slices(parked=0):
            runner.table._evict()
        assert not runner.table.nodes
        runner.agenda.release()
        await log.reaches("poked")
        await h.send(handle, Poke())
        await h.abort(handle)
        assert ((await handle.outcome()).status, log) == ("aborted", ["poked"])
        assert not runner.supervisor.executing
