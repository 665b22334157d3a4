"""Whatever a server replies, the call ends, and keeps all that the reply says."""

import json
import sys

import pytest

from harness import Failed, open_harness
from harness.agent import Agent, Document, Image, Text
from harness.testing import ScriptedModel
from harness_ext.mcp import McpServer
from tests.mcp_bridge import scripted


def text(words):
    return {"type": "text", "text": words}


def ok(words):
    return (
        f'{{"jsonrpc":"2.0","id":ID,"result":{{"content":[{{"type":"text","text":"{words}"}}]}}}}'
    )


PICTURE = {"type": "image", "data": "UE5H", "mimeType": "image/png"}
READABLE = {
    ok(r"cut \ud83d"): "cut \ufffd",
    ok("caf\xe9"): "caf\ufffd",
    ok("a\tb"): "a\tb",
    "working..." + ok("after noise"): "after noise",
    ok("quoted").replace("ID", '"ID"'): "quoted",
    ok("both")[:-1] + ',"error":null}': "both",
    '{"jsonrpc":"2.0","id":ID,"result":{"structuredContent":{"x":NaN}}}': '{"x":"NaN"}',
}
FAILING = {
    '{"jsonrpc":"2.0","id":ID,"error":{"code":-32000,"message":null,"data":"disk"}}': "disk",
    '{"jsonrpc":"2.0","id":ID,"error":{"code":"ENOENT","message":"gone"}}': "gone",
    '{"jsonrpc":"2.0","id":ID,"error":"boom"}': "boom",
    '{"jsonrpc":"2.0","id":ID,"result":"bare"}': "bare",
    '{"jsonrpc":"2.0","id":ID}': "malformed",
    '{"jsonrpc":"2.0","id":null,"error":{"code":-32603,"message":"whose"}}': "whose",
    '{"jsonrpc":"2.0","id":"other","error":{"code":-32603,"message":"wrong id"}}': "wrong id",
    ok("cut off")[:-9]: "may have had its effect",
}


async def try_all(h, server):
    for raw, expected in READABLE.items():
        assert await h.call(server.call("say", raw=raw + "\n")) == expected
    for raw, expected in FAILING.items():
        with pytest.raises(Failed, match=f"ToolError.*{expected}"):
            await h.call(server.call("say", raw=raw + "\n"))
    assert await h.call(server.call("say")) == "fine"


async def test_flawed_replies_on_stdio(path, server):
    async with open_harness(path, server) as h:
        await try_all(h, server)
        for raw in (ok("x"), f"[{ok('x')}]\n", '{"id":ID,"level":30}\nplain\n' + ok("x") + "\n"):
            assert await h.call(server.call("say", raw=raw)) == "x"


@pytest.mark.parametrize("events", [False, True])
async def test_flawed_replies_on_http(path, events):
    def as_events(request, headers):
        if events and request["method"] == "tools/call":
            body = b"data: " + scripted.reply_to(request).strip() + b"\r\n\r\n"
            return 200, body, {"content-type": "text/event-stream"}

    with scripted.on_http(as_events) as (url, _):
        async with open_harness(path, server := McpServer("s", url=url)) as h:
            await try_all(h, server)


async def test_a_reply_that_names_no_call_fails_only_the_call_that_is_left(path, server):
    stray = '{"jsonrpc":"2.0","error":{"code":-32603,"message":"whose"}}\n'
    async with open_harness(path, server) as h:
        slow = await h.start(server.call("say", raw='{"jsonrpc":"2.0","method":"x"}\n'))
        await h.call(server.call("say"))
        number = 4  # After the two greetings and the list.
        lost = await h.start(server.call("say", raw=stray))
        await h.call(
            server.call("say", raw=ok("late").replace("ID", str(number)) + f"\n{ok('')}\n")
        )
        assert await slow.result() == "late"
        assert "whose" in (await lost.outcome()).message


async def test_a_server_that_dies_is_missed_even_if_its_child_holds_the_pipe(path, hasty):
    serve = f"sleep 600 & sed -u '/tools.call/Q' | {sys.executable} -S {scripted.__file__}"
    async with open_harness(path, server := McpServer("s", command=["sh", "-c", serve])) as h:
        with pytest.raises(Failed, match="its effect is unknown"):
            await h.call(server.call("say"))


