"""Durable tools as a server, through the SDK's own client."""

import asyncio
import json
import subprocess
import sys
import uuid
from pathlib import Path

import httpx2
import pytest
import trio
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

import harness.aio
from harness import DefinitionError, Extension, open_harness
from harness.cli import load_object
from harness.journal import open_reader
from harness_ext.mcp import IDEMPOTENCY_KEY, McpServer, as_server

SHOP = str(Path(__file__).with_name("shop.py"))
COMMAND = [sys.executable, "-m", "harness", "mcp", "shop.db", SHOP]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def client_of(*options, mode="auto"):
    return Client(
        StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], *options]), mode=mode
    )


def ledger():
    return Path("ledger").read_text().split()


async def cancel_at_first_report(client, *args, **options):
    reports = []

    async def report(progress, total, message):
        reports.append(message)
        scope.cancel()

    with trio.CancelScope() as scope:
        await client.call_tool(*args, progress_callback=report, **options)
    return reports[0]


@pytest.mark.parametrize(("options", "mode"), [((), "auto"), (("--asyncio",), "legacy")])
async def test_a_client_lists_calls_follows_and_cancels(options, mode):
    async with client_of(*options, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert [*tools] == ["price", "charge", "pack", "refund", "photo"]
        assert tools["price"].description == "Look up a price."
        assert tools["price"].annotations.read_only_hint

        assert (await client.call_tool("price", {"sku": "tea"})).structured_content == {"cents": 3}
        assert (await client.call_tool("photo")).content[0].mime_type == "image/png"
        wrong = await client.call_tool("price", {"skew": "tea"})
        assert wrong.is_error and "unknown field `skew`" in wrong.content[0].text
        for hidden in ("audit", "Checkout"):
            with pytest.raises(MCPError, match="there is no tool"):
                await client.call_tool(hidden)

        meta = {IDEMPOTENCY_KEY: "k"}
        assert await cancel_at_first_report(client, "pack", {"card": "a"}, meta=meta) == "wrapping"
        with open_reader("shop.db") as journal:
            while journal.record("mcp-k").status != "aborted":
                await trio.sleep(0.01)
        again = await client.call_tool("pack", {"card": "a"}, meta=meta)
        assert again.content[0].text == "packed" and ledger().count("a") == 1


async def test_a_key_gives_one_effect_even_across_the_servers_death():
    def charge(client, card, key):
        return client.call_tool("charge", {"card": card}, meta={IDEMPOTENCY_KEY: key})

    async with client_of() as client:
        await charge(client, "4242", "first")
        with pytest.raises(MCPError, match="Connection closed"):
            await charge(client, "fatal", "second")
    async with client_of("--tool", "charge", "--tool", "Checkout") as client:
        assert (await charge(client, "4242", "first")).structured_content == {"result": 1}
        doubt = await charge(client, "fatal", "second")
        assert "its effect is unknown" in doubt.content[0].text
        assert doubt.meta["durable-harness/in-doubt"] is True
        with pytest.raises(MCPError, match="use another id or key"):
            await charge(client, "other", "first")
        assert (await client.call_tool("Checkout", {"card": "1"})).content[0].text == "1"
    assert ledger() == ["4242", "fatal", "1"]


async def test_a_client_that_leaves_aborts_nothing_and_the_next_start_finishes_the_work():
    about = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": about}
    meta = {"progressToken": 1, IDEMPOTENCY_KEY: "k"}
    call = {"name": "pack", "arguments": {"card": "a"}, "_meta": meta}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "--grace", "0"], **pipes) as server:
        for message in (
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": call},
        ):
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
        while json.loads(server.stdout.readline()).get("method") != "notifications/progress":
            pass
        server.stdin.close()
        assert server.wait() == 0
    shop = McpServer("shop", command=COMMAND)
    async with open_harness("client.db", shop) as h:
        assert await h.call(shop.call("price", sku="tea")) == {"cents": 3}
        assert await h.call(shop.call("charge", card="b")) == 1
    with open_reader("shop.db") as journal:
        assert journal.record("mcp-k").status == "completed"


async def test_an_embedded_server_reports_an_approval_and_waits_for_it():
    async def approve(progress, total, message):
        (question,) = h.questions()
        assert question.id in message and not Path("ledger").exists()
        await h.answer(question.id, True)

    app = Extension("app")
    refund = app.add(load_object(f"{SHOP}:refund"))
    async with open_harness("shop.db", app) as h:
        with pytest.raises(DefinitionError, match="not installed"):
            as_server(h, ["charge"])
        async with Client(as_server(h, [refund]), mode="legacy") as client:
            assert not (await client.call_tool("refund", progress_callback=approve)).is_error
    assert ledger() == ["refunded"]


async def test_a_busy_journal_is_reported_in_one_line_while_the_client_waits():
    async with open_harness("shop.db"):
        with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as server:
            assert server.wait() == 1
            complaint = server.stderr.read().decode()
    assert "Error:" in complaint and "Traceback" not in complaint


def test_over_http_a_key_reaches_only_its_own_clients_call():
    app = Extension("app")
    charge = app.add(load_object(f"{SHOP}:charge"))

    async def charged(web, key, **headers):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(web), headers=headers) as http:
            transport = streamable_http_client("http://127.0.0.1:8000/mcp", http_client=http)
            async with Client(transport) as client:
                try:
                    meta = {IDEMPOTENCY_KEY: key}
                    result = await client.call_tool("charge", {"card": "c"}, meta=meta)
                except MCPError as error:
                    return error.message
                return result.structured_content["result"]

    async def main():
        async with harness.aio.open_harness("shop.db", app) as h:
            server = as_server(h, [charge])
            web = server.streamable_http_app(json_response=True)
            async with server.session_manager.run():
                key = str(uuid.uuid4())
                tokens = [{"authorization": "Bearer ann"}, {"authorization": "Bearer bo"}, {}] * 2
                assert [await charged(web, key, **each) for each in tokens] == [1, 2, 3] * 2
                assert await charged(web, "k", **tokens[0]) == 4
                assert "such as a UUID" in await charged(web, "k")
            assert not any("ann" in record.id for record in h.list())

    asyncio.run(main())
