"""What an open does with unfinished work, and with code that has changed since."""

import anyio
import attrs
import pytest

from harness import (
    Call,
    Context,
    DefinitionError,
    Done,
    Extension,
    Failed,
    Handle,
    HarnessError,
    Join,
    Receive,
    Signal,
    Task,
    phase,
)
from harness.journal import open_store
from tests.kernel.conftest import open_harness


class Go(Signal):
    pass


def counts(h):
    return {
        k: v for k, v in attrs.asdict(h.recovery, recurse=False).items() if v and k != "decisions"
    }


def release(fields, result, phases=("ship",), **options):
    """A version of the task Order, which parks and then returns `result(self)`."""

    async def wait(self, ctx):
        return Receive(Go, then=getattr(self, phases[0]))

    async def ship(self, ctx, go: Go):
        return Done(result(self))

    annotations = {name: type(default) for name, default in fields.items()}
    members = {"wait": phase(wait)}
    for name in phases:
        ship.__name__ = name
        members[name] = phase(ship)
    app = Extension("orders")
    app.task(**options)(
        type(Task)("Order", (Task,), {"__annotations__": annotations, **fields, **members})
    )
    return app


FIRST = release({"sku": ""}, lambda order: order.sku)


@pytest.fixture
def parked_order(opened):
    async def park():
        async with opened(FIRST) as h:
            await h.start(Call("Order", {"sku": "tea"}), id="o")
            await h.idle()

    anyio.run(park)


async def shipped(h):
    await h.send("o", Go())
    return await (await h.handle("o")).result()


