"""The application that the commands are tried on. Files in the current folder steer it."""

from pathlib import Path

import anyio

from harness import Context, Done, Extension, Receive, Signal, Task, phase
from harness.agent import Agent, Budget, Price, Usage
from harness.testing import ScriptedModel

shop = Extension("shop")
DEPS = "the bank"


class Packed(Signal):
    parcel: str


@shop.tool(replay="safe")
async def price(sku: str) -> int:
    """Look up a price."""
    return 450


@shop.tool
async def charge(ctx: Context, cents: int) -> str:
    with Path("charges").open("a") as file:
        print(cents, file=file)
    ctx.output("contacting the bank\n")
    await ctx.details({"step": 1})
    while Path("slow").exists():
        await anyio.sleep(0.01)
    return f"ch_{cents} from {ctx.deps}"


@shop.tool(approval=True)
async def refund(cents: int) -> None: ...


@shop.tool
async def shout(ctx: Context, text: str) -> None:
    ctx.output(text)
    await ctx.details({text: text})
    raise ValueError(text)


@shop.task
class Checkout(Task[str]):
    sku: str

    @phase
    async def pay(self, ctx: Context):
        paid = await ctx.call(charge(await ctx.call(price(self.sku))), key="charge")
        if Path("bug").exists():
            raise KeyError("address")
        return Done(paid)


@shop.task
class Ship(Task[str]):
    @phase
    async def wait(self, ctx: Context):
        return Receive(Packed, then=self.post)

    @phase
    async def post(self, ctx: Context, packed: Packed):
        return Done(packed.parcel)


model = ScriptedModel(
    [price("tea"), Usage(1000, 100)], ["Tea is $4.50.", Usage(2000, 200)], price=Price(3, 15)
)
clerk = shop.add(Agent("clerk", model=model, tools=[price], budget=Budget(usd=2)))
