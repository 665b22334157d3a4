"""An abort is stored first, goes down the tree, and runs handlers from the bottom up."""

import threading

import anyio
import pytest

from harness import Context, Done, Failed, Next, Retry, Sleep, Task, phase


@pytest.fixture
def linger(ext, log):
    """A tool that never ends by itself, and logs its handler."""

    @ext.tool(replay="safe")
    async def linger(name: str) -> None:
        await log.stall(name)

    @linger.on_abort
    async def note(ctx, call, reason):
        log.append(f"{call.args['name']}: {reason}")

    return linger


async def test_an_abort_reports_whether_it_came_in_time(opened, ext, log, linger):
    async with opened(ext) as h:
        handle = await h.start(linger("a"), id="a")
        await log.reaches("a")
        assert await handle.abort()
        assert h.journal.record("a").abort_reason == "requested"
        with pytest.raises(Failed) as caught:
            await handle.result()
        assert not await handle.abort()
        assert not await h.abort("nobody")
    failed = caught.value
    assert (failed.status, failed.code, failed.began) == ("aborted", "aborted", True)
    assert log == ["a", "a: requested"]


async def test_work_aborted_before_it_began_runs_neither_body_nor_handler(opened, ext, log, linger):
    @ext.before_tool
    async def hold(ctx, call):
        await log.stall("hook")

    async with opened(ext) as h:
        handle = await h.start(linger("a"))
        await log.reaches("hook")
        await h.abort(handle, reason="budget")
        outcome = await handle.outcome()
    assert (outcome.status, outcome.abort_reason, outcome.began) == ("aborted", "budget", False)
    assert log == ["hook"]


async def test_an_abort_sticks_through_code_that_swallows_cancellation(opened, ext, log, linger):
    @ext.task
    class Stubborn(Task[None]):
        @phase
        async def first(self, ctx):
            try:
                await log.stall("first")
            except anyio.get_cancelled_exc_class():
                log.append(f"cancelled: {ctx.cancelled}")
            return Next(self.second)

        @phase
        async def second(self, ctx):
            log.append("second")

    async with opened(ext) as h:
        handle = await h.start(Stubborn())
        await log.reaches("first")
        await handle.abort()
        assert (await handle.outcome()).status == "aborted"
    assert log == ["first", "cancelled: True"]


async def test_no_child_escapes_an_abort_at_any_await_around_its_creation(
    opened, ext, log, linger, mock_clock
):
    @ext.tool(replay="safe")
    async def parent(ctx: Context, name: str) -> None:
        await anyio.lowlevel.checkpoint()
        ctx.start(linger(f"{name} started"))
        try:
            await ctx.call(linger(f"{name} called"))
        finally:
            ctx.start(linger(f"{name} started while cancelled"))

    async with opened(ext) as h:
        for passes in range(15):
            handle = await h.start(parent(str(passes)))
            for _ in range(passes):
                await anyio.lowlevel.checkpoint()
            await handle.abort()
            assert (await handle.outcome()).status == "aborted"
            assert h.live() == []
    begun = [entry for entry in log if ":" not in entry]
    assert all(log.count(f"{name}: requested") == 1 for name in begun)
    assert "14 called" in begun
    assert not any("while cancelled" in entry for entry in log)


async def test_an_abort_ends_an_hours_back_off_at_once(opened, ext, log, autojump_clock):
    @ext.tool(replay="safe", retry=Retry(5, delay=3600))
    async def flaky() -> None:
        log.append("tried")
        raise OSError

    async with opened(ext) as h:
        handle = await h.start(flaky())
        await anyio.sleep(10)
        await handle.abort()
        assert (await handle.outcome()).status == "aborted"
    assert (log, round(anyio.current_time())) == (["tried"], 10)


async def test_handlers_finish_children_first_after_a_restart_in_mid_abort(
    ending, opened, ext, log
):
    @ext.task
    class Level(Task[None]):
        depth: int

        @phase
        async def descend(self, ctx):
            if self.depth < 3:
                await ctx.call(Level(self.depth + 1))
            await log.stall("bottom")

        async def abort(self, ctx, reason):
            if self.depth == 2:
                await log.stall_once("cut off")
            log.append((self.depth, reason))

    async with ending(ext) as h:
        handle = await h.start(Level(1), id="top")
        await log.reaches("bottom")
        await handle.abort()
        await log.reaches("cut off")
    async with opened(ext) as h:
        assert (await (await h.handle("top")).outcome()).abort_reason == "requested"
    handled = [(depth, "requested") for depth in (3, 2, 1)]
    assert log == ["bottom", handled[0], "cut off", "cut off", *handled[1:]]


@pytest.mark.parametrize("how", ["requested", "failed", "timeout"])
async def test_a_handler_runs_for_any_end_but_success_on_the_last_stored_fields(
    opened, ext, log, linger, autojump_clock, how
):
    @ext.task
    class Booking(Task[None]):
        stage: str = "new"

        @phase
        async def reserve(self, ctx):
            self.stage = "stored"
            return Next(self.confirm)

        @phase(timeout=60)
        async def confirm(self, ctx):
            self.stage = "not stored"
            ctx.start(linger("child"))
            await anyio.sleep(10 if how == "failed" else 3600)
            raise RuntimeError

        async def abort(self, ctx, reason):
            log.append(f"{self.stage}: {reason}")

    async with opened(ext) as h:
        handle = await h.start(Booking())
        await log.reaches("child")
        if how == "requested":
            await handle.abort()
        await handle.outcome()
    assert log == ["child", f"child: {how}", f"stored: {how}"]


