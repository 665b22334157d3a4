"""An application for a journal with partitions, and the ways to run it."""

import itertools
from contextlib import asynccontextmanager
from typing import Any

import anyio

from harness import (
    Context,
    Done,
    Extension,
    Handle,
    Join,
    Query,
    Receive,
    Signal,
    Task,
    connect_async,
    phase,
)
from harness.agent import Agent
from harness.journal import partitions
from harness.testing import ScriptedModel
from harness_ext.postgres import Worker

market = Extension("market")
clerk = market.add(Agent("clerk", model=ScriptedModel(lambda request: "Noted.")))
began, gates, scripts = [], set(), {}


class Add(Signal):
    amount: int


class Close(Query[int]):
    pass


@market.task
class Till(Task[int]):
    total: int = 0

    @phase
    async def open(self, ctx):
        return Receive(Add | Close, then=self.count)

    @phase
    async def count(self, ctx, signal: Add | Close):
        if isinstance(signal, Close):
            ctx.reply(self.total)
            return Done(self.total)
        self.total += signal.amount
        return Receive(Add | Close, then=self.count)


@market.task
class Gather(Task[list[int]]):
    tills: list[Handle[int]]

    @phase
    async def wait(self, ctx):
        return Join(self.tills, then=self.end)

    @phase
    async def end(self, ctx, outcomes):
        return Done([outcome.value for outcome in outcomes])


@market.tool(replay="safe")
async def script(ctx: Context, name: str) -> Any:
    return await scripts[name](ctx)


@market.tool
async def charge(gate: str) -> str:
    began.append(gate)
    while gate not in gates:
        await anyio.sleep(0.01)
    return gate


@market.tool(replay="safe")
async def place(ctx: Context) -> int:
    ctx.append("sales", ctx.id)
    ctx.append(f"receipt {ctx.id}", "thanks")
    return ctx.harness.journal.partition.number


def scripted(fn):
    """The work that runs a test's own function."""
    scripts[name := f"script {len(scripts)}"] = fn
    return script(name)


def id_in(number, count=4, stem="id"):
    """An id whose place is this partition."""
    ids = (f"{stem}-{n}" for n in itertools.count())
    return next(id for id in ids if partitions.slot_of(id) % count == number)


@asynccontextmanager
async def working(url, *extensions, **options):
    """A worker, which is drained at the end of the block, and a client."""
    worker = Worker(url, market, *extensions, **options)
    with anyio.fail_after(50):
        async with anyio.create_task_group() as group, connect_async(url, market) as client:
            group.start_soon(worker.run)
            yield client
            worker.drain()


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)
