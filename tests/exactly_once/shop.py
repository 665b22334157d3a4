"""Two releases of a shop, whose `ctx.deps` is the bank.

Release 1 can't label a parcel that goes abroad, and fails after it has charged. Release 2 mends
that, stores a new field, and has a new phase, so release 1 can't run its orders.
"""

import anyio

from harness import (
    Call,
    Context,
    Done,
    Extension,
    Next,
    NoEffect,
    Receive,
    Retry,
    Signal,
    Task,
    phase,
)

Receipts = dict[str, str]


class Packed(Signal):
    pass


def payments(find_charges=True, pause=0.0, reply_pause=None, **options):
    """What both releases share. `pause` is how long the bank takes, each way by default."""
    ext = Extension("payments")

    @ext.tool(retry=Retry(3, delay=0.001, on=NoEffect), **options)
    async def charge(ctx: Context, what: str) -> str:
        await anyio.sleep(pause)
        id = ctx.deps.charge(ctx.idempotency_key, what)
        await anyio.sleep(reply_pause or pause)
        return id

    async def find(ctx: Context, call: Call) -> str:
        if id := ctx.deps.find(ctx.idempotency_key):
            return id
        raise NoEffect("the bank has no such charge")

    if find_charges:
        charge.reconcile(after=0, retry=Retry(3, delay=0.001))(find)

    @ext.tool(replay="safe")
    async def pay_for(ctx: Context, order: str, items: list[str]) -> Receipts:
        whats = [f"{order}: {item}" for item in items]
        return dict(zip(whats, await ctx.map(map(charge, whats)), strict=True))

    return ext


def release(number, **options):
    """The extensions of release 1 or 2."""
    ext = Extension("shop")

    class Steps(Task[Receipts]):
        name: str
        items: list[str]
        abroad: bool = False
        receipts: Receipts = {}

        @phase
        async def pay(self, ctx: Context):
            self.receipts = await ctx.call(
                Call("pay_for", {"order": self.name, "items": self.items})
            )
            return Receive(Packed, then=self.post)

        async def pay_postage(self, ctx: Context):
            what = f"{self.name}: postage"
            self.receipts[what] = await ctx.call(Call("charge", {"what": what}), key="postage")

    if number == 1:

        @ext.task
        class Order(Steps):
            @phase
            async def post(self, ctx: Context, packed: Packed):
                await self.pay_postage(ctx)
                if self.abroad:
                    raise KeyError("country")
                return Done(self.receipts)

    else:

        @ext.task(name="Order", version=2, migrate=lambda fields, version: fields)
        class NewOrder(Steps):
            label: str = ""

            @phase
            async def post(self, ctx: Context, packed: Packed):
                await self.pay_postage(ctx)
                self.label = "customs" if self.abroad else "plain"
                return Next(self.thank)

            @phase
            async def thank(self, ctx: Context):
                assert self.label, "a field was lost"
                return Done(self.receipts)

    return ext, payments(**options)


def order(name, items=("tea",), abroad=False):
    """An order, as a caller without the code describes it."""
    return Call("Order", {"name": name, "items": list(items), "abroad": abroad})


def due(name, items=("tea",)):
    """What such an order must be charged for."""
    return {f"{name}: {item}" for item in (*items, "postage")}