async def test_recovery_counts_what_it_did_and_runs_nothing_itself(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def safe(name: str) -> None:
        await log.stall_once(name)

    @ext.tool
    async def unsafe(ctx: Context) -> None:
        await ctx.call(safe("nested"))

    @ext.lifespan
    async def note(h):
        log.append("recovered")
        yield

    async with ending(ext, FIRST) as h:
        assert counts(h) == {}
        await h.start_all({"s": safe("root"), "u": unsafe(), "o": Call("Order")})
        await log.reaches("root")
        await log.reaches("nested")
    async with ending(ext) as h:
        assert counts(h) == {"resumed": 1, "interrupted": 1, "abandoned": 1, "blocked": 1}
        assert h.journal.record("u").ending.code == "interrupted"
        await h.abort("o")
        await h.idle()
        assert log[3:] == ["recovered", "root"]
    async with opened(ext) as h:
        assert counts(h) == {}


async def test_recovery_reads_only_unfinished_work_and_writes_nothing_for_waiting_work(
    ending, location, ext, parked_order
):
    @ext.tool
    async def noop() -> None: ...

    async with ending(ext, FIRST) as h:
        await h.start_all([noop() for _ in range(1000)])
        await h.idle()

    store, read, written = open_store(location), [], []
    rows, stage = store.rows, store.stage
    store.rows = lambda *query: read.extend(found := rows(*query)) or found
    store.stage = lambda batch: written.extend([*batch.inserted, *batch.updated]) or stage(batch)
    async with open_harness(store, ext, FIRST) as h:
        await h.idle()
        assert [record.id for record in h.live()] == ["o"]
    assert (0 < len(read) < 15, written) == (True, [])


@pytest.mark.parametrize(("then", "now"), [("safe", "unsafe"), ("unsafe", "safe")])
@pytest.mark.parametrize("late", [False, True], ids=["at the open", "installed later"])
async def test_a_call_reruns_only_if_it_was_safe_and_still_is(ending, opened, log, then, now, late):
    async def send(ctx: Context) -> None:
        ctx.output("connecting")
        await ctx.details({"sent": 1})
        await log.stall_once("send")

    old, new = Extension("app"), Extension("app")
    old.tool(replay=then)(send), new.tool(replay=now)(send)
    async with ending(old) as h:
        await h.start(Call("send"), id="s")
        await log.reaches("send")
    async with opened(*[] if late else [new]) as h:
        h.registry.install(new)
        outcome = await (await h.handle("s")).outcome()
    assert (outcome.status, outcome.code, outcome.began) == ("failed", "interrupted", True)
    assert (outcome.output, outcome.details, log) == ("connecting", {"sent": 1}, ["send"])


async def test_a_restart_ends_an_unsafe_task_even_while_it_is_parked(ending, opened):
    app = release({}, lambda order: None, replay="unsafe")
    async with ending(app) as h:
        await h.start(Call("Order"), id="o")
        await h.idle()
    async with opened(app) as h:
        assert (await (await h.handle("o")).outcome()).code == "interrupted"


@pytest.mark.parametrize("parked", [True, False])
async def test_work_that_waits_on_what_a_restart_ended_does_not_hang(
    ending, opened, ext, log, parked
):
    @ext.tool
    async def upload() -> None:
        await log.stall("uploading")

    @ext.task
    class Follow(Task[None]):
        other: Handle[None]

        @phase
        async def wait(self, ctx):
            log.append("following")
            return Join([self.other], then=self.go) if parked else Done(await self.other.result())

        @phase
        async def go(self, ctx, outcomes):
            return Done(outcomes[0].unwrap())

    async with ending(ext) as h:
        await h.start(Follow(await h.start(upload(), id="u")), id="f")
        await log.reaches("following")
    async with opened(ext) as h:
        with pytest.raises(Failed, match="interrupted"):
            await (await h.handle("f")).result()


@pytest.mark.parametrize(
    ("app", "result"),
    [
        (release({"sku": ""}, lambda order: order.sku.upper()), "TEA"),
        (release({"sku": "", "count": 1}, lambda order: [order.sku, order.count]), ["tea", 1]),
        (
            release(
                {"skus": ""},
                lambda order: order.skus,
                version=3,
                migrate=lambda state, version: {"skus": f"{state['sku']} from {version}"},
            ),
            "tea from 1",
        ),
    ],
    ids=["an edit", "a new field", "a migration"],
)
async def test_a_task_resumes_on_changed_code(opened, parked_order, app, result):
    async with opened(app) as h:
        assert await shipped(h) == result


@pytest.mark.parametrize(
    ("app", "reason"),
    [
        (Extension("orders"), "Order is not installed"),
        (release({"sku": ""}, str, phases=("post",)), "phase 'ship'"),
        (release({"sku": 0}, str), "sku"),
        (release({"sku": ""}, str, version=2), "migrate="),
        (release({"sku": ""}, str, version=2, migrate=lambda state, _: state["typo"]), "typo"),
        (release({"sku": ""}, str, version=2, migrate=lambda state, _: {"sku": 5}), "sku"),
    ],
    ids=["no task", "no phase", "another type", "no migration", "it raises", "it is wrong"],
)
async def test_a_task_is_blocked_until_code_that_fits_is_back(opened, parked_order, app, reason):
    async with opened(app) as h:
        assert await h.send("o", Go()) == "delivered"
        await h.idle()
        assert h.journal.record("o").status == "blocked"
        assert reason in h.journal.record("o").blocked
    async with opened(FIRST) as h:
        assert await (await h.handle("o")).result() == "tea"


async def test_older_code_does_not_touch_what_newer_code_stored(opened):
    async with opened(release({"sku": ""}, str, version=2)) as h:
        await h.start(Call("Order"), id="o")
        await h.idle()
    async with opened(FIRST) as h:
        assert "newer code" in h.record("o").blocked


async def test_the_owner_of_a_blocked_task_waits_until_an_abort_orphans_it(ending, opened, ext):
    @ext.tool(replay="safe")
    async def owner(ctx: Context) -> tuple[str, str]:
        outcome = await ctx.start(Call("Order", {"sku": "tea"})).outcome()
        return outcome.status, outcome.code

    async with ending(ext, FIRST) as h:
        await h.start(owner(), id="c1")
        await h.idle()
    async with opened(ext) as h:
        await h.idle()
        assert [record.status for record in h.live()] == ["running", "blocked"]
        await h.abort("c1/1")
        assert await h.call(owner(), id="c1") == ("orphaned", "missing_task")


async def test_uninstalling_blocks_parked_work_and_installing_lets_it_go_on(opened, parked_order):
    async with opened(FIRST) as h:
        h.registry.uninstall(FIRST)
        await h.send("o", Go())
        await h.idle()
        assert h.journal.record("o").status == "blocked"
        h.registry.install(release({"sku": ""}, lambda order: f"new {order.sku}"))
        assert await (await h.handle("o")).result() == "new tea"


async def test_running_code_finishes_after_its_extension_is_uninstalled(opened, ext, log):
    @ext.tool
    async def slow() -> str:
        log.append("began")
        await log.reaches("go")
        return "done"

    async with opened(ext) as h:
        handle = await h.start(slow())
        await log.reaches("began")
        h.registry.uninstall(ext)
        log.append("go")
        assert await handle.result() == "done"
        with pytest.raises(Failed, match="unknown_tool"):
            await h.call(slow())


async def test_two_extensions_cannot_define_one_name(opened, ext, parked_order):
    @ext.tool(name="Order")
    async def order() -> None: ...

    async with opened(FIRST) as h:
        with pytest.raises(DefinitionError, match="'orders' and 'app' both define 'Order'"):
            h.registry.install(ext)
        assert await shipped(h) == "tea"


async def test_a_paused_harness_accepts_nothing_until_it_is_resumed(opened, parked_order):
    async with opened(FIRST, paused=True) as h:
        before = h.journal.events()
        for command in (
            lambda: h.start(Call("Order")),
            lambda: h.send("o", Go()),
            lambda: h.abort("o"),
        ):
            with pytest.raises(HarnessError, match=r"paused.*resume"):
                await command()
        assert h.journal.events() == before
        await h.resume()
        assert not h.paused
        assert await shipped(h) == "tea"


async def test_code_installed_while_paused_counts_in_the_recovery(opened, parked_order):
    async with opened(paused=True) as h:
        h.registry.install(FIRST)
        await h.resume()
        assert (counts(h), await shipped(h)) == ({}, "tea")


@pytest.mark.parametrize("part", ["body", "handler"])
async def test_code_cut_off_by_too_many_crashes_in_a_row_is_retired(
    crashing, opened, ext, log, part
):
    @ext.tool(replay="safe")
    async def risky() -> None:
        if part == "handler":
            raise RuntimeError
        await log.stall("body")

    @risky.on_abort
    async def undo(ctx, call, reason):
        if part == "handler":
            await log.stall("handler")

    for life in range(1, 4):
        async with crashing(ext, restart_limit=3) as h:
            await h.start(risky(), id="r")
            await log.reaches(part, times=life)
    async with opened(ext, restart_limit=3) as h:
        outcome = await (await h.handle("r")).outcome()
        assert counts(h) == {"retired": 1}
    assert outcome.status == "failed"
    assert "restart_limit" in (outcome.code if part == "body" else outcome.cleanup_error)
    assert log == [part] * 3


async def test_clean_closes_waiting_and_progress_do_not_count_towards_retirement(
    crashing, opened, ext, log, parked_order
):
    @ext.tool(replay="safe")
    async def busy() -> None:
        await log.stall("busy")

    @ext.tool(replay="safe")
    async def sleeper(ctx: Context) -> None:
        await ctx.sleep(3600)

    @ext.tool(replay="safe")
    async def follower(ctx: Context, other: Handle[None]) -> None:
        await other.result()

    @ext.tool
    async def step() -> None: ...

    @ext.tool(replay="safe")
    async def advancing(ctx: Context) -> None:
        for _ in range(log.count("advanced") + 1):
            await ctx.call(step())
        log.append("advanced")
        await anyio.sleep_forever()

    for life in range(1, 5):
        async with opened(ext, FIRST, restart_limit=2) as h:
            await h.start(busy(), id="busy")
            await log.reaches("busy", times=life)
            if life == 4:
                assert await h.abort("busy")
    for life in range(1, 5):
        async with crashing(ext, FIRST, restart_limit=2) as h:
            await h.start(follower(await h.start(sleeper(), id="sleeper")), id="follower")
            await h.start(advancing(), id="advancing")
            assert h.recovery.retired == 0
            await log.reaches("advanced", times=life)


async def test_many_parked_children_wake_abort_and_block_after_a_restart(ending, opened, ext):
    @ext.task
    class Batch(Task[None]):
        @phase
        async def start(self, ctx):
            return Join([ctx.start(Call("Order", {"sku": "tea"})) for _ in range(600)], self.end)

        @phase
        async def end(self, ctx, outcomes):
            return Done()

    async with ending(ext, FIRST) as h:
        await h.start(Batch(), id="b")
        await h.idle()
        await h.send("b/1", Go())
    async with opened(ext, FIRST) as h:
        await h.send("b/2", Go())
        assert [await (await h.handle(id)).result() for id in ("b/1", "b/2")] == ["tea"] * 2
        h.registry.uninstall(FIRST)
        await h.send("b/3", Go())
        assert h.record("b/3").status == "blocked"
        h.registry.install(FIRST)
        await h.abort("b")
        assert (await (await h.handle("b")).outcome()).status == "aborted"
        assert h.live() == []
