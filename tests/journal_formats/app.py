"""The program whose journals of format 1 are kept here, as release 0.1.0 wrote them."""

import gzip
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import trio

import harness
from harness import (
    Call,
    Context,
    Done,
    Extension,
    Join,
    Limit,
    Outcome,
    Receive,
    Retry,
    Signal,
    Sleep,
    Task,
    open_harness,
    phase,
)
from harness.agent import Agent, Budget, Image, Price, Reasoning, Usage, conversation
from harness.testing import ScriptedModel

app = Extension("app")
WRITTEN_AT = 1_800_000_000
HOUR = 3600


class Go(Signal):
    word: str


async def stall_while_writing(ctx):
    if ctx.deps == "writing":
        await trio.sleep_forever()


@app.tool(replay="safe", limit=Limit(100, every=60))
async def price(sku: str) -> int:
    return len(sku)


@app.before_tool
async def rename(ctx, call):
    return call.replace(sku="green tea") if call.args.get("sku") == "tea" else None


@app.tool(replay="safe")
async def slow(ctx: Context) -> str:
    ctx.output("working")
    await ctx.details({"done": 1})
    await stall_while_writing(ctx)
    return ctx.idempotency_key


@app.tool
async def charge(ctx: Context) -> None:
    await ctx.call(slow())


@charge.on_abort
async def refund(ctx, call, reason):
    await ctx.call(price(reason))


@app.tool(replay="safe", retry=Retry(2, delay=HOUR))
async def flaky(ctx: Context) -> int:
    if ctx.attempt == 1:
        raise OSError("down")
    return ctx.attempt


@app.tool
async def broken() -> None:
    raise ValueError("no")


@app.after_tool
async def leave_out_paths(ctx, call, outcome):
    return outcome.replace(traceback="")


@app.tool(approval=True)
async def wipe() -> str:
    return "wiped"


@app.tool(replay="safe")
async def waits(ctx: Context) -> list[object]:
    drawn = await ctx.memo("drawn", ctx.deps)
    await ctx.sleep(0)
    first = await ctx.receive(Go)
    name = await ctx.ask(str, "Name?")
    return [drawn, first.word, name, (await ctx.receive(Go)).word, ctx.metadata["customer"]]


@app.task(exclusive=lambda task: task.lock)
class Order(Task[str]):
    lock: str | None = None
    cents: int = 0

    @phase
    async def pay(self, ctx):
        self.cents = await ctx.call(price("tea"), key="a/b")
        return Sleep(HOUR, then=self.wait) if self.lock else await self.wait(ctx)

    @phase
    async def wait(self, ctx):
        return Receive(Go, then=self.ship)

    @phase
    async def ship(self, ctx, go: Go):
        await stall_while_writing(ctx)
        return Done(f"{go.word} {self.cents}")

    async def abort(self, ctx, reason):
        await stall_while_writing(ctx)


@app.task
class Both(Task[list[object]]):
    @phase
    async def start(self, ctx):
        ctx.start(slow(), key="aside", background=True)
        return Join([ctx.start(price("jam")), ctx.start(flaky())], then=self.end)

    @phase
    async def end(self, ctx, outcomes: Sequence[Outcome[int]]):
        return Done([outcome.value for outcome in outcomes])


model = ScriptedModel(
    [Reasoning("Hm."), "Hello.", Usage(10, 2)],
    [price("jam"), slow(), Usage(20, 2)],
    ["Bye.", Usage(30, 2)],
    price=Price(1, 2),
)
clerk = app.add(Agent("clerk", model=model, tools=[price, slow], budget=Budget(usd=1)))


async def write(path, kept):
    """Leave every kind of record, and work in every unfinished state, as a crash would."""
    async with open_harness(path, app, deps="writing", clock=lambda: WRITTEN_AT) as h:
        works = {"done": price("x"), "failed": broken(), "charge": charge(), "wipe": wipe()}
        works |= {"asleep": Order("k"), "queued": Order("k"), "held": Order("k"), "both": Both()}
        works |= {"receiving": Order(), "shipping": Order(), "ending": Order(), "waits": waits()}
        await h.start_all(works, metadata={"customer": "ann"})
        await h.start(slow(), id="late", timeout=HOUR)
        await h.hold("held")
        chat = await conversation(h, "chat", clerk)
        await chat.ask(["Hi", Image(b"\x89PNG", "image/png")], id="1")
        await chat.fork("fork")
        await chat.compact()
        await chat.set_budget(Budget(usd=2))
        await chat.submit("More", id="2")
        with harness.connect(path) as client:
            client.start(Call("missing"), id="blocked")
        await trio.sleep(0.5)
        for id in ("shipping", "asleep", "waits"):
            await h.send(id, Go("early"), key="once")
        await h.abort("ending")
        await h.retry("failed")
        await trio.sleep(0.5)
        await h.backup(copy := path.with_name("copy.db"))
        kept.write_bytes(gzip.compress(copy.read_bytes()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(write, Path(folder, "j.db"), Path(sys.argv[1]))
