"""The handlers that Restate's server calls. $WORKLOAD and $HOLD come from `restate_peer`."""

import asyncio
import os
from typing import Any

import msgspec
import restate
from restate.serde import DefaultSerde, Serde

from benchmarks.orders import STEPS, PlainOrder, Shop

PAYLOAD = "x" * 200
Message = dict[str, Any]

workload = os.environ["WORKLOAD"]
shop = Shop(workload if workload.startswith("orders") else "orders-1")
bench = restate.Service("bench")
executed: list[None] = []  # One item per step, child or tool body run by this process.


class DataclassSerde(Serde[PlainOrder]):
    """Many times as fast as the SDK's own way with dataclasses."""

    def deserialize(self, buf: bytes) -> PlainOrder:
        return msgspec.json.decode(buf, type=PlainOrder)

    def serialize(self, obj: PlainOrder | None) -> bytes:
        return msgspec.json.encode(obj)


serde = DataclassSerde() if shop.order_class is PlainOrder else DefaultSerde(shop.order_class)
# With a hint, the SDK doesn't inspect a function at each step.
AS_ORDER = restate.RunOptions(serde=serde, type_hint=shop.order_class)
AS_INT, AS_MESSAGE = restate.RunOptions(type_hint=int), restate.RunOptions(type_hint=dict)


async def stamp(order: Any, note: str) -> Any:
    return shop.stamp(order, note)


@bench.handler(input_serde=serde, output_serde=serde)
async def fulfil(ctx: restate.Context, order: shop.order_class) -> shop.order_class:
    step = shop.stamp if shop.has_plain_steps else stamp
    for note in STEPS:
        order = await ctx.run_typed(note, step, AS_ORDER, order, note)
    return order


async def increment(count: int) -> int:
    executed.append(None)
    if count == 1 and "HOLD" in os.environ:
        await asyncio.Event().wait()
    return count + 1


@bench.handler()
async def counter(ctx: restate.Context, steps: int) -> int:
    count = 0
    for _ in range(steps):
        count = await ctx.run_typed("increment", increment, AS_INT, count)
    return count


@bench.handler()
async def child(ctx: restate.Context, i: int) -> int:
    executed.append(None)
    return i


@bench.handler()
async def parent(ctx: restate.Context, n: int) -> int:
    calls = [ctx.service_call(child, i) for i in range(n)]
    return sum([await call for call in calls])


async def echo(i: int) -> int:
    executed.append(None)
    return i


@bench.handler()
async def outer(ctx: restate.Context, n: int) -> int:
    return sum([await ctx.run_typed("echo", echo, AS_INT, i) for i in range(n)])


async def model(messages: list[Message], turns: int) -> Message:
    i = len(messages) // 2
    if i == turns:
        return {"role": "assistant", "content": "done"}
    return {"role": "assistant", "call": {"id": str(i), "name": "lookup", "args": {"i": i}}}


async def lookup(call: Message) -> Message:
    executed.append(None)
    return {"role": "tool", "call_id": call["id"], "content": PAYLOAD}


@bench.handler()
async def chat(ctx: restate.Context, turns: int) -> list[Any]:
    messages: list[Message] = [{"role": "user", "content": "go"}]
    while "call" in (reply := await ctx.run_typed("model", model, AS_MESSAGE, messages, turns)):
        messages += [reply, await ctx.run_typed("lookup", lookup, AS_MESSAGE, reply["call"])]
    return [reply["content"], sum(message.get("content") == PAYLOAD for message in messages)]


@bench.handler()
async def bodies(ctx: restate.Context, _: int) -> int:
    return len(executed)


app = restate.app([bench])