async def test_a_handler_that_raises_is_the_outcomes_cleanup_error(opened, ext):
    @ext.tool
    async def book() -> None:
        raise RuntimeError("no seats")

    @book.on_abort
    async def cancel(ctx, call, reason):
        raise OSError("the line is down")

    async with opened(ext) as h:
        outcome = await (await h.start(book())).outcome()
    assert (outcome.code, outcome.message) == ("error", "RuntimeError: no seats")
    assert "OSError: the line is down" in outcome.cleanup_error


async def test_a_handler_finds_a_charge_that_may_have_gone_through(ending, opened, ext, log):
    @ext.tool
    async def charge(ctx: Context) -> None:
        log.append(ctx.idempotency_key)
        await log.stall("charging")

    @ext.tool
    async def refund(key: str) -> None:
        log.append(f"refund {key}")

    @ext.task
    class Checkout(Task[None]):
        @phase
        async def pay(self, ctx):
            return Done(await ctx.call(charge(), key="charge"))

        async def abort(self, ctx, reason):
            paid = await ctx.child("charge")
            assert (await paid.outcome()).code == "interrupted"
            await ctx.call(refund(paid.idempotency_key), key="charge")

    async with ending(ext) as h:
        await h.start(Checkout(), id="o")
        await log.reaches("charging")
    async with opened(ext) as h:
        outcome = await (await h.handle("o")).outcome()
    assert (outcome.status, outcome.cleanup_error) == ("failed", None)
    assert log[1:] == ["charging", f"refund {log[0]}"]


@pytest.mark.parametrize("replay", ["safe", "unsafe"])
async def test_a_handlers_calls_have_their_own_keys_and_take_effect_once(
    ending, opened, ext, log, replay
):
    @ext.tool
    async def post(text: str) -> None:
        log.append(text)

    @ext.tool(replay="safe")
    async def apologise(ctx: Context) -> None:
        await ctx.call(post("sorry"))
        await log.stall_once("apologising")

    @ext.tool(replay=replay)
    async def announce(ctx: Context) -> None:
        await ctx.call(post("hello"))
        await log.stall("announced")

    @announce.on_abort
    async def retract(ctx, call, reason):
        await ctx.call(apologise())

    async with ending(ext) as h:
        await h.start(announce(), id="a")
        await log.reaches("announced")
        await h.abort("a")
        await log.reaches("apologising")
        await h.abort("a")
    async with opened(ext) as h:
        outcome = await (await h.handle("a")).outcome()
    assert (outcome.status, outcome.cleanup_error) == ("aborted", None)
    assert log == ["hello", "announced", "sorry", "apologising", "apologising"]


async def test_a_stored_result_survives_an_abort_and_a_restart_during_cleanup(
    ending, opened, ext, log
):
    @ext.tool(replay="safe")
    async def spare() -> None:
        await log.stall("spare")

    @spare.on_abort
    async def tidy(ctx, call, reason):
        await log.stall_once(reason)

    @ext.task
    class Quick(Task[str]):
        @phase
        async def run(self, ctx):
            ctx.start(spare())
            await log.reaches("spare")
            log.append("phase")
            return Done("kept")

        async def abort(self, ctx, reason):
            log.append("compensated")

    async with ending(ext) as h:
        await h.start(Quick(), id="q")
        await log.reaches("leftover")
        await h.abort("q")
    async with opened(ext) as h:
        assert await h.call(Quick(), id="q") == "kept"
    assert log == ["spare", "phase", "leftover", "leftover"]


async def test_background_work_neither_holds_up_its_starter_nor_ends_with_it(
    opened, ext, log, linger
):
    @ext.tool
    async def starter(ctx: Context, name: str) -> None:
        ctx.start(linger(name), background=True)
        if name == "b":
            await anyio.sleep_forever()

    async with opened(ext) as h:
        await h.call(starter("a"), id="a")
        aborted = await h.start(starter("b"), id="b")
        await log.reaches("b")
        await aborted.abort()
        await aborted.outcome()
        assert [(r.id, r.status) for r in h.live()] == [("a/1", "running"), ("b/1", "running")]
    assert sorted(log) == ["a", "b"]


async def test_aborting_a_child_leaves_its_owner_to_decide(opened, ext, log):
    @ext.task
    class Nap(Task[None]):
        @phase
        async def doze(self, ctx):
            return Sleep(3600, then=self.doze)

    @ext.tool(replay="safe")
    async def owner(ctx: Context) -> str:
        return (await ctx.start(Nap()).outcome()).code

    async with opened(ext) as h:
        handle = await h.start(owner(), id="o")
        await h.idle()
        await h.abort("o/1")
        assert await handle.result() == "aborted"
        assert h.next_due_ms() is None


async def test_a_result_that_a_thread_returns_despite_an_abort_is_kept(opened, ext, log):
    release = threading.Event()

    @ext.tool
    def transfer(ctx: Context) -> str:
        log.append("began")
        release.wait(30)
        return "sent"

    @transfer.on_abort
    async def undo(ctx, call, reason):
        log.append("undone")

    async with opened(ext) as h:
        handle = await h.start(transfer())
        await log.reaches("began")
        await handle.abort()
        release.set()
        assert await handle.result() == "sent"
    assert log == ["began"]
