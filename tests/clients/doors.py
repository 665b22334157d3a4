"""A harness and each client behind one async interface, so that a story can go through any."""

import inspect
from contextlib import asynccontextmanager
from functools import partial

import anyio

from harness import Handle, connect, connect_async
from harness.client import AsyncReceipt, Receipt

DOORS = "host", "sync", "async"


class Door:
    """Awaits what is async, runs what blocks in a thread, and waits for each receipt's reply."""

    def __init__(self, target, blocks):
        self._target, self._blocks = target, blocks

    async def run(self, fn, *arguments, **options):
        call = partial(fn, *arguments, **options)
        given = await anyio.to_thread.run_sync(call) if self._blocks else call()
        given = await given if inspect.isawaitable(given) else given
        if isinstance(given, list) and given and isinstance(given[0], Handle):
            return [await self._replied(each) for each in given]
        return await self._replied(given)

    async def _replied(self, given):
        return await self.run(given.reply) if isinstance(given, Receipt | AsyncReceipt) else given

    async def next(self, items):
        return await self.run(next if self._blocks else anext, items)

    def __getattr__(self, name):
        return partial(self.run, getattr(self._target, name))


@asynccontextmanager
async def door_to(kind, h, location, *extensions):
    if kind == "host":
        yield Door(h, blocks=False)
    elif kind == "sync":
        with connect(location, *extensions) as client:
            yield Door(client, blocks=True)
    else:
        async with connect_async(location, *extensions) as client:
            yield Door(client, blocks=False)
