"""An application whose charges end in doubt. `faults` says what goes wrong next."""

import anyio
from pydantic import BaseModel, Field

from harness import (
    Call,
    Context,
    Done,
    Extension,
    Failed,
    First,
    Outcome,
    Query,
    Receive,
    Retry,
    Signal,
    Task,
    phase,
)

billing = Extension("billing")
charges, faults = [], set()


async def take_money(cents: int) -> str:
    charges.append(cents)
    if "reply lost" in faults:
        raise TimeoutError("the bank didn't answer")
    return f"ch_{cents}"


charge = billing.tool(name="charge")(take_money)
held_charge = billing.tool(name="held_charge", on_doubt="hold")(take_money)
sought_charge = billing.tool(name="sought_charge")(take_money)
sought_once = billing.tool(name="sought_once")(take_money)
sought_or_held = billing.tool(name="sought_or_held", on_doubt="hold")(take_money)


@sought_or_held.reconcile(retry=Retry(1))
@sought_once.reconcile(retry=Retry(1))
@sought_charge.reconcile(retry=Retry(2, delay=3600))
async def find(ctx, call):
    if "search is back" in faults:
        return "found"
    raise ConnectionError("the search is down")


@billing.tool(replay="safe")
async def order(ctx: Context, tool: str = "charge") -> str:
    if "moved" in faults:
        tip = ctx.start(charge(1), key="tip")
        await tip.result()
    if "reordered" in faults:
        ctx.start(charge(1), key="tip")
        await anyio.sleep(0.1)
    paid = await ctx.call(Call(tool, {"cents": 450}), key="charge")
    if "bug" in faults:
        raise KeyError("address")
    return paid


@billing.tool(replay="safe")
async def shrug(ctx: Context, times: int) -> None:
    for n in range(times):
        try:
            await ctx.call(charge(n))
        except Failed:
            continue


@billing.tool(replay="safe")
async def refunded(ctx: Context) -> str:
    return await order.fn(ctx)


@billing.tool(replay="safe")
async def shrug_and_fail(ctx: Context) -> None:
    await ctx.call(shrug(1))
    raise KeyError("address")


@shrug_and_fail.on_abort
@refunded.on_abort
async def refund(ctx, call, reason):
    charges.append(-450)


@billing.tool(replay="safe")
async def wait_for_post(ctx: Context) -> None:
    await ctx.call(charge(2 if "other call" in faults else 1))
    await ctx.receive(Paid)


class Paid(Signal):
    cents: int


class Balance(Query[int]):
    pass


@billing.task
class Account(Task[None]):
    cents: int = 0

    @phase
    async def wait(self, ctx):
        return Receive(Paid | Balance, then=self.take)

    @phase
    async def take(self, ctx, signal: Paid | Balance):
        if isinstance(signal, Balance):
            ctx.reply(self.cents)
        else:
            self.cents += signal.cents
        return await self.wait(ctx)


@billing.task
class Race(Task[None]):
    @phase
    async def wait(self, ctx):
        return First([ctx.start(Account(), key="account"), Paid], then=self.end, timeout=3600)

    @phase
    async def end(self, ctx, first: Paid | Outcome[None]):
        return Done(None)


class Card(BaseModel):
    last_digits: str = Field(alias="lastDigits")
    number: str = Field(exclude=True)


@billing.tool(replay="safe")
async def card() -> Card:
    return Card(lastDigits="4242", number="4000 0000 0000 4242")