async def test_every_kind_of_content_arrives(path, server):
    blocks = [
        PICTURE | {"data": "data:image/png;base64,UE\n5H", "annotations": {"priority": 9}},
        {"type": "audio", "data": "V0FWRQ", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "x://a", "text": "A"}},
        {"type": "resource", "resource": {"uri": "x://d/b.pdf", "blob": "UERG", "mimeType": "a/p"}},
        {"type": "resource_link", "uri": "x://c", "name": "c", "description": "The third"},
        {"type": "hologram", "depth": 3},
        PICTURE | {"data": "?"},
    ]
    async with open_harness(path, server) as h:
        assert await h.call(server.call("say", result={"content": blocks})) == [
            Image(b"PNG", "image/png"),
            Document(b"WAVE", "audio/wav"),
            Text("[resource x://a]\nA"),
            Text("[resource x://d/b.pdf]"),
            Document(b"PDF", "a/p", "b.pdf"),
            Text("[resource c: x://c] The third"),
            Text('{"type":"hologram","depth":3}'),
            Text('{"type":"image","data":"?","mimeType":"image/png"}'),
        ]
        failure = {
            "content": [text("No."), PICTURE],
            "structuredContent": {"a": 1},
            "isError": True,
        }
        with pytest.raises(Failed, match=r'No.\n\[image/png, 3 bytes\]\n\{"a":1\}'):
            await h.call(server.call("say", result=failure))


async def test_text_and_structure_are_both_kept_unless_one_repeats_the_other(path, server):
    async with open_harness(path, server) as h:
        for tool, texts, structured, expected in [
            ("say", ["Found 1."], {"n": ["tea"]}, 'Found 1.\n{"n":["tea"]}'),
            ("say", ["tea"], {"n": "tea", "more": 1}, 'tea\n{"n":"tea","more":1}'),
            ("say", ['{ "b": 1, "a": 2.0 }'], {"a": 2, "b": 1}, '{ "b": 1, "a": 2.0 }'),
            ("say", ["a", "b"], {"result": ["a", "b"]}, "a\nb"),
            ("say", [], [1], "[1]"),
            ("typed", ['{"n": 1}'], {"n": 1}, {"n": 1}),
            ("typed", ["Stale."], {"n": 1}, {"n": 1, "_content": [text("Stale.")]}),
            ("typed", ["Only text."], None, "Only text."),
            ("wrapped", ["a", "2"], {"result": ["a", 2]}, ["a", 2]),
            ("wrapped", ['{"a": 1}'], {"result": [{"a": 1, "b": 0}]}, [{"a": 1, "b": 0}]),
            ("wrapped", ["Stale."], {"result": 1}, {"result": 1, "_content": [text("Stale.")]}),
        ]:
            result = {"content": [*map(text, texts)], "structuredContent": structured}
            assert await h.call(server.call(tool, result=result)) == expected
        assert await h.call(server.call("say", result={"toolResult": 7})) == '{"toolResult":7}'


async def test_a_model_sees_a_picture_that_comes_beside_a_structure(path, server):
    result = {"content": [PICTURE], "structuredContent": {"n": 3, "copy": "UE5H"}}
    by_name = server.on_demand[1]
    model = ScriptedModel(
        [server.call("typed", result=result), by_name("s_typed", {"result": result})], "Seen."
    )
    agent = server.add(Agent("looker", model=model, tools=["s_typed", by_name]))
    async with open_harness(path, server) as h:
        await h.call(agent("Look."))
    shown = (Image(b"PNG", "image/png"), Text('{"n":3,"copy":"[attached]"}'))
    assert [message.parts for message in model.requests[1].messages[-2:]] == [shown, shown]


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        (-32602, "Unknown tool", "CallRefused"),
        (-32602, "Invalid tools/call result: no content", "ToolError"),
        (-32603, "Internal error", "ToolError"),
    ],
)
async def test_only_an_error_from_before_the_tool_ran_is_a_refusal(
    path, server, code, message, kind
):
    raw = json.dumps({"jsonrpc": "2.0", "id": "ID", "error": {"code": code, "message": message}})
    async with open_harness(path, server) as h:
        with pytest.raises(Failed, match=f"{kind}.*{message}"):
            await h.call(server.call("say", raw=raw + "\n"))
