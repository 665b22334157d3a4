"""A tool around a server's tool settles its doubt."""

import pytest
import trio

from harness import Call, Context, Extension, NoEffect, open_harness
from harness_ext.mcp import McpServer
from tests.mcp_bridge import scripted


@pytest.mark.parametrize("way", ["found", "held", "not found"])
async def test_a_wrapper_reconciles_or_holds_a_call_whose_reply_was_lost(path, way):
    def lose_reply(request, headers):
        if request["method"] == "tools/call" and request["params"]["name"] == "say":
            sent.append(request["params"]["arguments"]["reference"])
            return 500, b""

    sent, app = [], Extension("app")

    @app.tool(on_doubt="hold")
    async def say(ctx: Context) -> str:
        return await ctx.call(server.call("say", reference=ctx.idempotency_key))

    async def find(ctx: Context, call: Call) -> str:
        assert sent == [ctx.idempotency_key]
        if way == "not found":
            raise NoEffect("the server has no such reference")
        return await ctx.call(server.call("safely"))

    if way != "held":
        say.reconcile(after=0)(find)
    with scripted.on_http(lose_reply) as (url, _):
        server = McpServer("s", url=url, safe=["safely"])
        async with open_harness(path, server, app) as h:
            handle = await h.start(say(), id="say")
            if way == "held":
                await h.idle()
                assert h.record("say").status == "blocked"
                await h.settle("say", result="fine")
            outcome = await handle.outcome()
    # That nothing was found doesn't settle the nested call, whose doubt its owner then shares.
    expected = (None, True) if way == "not found" else ("fine", False)
    assert (outcome.value, outcome.in_doubt) == expected
    assert len(sent) == 1


async def test_a_wrapper_reconciles_a_call_that_a_restart_cut_off(path, server):
    app, sent = Extension("app"), trio.Event()

    @app.tool(on_doubt="hold")
    async def say(ctx: Context) -> str:
        unanswered = ctx.start(server.call("say", raw=""))
        await ctx.call(server.call("safely"))
        sent.set()
        return await unanswered.result()

    @say.reconcile
    async def find(ctx: Context, call: Call) -> str:
        return "found: " + await ctx.call(server.call("safely"))

    async with open_harness(path, server, app) as h:
        await h.start(say(), id="say")
        await sent.wait()
    async with open_harness(path, server, app) as h:
        assert await (await h.handle("say")).result() == "found: fine"
