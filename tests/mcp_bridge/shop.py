"""The application that `harness mcp` offers in the tests. It runs in the test's folder."""

import dataclasses
import os
import signal
from pathlib import Path

import anyio

from harness import Context, Done, Extension, Step, Task, phase
from harness.agent import Image

print("a stray line, at import")
shop = Extension("shop")


@dataclasses.dataclass
class Price:
    cents: int


def note(line: str) -> int:
    with open("ledger", "a") as file:
        print(line, file=file)
    return Path("ledger").read_text().split().count(line)


@shop.tool(replay="safe", read_only=True)
async def price(sku: str) -> Price:
    """Look up a price."""
    print("a stray line, in a call")
    return Price(len(sku))


@shop.tool
async def charge(card: str) -> int:
    times = note(card)
    if card == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    return times


@shop.tool(replay="safe")
async def pack(ctx: Context, card: str) -> str:
    await ctx.call(charge(card))
    if note(f"packing-{card}") == 1:
        ctx.output("wrapping\n")
        await anyio.sleep_forever()
    return "packed"


@shop.tool(approval=True)
async def refund() -> None:
    note("refunded")


@shop.tool
async def photo() -> Image:
    return Image(b"\x89PNG", "image/png")


@shop.tool(callers="code")
async def audit() -> None:
    note("audited")


@shop.task
class Checkout(Task[int]):
    card: str

    @phase
    async def pay(self, ctx: Context) -> Step[int]:
        return Done(await ctx.call(charge(self.card)))
