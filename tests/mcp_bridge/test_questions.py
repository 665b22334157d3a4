"""Elicitation, in both of the protocol's forms."""

import json

import pytest

from harness import BadValue, open_harness
from harness_ext.mcp import McpServer
from tests.mcp_bridge.scripted import on_http
from tests.mcp_bridge.test_client import SERVER, calls_in, until


async def questions(h, count=1):
    await until(lambda: len(h.questions()) == count)
    return h.questions()


async def test_an_unsafe_calls_question_survives_a_restart_and_it_runs_once(tmp_path):
    desk = McpServer("desk", command=[*SERVER, tmp_path], approval=["shred"])
    async with open_harness(tmp_path / "j.db", desk) as h:
        await h.start(desk.call("shred", file="a"), id="a")
        await h.answer((await questions(h))[0].id, True)
        (question,) = await questions(h)
        assert question.prompt == "desk asks: Shred a?"
    # The new server can't read the state that the old one sealed, so the call starts over.
    async with open_harness(tmp_path / "j.db", desk) as h:
        assert await questions(h) == [question]
        with pytest.raises(BadValue, match="passes"):
            await h.answer(question.id, {"passes": 0})
        await h.answer(question.id, {"passes": 3})
        assert await (await h.handle("a")).result() == "3 passes"

        declined = await h.start(desk.call("shred", file="b"))
        for answer in (True, False):  # The host's approval, and then the server's question.
            await h.answer((await questions(h))[0].id, answer)
        assert await declined.result() == "decline"
    assert calls_in(tmp_path) == ["a"]


def asking(server, tool, message):
    """The scripted server asks under the id of the call, and replies with the answer."""
    params = {"message": message, "requestedSchema": {"type": "object", "properties": {}}}
    request = {"jsonrpc": "2.0", "id": "ID", "method": "elicitation/create", "params": params}
    return server.call(tool, raw=json.dumps(request) + "\n")


async def test_a_question_in_mid_call_outlives_a_restart_only_if_the_call_is_safe(path, server):
    async with open_harness(path, server) as h:
        await h.start(asking(server, "safely", "Read?"), id="safe")
        (question,) = await questions(h)
        await h.start(asking(server, "say", "Send?"), id="unsafe")
        assert {q.asker: q.prompt for q in await questions(h, 2)} == {
            "safe": "s asks: Read?",
            "unsafe": "s asks: Send?",
        }
    async with open_harness(path, server) as h:
        assert (await (await h.handle("unsafe")).outcome()).code == "interrupted"
        assert await questions(h) == [question]
        await h.answer(question.id, True)
        assert json.loads(await (await h.handle("safe")).result())["action"] == "accept"


async def test_a_question_is_never_put_to_another_tenants_call(path, server):
    async with open_harness(path, server) as h:
        first = await h.start(asking(server, "say", "Ann's?"), metadata={"user": "ann"})
        (question,) = await questions(h)
        second = await h.start(asking(server, "say", "Bo's?"), metadata={"user": "bo"})
        await h.call(server.call("say"))
        assert h.questions() == [question]
        await h.answer(question.id, False)
        assert "decline" in await first.result()
        (question,) = await questions(h)
        assert (question.asker, question.prompt) == (second.id, "s asks: Bo's?")


async def test_a_call_that_fails_after_its_answer_is_in_doubt(path, hasty):
    params = {"message": "Pay?", "requestedSchema": {"type": "object", "properties": {}}}
    requests = {"sure": {"method": "elicitation/create", "params": params}}

    def ask_then_fail(request, headers):
        if "inputResponses" in request.get("params", {}):
            return 502, b""

    with on_http(ask_then_fail) as (url, methods):
        async with open_harness(path, server := McpServer("s", url=url)) as h:
            result = {"resultType": "input_required", "inputRequests": requests}
            handle = await h.start(server.call("say", result=result))
            await h.answer((await questions(h))[0].id, True)
            assert (await handle.outcome()).in_doubt and methods.count("tools/call") == 2
