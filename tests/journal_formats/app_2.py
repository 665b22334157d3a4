"""The program whose journals of format 2 are kept here. Nothing in it depends on today's date."""

from datetime import UTC, datetime

import anyio

from harness import (
    Context,
    Done,
    Extension,
    First,
    Limit,
    NoEffect,
    Outcome,
    Query,
    Receive,
    Schedule,
    Signal,
    Sleep,
    Task,
    phase,
)
from harness.agent import Agent, Budget, Price, Usage, change_state
from harness.testing import ScriptedModel

app = Extension("app")
WRITING = "writing"
"""The `deps` of the runner that is killed. Under any other, nothing stalls or fails."""
LARGE = "é".join(map(str, range(2000)))
PARKED = 300  # Enough that a restart leaves some unread.
FAR = datetime(2200, 1, 1, tzinfo=UTC)
NEW_YEAR = datetime(2025, 1, 1, tzinfo=UTC)
effects = []


class Go(Signal):
    word: str


class Size(Query[int]):
    pass


class Cart(Signal):
    skus: list[str] = []


async def stall_while_writing(ctx):
    if ctx.deps == WRITING:
        await ctx.details("stalled")
        await anyio.sleep_forever()


@app.tool(replay="safe", limit=Limit(100, every=60))
async def echo(text: str) -> str:
    return text


@app.tool(exclusive=lambda args: "the bank")
async def charge(ctx: Context) -> str:
    effects.append(ctx.id)
    await stall_while_writing(ctx)
    return "charged again"


@charge.reconcile
async def find_charge(ctx, call):
    return ctx.idempotency_key


@app.tool(on_doubt="hold")
async def wire(ctx: Context) -> str:
    effects.append(ctx.id)
    raise TimeoutError


@app.tool
async def mail(ctx: Context, error: str) -> str:
    if error and ctx.deps == WRITING:
        raise (NoEffect if error == "no effect" else TimeoutError)(error)
    effects.append(ctx.id)
    return "sent"


@app.tool(replay="safe")
async def order(ctx: Context, error: str) -> list[str]:
    return [await ctx.call(mail("")), await ctx.call(mail(error), key="second")]


@app.tool(approval=True)
async def wipe() -> str:
    return "wiped"


@app.tool(replay="safe")
async def steps(ctx: Context) -> list[object]:
    drawn = await ctx.memo("drawn", ctx.deps)
    stepped = await ctx.step("step", lambda: ctx.deps)
    await ctx.sleep(0)
    first = await ctx.receive(Go)
    sent = await ctx.send("listening", Go("from code"))
    ctx.append("progress", "half", live=True)
    await ctx.flush()
    await stall_while_writing(ctx)
    return [
        drawn,
        stepped,
        sent,
        first.word,
        (await ctx.receive(Go)).word,
        ctx.metadata["customer"],
    ]


@app.task
class Listen(Task[list[str]]):
    document: str = ""
    words: list[str] = []

    @phase
    async def listen(self, ctx):
        return Receive(Go | Size, then=self.take, timeout=FAR)

    @phase
    async def take(self, ctx, signal: Go | Size):
        if isinstance(signal, Size):
            ctx.reply(len(self.document))
        elif signal.word == "end":
            return Done([*self.words, self.document])
        else:
            self.words.append(signal.word)
        return await self.listen(ctx)


@app.task
class Asleep(Task[None]):
    @phase
    async def sleep(self, ctx):
        return Sleep(FAR, then=self.sleep)


@app.task
class Race(Task[str]):
    @phase
    async def wait(self, ctx):
        return First([ctx.start(Asleep()), Go], then=self.end)

    @phase
    async def end(self, ctx, winner: Outcome[None] | Go):
        return Done(winner.word)


@app.tool(replay="safe")
async def put(ctx: Context, sku: str) -> None:
    async with change_state(ctx, Cart) as cart:
        cart.skus.append(sku)


app.add(Schedule("yearly", lambda at: echo(str(at.year)), cron="0 0 1 1 *"))
model = ScriptedModel(
    [put("tea"), Usage(10, 2)],
    ["Added.", Usage(20, 2)],
    [wipe(), Usage(30, 2)],
    ["Bye.", Usage(40, 2)],
    price=Price(1, 2),
)
clerk = app.add(Agent("clerk", model=model, tools=[put, wipe], budget=Budget(usd=1)))
