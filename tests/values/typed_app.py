"""Checked by mypy and pyright, and never run. Strict mypy reports an ignore that isn't needed."""

from collections.abc import Sequence
from datetime import timedelta
from typing import assert_type

from harness import (
    Context,
    Done,
    Extension,
    Handle,
    Harness,
    Join,
    Limit,
    NoWait,
    Outcome,
    Receive,
    Retry,
    Signal,
    Step,
    Task,
    open_harness,
    phase,
)

shop = Extension("shop")


@shop.tool(replay="safe", retry=Retry(3))
async def price(sku: str) -> int:
    return len(sku)


@shop.tool
async def charge(ctx: Context, card: str, *, cents: int) -> str:
    return ctx.idempotency_key


@shop.tool
def weigh(sku: str) -> float:
    return 0.5


@shop.tool(timeout=5, limit=[Limit(20, every=1), 4])
def label(ctx: Context, sku: str) -> bytes:
    return sku.encode()


@shop.tool(
    retry=Retry(3, delay=timedelta(seconds=1), on=(ConnectionError, TimeoutError)),
    timeout=timedelta(minutes=1),
    limit=Limit(2, per=lambda args: args.host),
    exclusive=lambda args: NoWait(args.host),
    approval=lambda call: call.args["host"] == "production",
)
async def deploy(host: str) -> None: ...


class Depot:
    async def count(self, sku: str) -> int:
        return 1

    async def __call__(self, ctx: Context, sku: str) -> bool:
        return True


count = shop.tool(Depot().count)
has = shop.tool(name="has")(Depot())


class Packed(Signal):
    parcel: str


@shop.task(version=2, limit=[Limit(20, every=1), 4])
class Checkout(Task[str]):
    skus: list[str]

    @phase
    async def pay(self, ctx: Context) -> Step[str]:
        prices = assert_type([ctx.start(price(sku)) for sku in self.skus], list[Handle[int]])
        assert_type(await prices[0].result(), int)
        assert_type(await ctx.call(charge("4242", cents=1)), str)
        assert_type(await ctx.call(weigh("tea")), float)
        assert_type(await ctx.call(label("tea")), bytes)
        assert_type(await ctx.call(Checkout([])), str)
        assert_type(await ctx.map(price(sku) for sku in self.skus), list[int])
        assert_type(await ctx.receive(Packed), Packed)
        assert_type(await ctx.ask(bool, "Sure?"), bool)
        assert_type(await ctx.memo("rate", 1.5), float)
        return Join(prices, then=self.pack)

    @phase(timeout=60)
    async def pack(self, ctx: Context, prices: Sequence[Outcome[int]]) -> Step[str]:
        return Receive(Packed, then=self.ship)

    @phase
    async def ship(self, ctx: Context, packed: Packed) -> Step[str]:
        return Done(5)  # type: ignore[arg-type]


async def main() -> None:
    async with open_harness("shop.db", shop) as h:
        assert_type(h, Harness)
        assert_type(await h.call(price("tea")), int)
        assert_type(await h.call(deploy("staging")), None)
        assert_type(await h.call(count("tea")), int)
        assert_type(await h.call(has("tea")), bool)
        assert_type(await h.call(Checkout(["tea"]), id="order-1"), str)
        handle = assert_type(await h.start(Checkout(["tea"])), Handle[str])
        assert_type(await handle.outcome(), Outcome[str])
        assert_type(await h.start_all([price("tea")]), list[Handle[int]])
        assert_type(await h.start_all({"a": price("tea")}), list[Handle[int]])

        await h.call(price(5))  # type: ignore[arg-type]
        await h.call(charge("4242"))  # type: ignore[call-arg]
        await h.call(Checkout("tea"))  # type: ignore[arg-type]
        await h.call(price)  # type: ignore[arg-type]
        await h.send("order-1", "packed")  # type: ignore[arg-type]


@shop.tool(replay="safe")
async def stock(ctx: Context[dict[str, int]], item: str) -> int:
    return assert_type(ctx.deps, dict[str, int])[item]


async def restock(h: Harness) -> None:
    assert_type(await h.call(stock("tea")), int)


@shop.tool(replay="safe")
async def untyped_stock(ctx: Context, item: str) -> int:
    counts: dict[str, int] = ctx.deps
    return counts[item] + int(ctx.deps.spare[item])
