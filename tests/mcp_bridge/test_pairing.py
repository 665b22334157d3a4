"""A harness that calls another's tools."""

from contextlib import asynccontextmanager

import pytest
import trio
from mcp import Client

from harness import Call, Context, Extension, NoEffect, open_harness
from harness.agent import ToolCall, result_of
from harness_ext.mcp import McpServer, as_server, connection


@pytest.fixture
def paired(tmp_path, monkeypatch):
    @asynccontextmanager
    async def serve(app, tool):
        async with open_harness(tmp_path / "server.db", app) as h:
            server = as_server(h, [tool])
            monkeypatch.setattr(connection, "Client", lambda _, **rest: Client(server, **rest))
            yield h

    return serve


@pytest.mark.parametrize("safe", [[], ["act"]])
@pytest.mark.parametrize(
    ("replay", "error", "raised"),
    [
        ("unsafe", NoEffect, "CallRefused"),
        ("safe", NoEffect, "CallRefused"),
        ("safe", OSError, "ToolError"),
        ("unsafe", OSError, "ToolError"),
    ],
)
async def test_a_retry_runs_again_all_but_what_is_in_doubt(
    path, paired, safe, replay, error, raised
):
    app, runs = Extension("app"), []

    @app.tool(replay=replay)
    async def act() -> str:
        runs.append(1)
        if len(runs) == 1:
            raise error("down")
        return "done"

    doubt = (replay, error) == ("unsafe", OSError)
    remote = McpServer("s", url="http://127.0.0.1/unused", safe=safe)
    async with paired(app, act) as theirs, open_harness(path, remote) as h:
        outcome = await (await h.start(remote.call("act"), id="a")).outcome()
        assert (outcome.exception, len(runs)) == (raised, 1)
        assert outcome.in_doubt == (doubt or (error is OSError and not safe))
        told = result_of(ToolCall("", "act"), outcome, 10_000).text
        assert told.count("effect is unknown") == outcome.in_doubt
        if doubt:
            outcome = await (await h.retry("a", repeat_interrupted=True)).outcome()
            assert outcome.in_doubt and "stored failure" in outcome.message and len(runs) == 1
            await theirs.settle(next(iter(theirs.list())).id, no_effect=True)
        assert await (await h.retry("a", repeat_interrupted=True)).result() == "done"
        assert len(runs) == 2


@pytest.mark.parametrize("acted", [False, True])
async def test_a_call_that_a_close_cut_off_has_one_effect(path, paired, acted):
    app, effects, begun = Extension("app"), [], trio.Event()

    @app.tool
    async def act() -> str:
        if acted or begun.is_set():
            effects.append(1)
        if not begun.is_set():
            begun.set()
            await trio.sleep_forever()
        return "done"

    @act.reconcile(after=0)
    async def find(ctx: Context, call: Call) -> str:
        if not effects:
            raise NoEffect("not found")
        return "done"

    remote = McpServer("s", url="http://127.0.0.1/unused", safe=["act"])
    async with paired(app, act):
        async with open_harness(path, remote) as h:
            await h.start(remote.call("act"), id="a")
            await begun.wait()
        async with open_harness(path, remote) as h:
            assert await (await h.handle("a")).result() == "done"
    assert effects == [1]


async def test_asking_again_does_not_undo_an_operators_abort(path, paired):
    app, runs = Extension("app"), []

    @app.tool(replay="safe")
    async def act() -> None:
        runs.append(1)
        await trio.sleep_forever()

    remote = McpServer("s", url="http://127.0.0.1/unused", safe=["act"])
    async with paired(app, act) as theirs, open_harness(path, remote) as h:
        handle = await h.start(remote.call("act"), id="a")
        while not (runs and theirs.list()):
            await trio.sleep(0.01)
        await theirs.abort(theirs.list()[0].id)
        await handle.outcome()
        assert "aborted" in (await (await h.retry("a")).outcome()).message
    assert runs == [1]
