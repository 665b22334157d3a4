"""A shop that charges each order exactly once, at a bank that would gladly charge it twice.

Usage: python demo_shop.py FOLDER [--bad-day]. On a bad day the bank hangs and the label printer
is broken. demo.py kills the shop on such a day.
"""

import sys
from pathlib import Path

import attrs
import trio

from harness import Call, Context, Extension, NoEffect, open_harness

ORDERS = {"ann": 450, "bo": 1200, "cy": 300, "di": 875}
shop = Extension("shop")


@attrs.frozen
class World:
    """The bank and the label printer. The bank's ledger is a file, so a kill doesn't touch it."""

    ledger: Path
    bad_day: bool

    async def take_money(self, customer: str, cents: int, key: str) -> str:
        await self._hang_if(customer == "cy", "the request for cy is stuck on its way")
        id = f"ch_{len(self.charges()) + 1}"
        with self.ledger.open("a") as file:
            print(id, customer, cents, key, file=file)
        print(f"bank      takes {cents} cents from {customer}: {id}")
        await self._hang_if(customer == "bo", "the reply for bo is stuck on its way")
        return id

    def charges(self) -> list[list[str]]:
        lines = self.ledger.read_text().splitlines() if self.ledger.exists() else []
        return [line.split() for line in lines]

    def print_label(self, customer: str) -> None:
        if self.bad_day and customer == "di":
            raise OSError("the label printer is jammed")

    async def _hang_if(self, unlucky: bool, what: str) -> None:
        if self.bad_day and unlucky:
            print(f"bank      {what}...")
            await trio.sleep_forever()


@shop.tool  # Unsafe, the default: it never begins again unless it is known to have had no effect.
async def charge(ctx: Context, customer: str, cents: int) -> str:
    return await ctx.deps.take_money(customer, cents, ctx.idempotency_key)


# This runs when nobody knows whether a charge went through. This bank never takes a request late.
@charge.reconcile(after=0)
async def find_charge(ctx: Context, call: Call[str]) -> str:
    for id, customer, _, key in ctx.deps.charges():
        if key == ctx.idempotency_key:
            print(f"reconcile finds {id} for {customer}")
            return id
    print(f"reconcile finds nothing for {call.args['customer']}")
    raise NoEffect("the bank has no such charge")


@shop.tool(replay="safe")  # It may run again, and then finds its charge where it left it.
async def order(ctx: Context, customer: str, cents: int) -> str:
    payment = await ctx.call(charge(customer, cents), key="charge")
    ctx.deps.print_label(customer)
    return payment


async def main(folder: str, *flags: str) -> None:
    world = World(Path(folder, "ledger.txt"), "--bad-day" in flags)
    async with open_harness(Path(folder, "shop.db"), shop, deps=world) as h:

        async def take(customer: str) -> None:
            # The same id finds the same work: this one line both starts and resumes it.
            handle = await h.start(order(customer, ORDERS[customer]), id=customer)
            outcome = await handle.outcome()
            print(f"order     {customer} {outcome.status}: {outcome.value or outcome.message}")

        async with trio.open_nursery() as nursery:
            for customer in ORDERS:
                nursery.start_soon(take, customer)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
