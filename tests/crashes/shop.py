"""A small workflow with one of everything that must be durable, for the exhaustive sweeps."""

from collections import Counter

import trio

from harness import Context, Done, Extension, Next, Retry, Step, Task, phase

shop = Extension("shop")
effects = Counter()


class Busy(Exception):
    pass


@shop.tool
async def charge(ctx: Context) -> str:
    effects["charge"] += 1
    await trio.sleep(1)
    return "paid"


@shop.tool(replay="safe", retry=Retry(2, delay=3600, on=Busy))
async def book(ctx: Context) -> str:
    if ctx.attempt == 1:
        raise Busy
    effects["book"] += 1
    return "booked"


@shop.task
class Order(Task[str]):
    paid: str = ""

    @phase
    async def pay(self, ctx: Context) -> Step[str]:
        assert not effects["ship"], "a checkpoint was lost"
        self.paid = await ctx.call(charge())
        return Next(self.ship)

    @phase
    async def ship(self, ctx: Context) -> Step[str]:
        effects["ship"] += 1
        return Done(f"{self.paid}, {await ctx.call(book())}")

    async def abort(self, ctx, reason):
        effects["refund"] += 1


async def order(h):
    """Place the order, or find it, and wait for it."""
    assert not effects["acknowledged"] or await h.handle("order"), "a start was lost"
    handle = await h.start(Order(), id="order")
    effects["acknowledged"] += 1
    return await handle.outcome()


def check(journal):
    """The order either went through, or was cut off in its charge and refunded."""
    payment, whole = journal.record("order/1"), journal.record("order")
    assert effects["charge"] <= 1
    if payment.status == "completed":
        assert bytes(whole.ending.value) == b'"paid, booked"'
        assert effects["charge"] and effects["book"] and not effects["refund"]
    else:
        assert (payment.ending.code, whole.status) == ("interrupted", "failed")
        assert effects["refund"] and not effects["ship"]
    assert journal.rows("PRAGMA integrity_check") == [("ok",)]
