"""An abort handler that is owed is never skipped in silence, and no retry guesses what it did."""

import anyio
import msgspec
import pytest

from harness import (
    Call,
    Context,
    Done,
    Extension,
    HarnessError,
    Receive,
    Retry,
    Signal,
    Task,
    phase,
)
from harness.cli.views import overview


class Ship(Signal):
    pass


def shop(log, lacks=None):
    """A release of an order, or an older one that lacks something."""
    ext = Extension("app")
    fee = [] if lacks == "result" else [("fee", int, 0)]
    Receipt = msgspec.defstruct("Receipt", [("cents", int), *fee])

    @ext.tool
    async def charge() -> Receipt:
        return Receipt(100, *[3] * len(fee))

    class Order(Task[None]):
        if lacks != "field":
            note: str = ""

        @phase
        async def pay(self, ctx):
            await ctx.call(charge(), key="charge")
            return Receive(Ship, then=self.ship)

        @phase
        async def ship(self, ctx, signal: Ship):
            return Receive(Ship, then=self.ship)

        if lacks != "handler":

            async def abort(self, ctx, reason):
                log.append((await (await ctx.child("charge")).result()).cents)

    if lacks != "task":
        ext.task(Order)
    return ext


async def place_order(opened, ext, **options):
    async with opened(ext) as h:
        await h.start(Call("Order"), id="o", **options)
        await h.idle()


@pytest.mark.parametrize("by", ["request", "timeout"])
@pytest.mark.parametrize("lacks", ["task", "field", "result", "handler"])
async def test_a_handler_waits_out_a_rollback(opened, log, autojump_clock, lacks, by):
    await place_order(opened, shop(log), timeout=50)
    async with opened(shop(log, lacks)) as h:
        await (h.abort("o") if by == "request" else anyio.sleep(100))
        await h.idle()
        assert (h.record("o").status, log) == ("blocked", [])
    async with opened(shop(log)) as h:
        outcome = await (await h.handle("o")).outcome()
    assert (outcome.status, outcome.cleanup_error, log) == ("aborted", None, [100])


@pytest.mark.parametrize("polite_tries", [0, 3])
@pytest.mark.parametrize("lacks", ["task", "result", "handler"])
async def test_only_force_gives_up_a_handler_and_that_is_listed(opened, log, lacks, polite_tries):
    owner = Extension("owner")

    @owner.tool(replay="safe")
    async def checkout(ctx: Context) -> None:
        await ctx.call(Call("Order"), key="o")

    async with opened(shop(log), owner) as h:
        await h.start(checkout(), id="c")
        await h.idle()
    async with opened(shop(log, lacks), owner) as h:
        for force, status in [(False, "ending")] * polite_tries + [(True, "aborted")]:
            await h.abort("c", force=force)
            await h.idle()
            assert h.record("c").status == status
        (item,) = overview(h.journal, 20).attention
    assert (item.need, item.work.id, log) == ("cleanup_failed", "c/o", [])


async def test_force_skips_no_handler_that_can_run(opened, log):
    await place_order(opened, shop(log))
    async with opened(shop(log)) as h:
        await h.abort("o", force=True)
        assert (await (await h.handle("o")).outcome()).cleanup_error is None
    assert log == [100]


@pytest.mark.parametrize("by", ["request", "timeout"])
async def test_a_new_handler_runs_for_a_task_that_had_begun(opened, log, autojump_clock, by):
    await place_order(opened, shop(log, "handler"), timeout=50)
    async with opened(shop(log)) as h:
        await (h.abort("o") if by == "request" else anyio.sleep(100))
        await (await h.handle("o")).outcome()
    assert log == [100]


async def test_a_task_is_owed_a_new_handler_once_it_has_run_with_it(opened, log):
    await place_order(opened, shop(log, "handler"))
    async with opened(shop(log)) as h:
        await h.send("o", Ship())
        await h.idle()
    async with opened(shop(log, "handler")) as h:
        await h.abort("o")
        await h.idle()
        assert "abort handler" in h.record("o").blocked


def booking(log, has_handler, **options):
    ext = Extension("app")

    @ext.tool(**options)
    async def book() -> None:
        await log.stall_once("book")
        raise ConnectionError

    async def cancel(ctx, call, reason):
        log.append(reason)

    if has_handler:
        book.on_abort(cancel)
    return ext


async def test_a_new_handler_runs_for_a_call_that_its_deploy_cut_off(ending, opened, log):
    async with ending(booking(log, False)) as h:
        await h.start(Call("book"), id="b")
        await log.reaches("book")
    async with opened(booking(log, True)) as h:
        await (await h.handle("b")).outcome()
    assert log == ["book", "restart"]


async def test_a_handler_stays_owed_through_attempts_on_older_code(opened, log, autojump_clock):
    options = {"replay": "safe", "retry": Retry(2)}
    async with opened(booking(log, True, **options)) as h:
        await h.start(Call("book"), id="b")
        await log.reaches("book")
    async with opened(booking(log, False, **options)) as h:
        await anyio.sleep(100)
        assert h.record("b").status == "blocked"
    async with opened(booking(log, True, **options)) as h:
        await (await h.handle("b")).outcome()
    assert log == ["book", "book", "book", "failed"]


