"""An application with some of everything, and a journal of it at any size."""

from dataclasses import dataclass

from benchmarks.drivers.work import Child, bench
from harness import (
    Context,
    Extension,
    Harness,
    NoEffect,
    Query,
    Receive,
    Schedule,
    Signal,
    Step,
    Task,
    phase,
)
from harness.agent import Agent, Model, ModelMessage, Request, Text, UserMessage, conversation

office = Extension("office")
EXTENSIONS = bench, office
_AT_ONCE = 2000


class Ping(Signal):
    pass


class Balance(Query[int]):
    pass


@office.task
class Account(Task[None]):
    @phase
    async def listen(self, ctx: Context) -> Step[None]:
        return Receive(Ping | Balance, then=self.hear)

    @phase
    async def hear(self, ctx: Context, signal: Ping | Balance) -> Step[None]:
        if isinstance(signal, Balance):
            ctx.reply(0)
        return Receive(Ping | Balance, then=self.hear)


@office.tool(replay="safe")
async def approve(ctx: Context) -> bool:
    return await ctx.ask(bool, "Go on?", key="go")


@office.tool(on_doubt="hold")
async def charge() -> int:
    raise TimeoutError


@office.tool
async def decline() -> None:
    raise NoEffect("declined")


@office.tool(replay="safe")
async def race(ctx: Context, id: str) -> None:
    await ctx.send(id, Ping(), start=Account())
    await ctx.first([ctx.start(Child(1)), Ping], timeout=3600)
    ctx.append(id, "won", live=True)


@office.tool(replay="safe", limit=1)
async def queue(ctx: Context) -> None:
    await ctx.receive(Ping)


class Polite(Model):
    name = "polite"

    async def respond(self, request: Request, emit: object) -> ModelMessage:
        return ModelMessage((Text("Certainly."),))


@dataclass
class Cart:
    items: int = 0


clerk = office.add(Agent("clerk", model=Polite()))


def yearly(name: str) -> Schedule:
    return Schedule(name, Child(0), cron="0 0 1 1 *", overlap="allow")


async def fill(h: Harness, n: int) -> None:
    """Store `n` finished tasks, a fifth as many parked ones, and less of all else."""
    await h.start_all({f"old-{i}": Child(i) for i in range(100)})
    await h.start_all([queue() for _ in range(1 + n // 20)])
    for first in range(0, n, _AT_ONCE):
        count = min(_AT_ONCE, n - first)
        await h.start_all([*map(Child, range(count)), *(Account() for _ in range(count // 5))])
        await h.idle()
    for i in range(1 + n // 100):
        await h.add_schedule(yearly(f"kept-{i}"))
    for i in range(1 + n // 10):
        await h.append("notes", i)
    exchange = UserMessage((Text("Is there tea?"),)), ModelMessage((Text("Certainly."),))
    chat = await conversation(h, "long", clerk)
    for _ in range(1 + n // 100):
        await chat.add(*exchange)
