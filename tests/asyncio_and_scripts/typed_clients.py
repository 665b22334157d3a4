"""Type-checked and never run. An ignore that isn't needed fails the check."""

# pyright: reportUnnecessaryTypeIgnoreComment=true
from typing import Any, assert_type

from harness import Extension, Handle, Outcome, Query, aio, connect, connect_async
from harness.agent import Agent, Item
from harness.client import AsyncClient, AsyncHandle, ClientHandle
from harness.journal import Event, Record

app = Extension("app")


@app.tool
def double(number: int) -> int:
    return 2 * number


@app.tool
async def follow(other: Handle[int]) -> str:
    return str(await other.result())


class Total(Query[float]):
    pass


def synchronously(clerk: Agent[bytes]) -> None:
    with connect("app.db", app) as client:
        assert_type(client.call(double(1), id="d", timeout=5), int)
        started = client.start(double(1), at=5)
        assert_type(started.result(5), int)
        assert_type(started.outcome(), Outcome[int])
        assert_type(started.reply(), ClientHandle[int])
        assert_type(client.call(follow(started)), str)
        assert_type(client.start_all([double(1)])[0].result(), int)
        assert_type(client.abort(started).reply(), bool)
        assert_type(client.request("d", Total()).reply(), float)
        assert_type(client.retry("d").reply(), ClientHandle[Any])
        assert_type(client.handle("d"), ClientHandle[Any] | None)
        assert_type(client.list(limit=1), list[Record])
        assert_type(next(client.watch()), Event)
        assert_type(client.read(lambda journal: journal.left_open()), bool | None)
        assert_type(client.submit("c", clerk, "Hello").result(), bytes)
        chat = client.conversation("c", clerk)
        assert_type(chat.ask("Hello"), bytes)
        assert_type(chat.state(int), int)
        assert_type(next(chat.watch()), Item)

        client.call(double(1), name="d")  # type: ignore[call-arg]
        client.start(double)  # type: ignore[arg-type]
        client.cancel("d")  # type: ignore[attr-defined]


async def on_a_loop(clerk: Agent[bytes]) -> None:
    assert_type(connect_async("app.db"), AsyncClient)
    async with aio.connect("app.db", app) as client:
        assert_type(await client.call(double(1)), int)
        started = await client.start(double(1))
        assert_type(await started.result(5), int)
        assert_type(await client.call(follow(started)), str)
        assert_type(await (await client.request("d", Total())).reply(), float)
        assert_type(await client.handle("d"), AsyncHandle[Any] | None)
        assert_type(await anext(client.watch()), Event)
        assert_type(await client.conversation("c", clerk).ask("Hello"), bytes)

        await client.start(double)  # type: ignore[arg-type]