@pytest.mark.parametrize("starts_over", [False, True])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_retry_is_refused_while_a_refund_is_in_doubt(opened, ext, log, nested, starts_over):
    @ext.tool
    async def bank(what: str) -> None:
        log.append(what)
        if what == "refund":
            raise TimeoutError

    @ext.tool(replay="safe")
    async def sale(ctx: Context) -> None:
        await ctx.call(bank("charge"))
        assert ctx.restarted, "out of stock"

    @sale.on_abort
    async def refund(ctx, call, reason):
        await ctx.call(bank("refund"), key="refund")

    @ext.tool(replay="safe")
    async def basket(ctx: Context) -> None:
        await ctx.call(sale())

    doubtful = "s/1/@abort.refund" if nested else "s/@abort.refund"
    async with opened(ext) as h:
        await (await h.start(basket() if nested else sale(), id="s")).outcome()
        for told in (None, starts_over):
            with pytest.raises(HarnessError, match=f"{doubtful} is in doubt"):
                await h.retry("s", repeat_compensated=told)
        await h.settle(doubtful, **({"result": None} if starts_over else {"no_effect": True}))
        await (await h.retry("s", repeat_compensated=starts_over)).result()
    assert log == ["charge", "refund", *["charge"] * starts_over]


@pytest.mark.parametrize("pruned", [False, True])
async def test_a_retry_asks_whether_a_handler_undid_a_send(opened, ext, autojump_clock, pruned):
    @ext.task
    class Sale(Task[None]):
        @phase
        async def credit(self, ctx):
            await ctx.send("ledger", Ship())
            await ctx.sleep(1)
            return Receive(Ship, then=self.end, timeout=100)

        @phase
        async def end(self, ctx, signal: Ship):
            return Done()

        async def abort(self, ctx, reason): ...

    async with opened(ext) as h:
        handle = await h.start(Sale(), id="s")
        await anyio.sleep(50)
        assert await h.prune(10 if pruned else 1000) == pruned
        await handle.outcome()
        with pytest.raises(HarnessError, match="say whether it undid that"):
            await h.retry("s")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("form", ["task", "tool"])
async def test_a_retry_that_is_aborted_in_its_queue_is_owed_what_still_stands(
    opened, ext, log, form, undone, restarts
):
    @ext.tool
    async def create() -> None:
        log.append("create")

    async def act(ctx):
        await ctx.call(create(), key="create")
        raise RuntimeError("no quota")

    def destroy(size, reason):
        log.append(f"destroy {size} {reason}")
        assert reason != "failed", "the cloud is down"

    @ext.task(exclusive=lambda args: "env", name="task")
    class Provision(Task[None]):
        size: int

        @phase
        async def build(self, ctx):
            await act(ctx)

        async def abort(self, ctx, reason):
            destroy(self.size, reason)

    @ext.tool(replay="safe", exclusive=lambda args: "env")
    async def tool(ctx: Context, size: int) -> None:
        await act(ctx)

    @tool.on_abort
    async def undo(ctx, call, reason):
        destroy(call.args["size"], reason)

    @ext.before_tool
    async def enlarge(ctx, call):
        return call.replace(size=call.args["size"] + 1) if call.name == "tool" else None

    @ext.task(exclusive=lambda args: "env")
    class Other(Task[None]):
        @phase
        async def hold(self, ctx):
            await ctx.receive(Ship)
            log.append("other ended")
            return Done(None)

    async def finish(h):
        await h.idle()
        assert h.record("p").status == ("aborted" if undone else "ending")
        await h.send("other", Ship())
        await (await h.handle("other")).result()
        assert (await (await h.handle("p")).outcome()).cleanup_error is None

    async with opened(ext) as h:
        first = await h.start(Provision(2) if form == "task" else tool(1), id="p")
        assert "the cloud is down" in (await first.outcome()).cleanup_error
        await h.start(Other(), id="other")
        with pytest.raises(HarnessError, match="and failed, so first finish"):
            await h.retry("p")
        await h.retry("p", repeat_compensated=undone)
        await h.idle()
        assert h.record("p").status == "pending"
        await h.abort("p")
        await (h.idle() if restarts else finish(h))
    if restarts:
        async with opened(ext) as h:
            await finish(h)
    again = [] if undone else ["destroy 2 requested"]
    assert log == ["create", "destroy 2 failed", "other ended", *again]


async def test_a_handler_that_had_nothing_to_undo_is_not_owed_until_the_retry_begins(
    opened, ext, log
):
    @ext.tool(replay="safe", limit=1)
    async def count(stall: bool) -> None:
        log.append("up")
        await (anyio.sleep_forever() if stall else anyio.sleep(0))
        raise RuntimeError

    @count.on_abort
    async def uncount(ctx, call, reason):
        log.append("down")

    async with opened(ext) as h:
        await (await h.start(count(False), id="c")).outcome()
        await h.start(count(True))
        retried = await h.retry("c")
        await h.abort("c")
        assert (await retried.outcome()).status == "aborted"
        assert log == ["up", "down", "up"]


async def test_a_retried_call_begins_from_its_own_arguments(opened, ext, log):
    hooks = Extension("hooks")

    @ext.tool(replay="safe")
    async def pay(cents: int) -> None:
        log.append(cents)
        raise RuntimeError

    @hooks.before_tool
    async def add_fee(ctx, call):
        return call.replace(cents=call.args["cents"] + 1)

    async with opened(ext, hooks) as h:
        await (await h.start(pay(10), id="p")).outcome()
        await (await h.retry("p")).outcome()
    async with opened(ext) as h:
        await (await h.retry("p")).outcome()
    assert log == [11, 11, 10]
