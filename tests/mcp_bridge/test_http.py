"""Statuses, sessions and pages, as servers and their gateways really give them."""

import time

import pytest

from harness import Failed, open_harness
from harness_ext.mcp import McpServer, ServerUnavailable
from tests.mcp_bridge.scripted import TOOLS, on_http

DOUBTFUL = ("ConnectionLost", "ToolError")
pytestmark = pytest.mark.usefixtures("hasty")


def first(method, *responses):
    left = list(responses)
    return lambda request, headers: left.pop(0) if left and request["method"] == method else None


def error(code, message):
    return {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}}


@pytest.mark.parametrize(
    ("status", "unsafe", "safe"),
    [
        (429, "fine", "fine"),
        (500, "ConnectionLost", "fine"),
        (503, "ConnectionLost", "fine"),
        (424, "ConnectionLost", "fine"),
        (401, "CallRefused", "CallRefused"),
        (403, "CallRefused", "CallRefused"),
        (413, "CallRefused", "CallRefused"),
        (202, "ToolError", "ToolError"),
    ],
)
async def test_a_call_is_sent_again_only_if_that_is_harmless(path, status, unsafe, safe):
    queue = []
    with on_http(lambda request, headers: queue.pop() if queue else None) as (url, methods):
        async with open_harness(path, server := McpServer("s", url=url, safe=["safely"])) as h:
            for tool, expected in {"say": unsafe, "safely": safe}.items():
                methods.clear()
                queue.append((status, b"<h1>Its words</h1>"))
                outcome = await (await h.start(server.call(tool))).outcome()
                assert (outcome.value or outcome.message).startswith(expected)
                assert outcome.in_doubt == (tool == "say" and expected in DOUBTFUL)
                assert methods == ["tools/call"] * (2 if outcome.value else 1)
                assert outcome.value or f"HTTP {status} <h1>Its words" in outcome.message


async def test_the_pause_that_a_server_asks_for_is_kept(path):
    pauses = [
        (429, b"", {"retry-after": each}) for each in ("0.2", "Fri, 01 Jan 2100 00:00:00 GMT")
    ]
    with on_http(first("tools/call", *pauses)) as (url, methods):
        async with open_harness(path, server := McpServer("s", url=url)) as h:
            began = time.monotonic()
            with pytest.raises(Failed, match=r"CallRefused.*asks for a pause of \d{10} s"):
                await h.call(server.call("say"))
            assert time.monotonic() - began >= 0.2 and methods.count("tools/call") == 2
            assert await h.call(server.call("say")) == "fine"


@pytest.mark.parametrize(
    "response",
    [
        (404, b""),
        (400, error(-32000, "Bad Request: No valid session ID provided")),
        (400, b"data: Bad Request: Server not initialized"),
    ],
)
async def test_unsafe_calls_in_a_lost_session_each_run_once_in_a_new_one(path, response):
    ran = []

    def forget(request, headers):
        if request["method"] == "tools/call":
            if headers["mcp-session-id"] == "1":
                return response
            ran.append(request["params"]["arguments"]["n"])

    with on_http(forget) as (url, methods):
        async with open_harness(path, server := McpServer("s", url=url)) as h:
            handles = await h.start_all([server.call("say", n=n) for n in range(4)])
            assert [await each.result() for each in handles] == ["fine"] * 4
    assert sorted(ran) == [0, 1, 2, 3] and methods.count("initialize") == 2


async def test_bad_arguments_under_status_400_cost_no_session(path):
    with on_http(first("tools/call", (400, error(-32602, "no session_id")))) as (url, methods):
        async with open_harness(path, server := McpServer("s", url=url)) as h:
            with pytest.raises(Failed, match=r"CallRefused.*no session_id"):
                await h.call(server.call("say"))
    assert methods.count("initialize") == 1


async def test_the_open_waits_out_a_busy_server_and_names_a_refused_token(path):
    with on_http(first("initialize", (503, b""), (429, b""))) as (url, _):
        async with open_harness(path, server := McpServer("s", url=url)) as h:
            assert await h.call(server.call("say")) == "fine"
    refusal = 401, b"", {"www-authenticate": 'Bearer error="invalid_token"'}
    with on_http(lambda *_: refusal) as (url, methods):
        with pytest.raises(ServerUnavailable, match=r"HTTP 401 .*invalid_token"):
            async with open_harness(path, McpServer("s", url=url)):
                pass
        assert methods.count("initialize") == 1


@pytest.mark.parametrize(
    "pages",
    [
        {None: (0, ""), "": (1, None)},
        {None: (0, "a"), "a": (1, "a")},
        {None: (0, "a"), "a": (1, ""), "": (0, "a")},
        {None: (0, "a"), "a": (1, "")},
    ],
)
async def test_paging_gets_every_tool_and_ends(path, pages):
    def page(request, headers):
        if request["method"] == "tools/list":
            if (cursor := request.get("params", {}).get("cursor")) not in pages:
                return 200, error(-32602, "bad cursor")
            result = {"tools": [TOOLS[pages[cursor][0]]], "nextCursor": pages[cursor][1]}
            return 200, {"jsonrpc": "2.0", "id": request["id"], "result": result}

    with on_http(page) as (url, _):
        async with open_harness(path, McpServer("s", url=url)) as h:
            assert [*h.registry.definitions][2:] == ["s_say", "s_safely"]
