"""The protocol's reference servers in TypeScript. `.ci/run` installs them in `npm/`."""

import asyncio
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import harness.aio
from harness import Failed, open_harness
from harness.agent import Document, Image, Text
from harness_ext.mcp import McpServer
from tests.mcp_bridge.test_questions import questions

PACKAGES = Path(__file__).with_name("npm") / "node_modules/@modelcontextprotocol"
EVERYTHING = ["node", PACKAGES / "server-everything/dist/index.js"]
# By itself it listens on every interface, and one of its tools shows its environment.
ON_LOOPBACK = """data:text/javascript,
import {Server} from "node:net";
const listen = Server.prototype.listen;
Server.prototype.listen = function (port, then) {
    return listen.call(this, port, "127.0.0.1", then);
};
"""
pytestmark = pytest.mark.skipif(
    not PACKAGES.exists() and not os.environ.get("HARNESS_REQUIRE_SERVERS"),
    reason="run `npm ci` in tests/mcp_bridge/npm",
)


async def use_everything(h, server):
    assert await h.call(server.call("get-sum", a=2, b=3)) == "The sum of 2 and 3 is 5."
    with pytest.raises(Failed, match=r"CallRefused.*Invalid arguments"):
        await h.call(server.call("get-sum", a="two"))
    assert [*map(type, await h.call(server.call("get-tiny-image")))] == [Text, Image, Text]
    weather = await h.call(server.call("get-structured-content", location="Chicago"))
    assert weather.keys() == {"temperature", "conditions", "humidity"}
    parts = await h.call(server.call("get-resource-reference", resourceType="Blob", resourceId=1))
    assert [b"Resource 1" in part.data for part in parts if isinstance(part, Document)] == [True]
    assert (await h.call(server.call("get-resource-links", count=2))).count("[resource ") == 2

    handle = await h.start(server.call("trigger-elicitation-request"))
    (question,) = await questions(h)
    assert question.asker == handle.id
    await h.answer(question.id, {"name": "Ada", "integer": 7})
    assert "Name: Ada" in await handle.result()


def test_server_everything_on_stdio_and_asyncio(path):
    asyncio.run(use_it_on_stdio(path, McpServer("all", command=EVERYTHING)))


async def use_it_on_stdio(path, server):
    async with harness.aio.open_harness(path, server) as h:
        await use_everything(h, server)
        visit = server.call("trigger-url-elicitation", url="http://127.0.0.1/x", errorPath=True)
        handle = await h.start(visit)
        for _ in range(2):  # One before it takes the call, and one during it.
            (question,) = await questions(h)
            assert "\nOpen http" in question.prompt
            await h.answer(question.id, True)
        assert "accept" in await handle.result()


@contextmanager
def everything_on(port):
    env = {"PATH": os.environ["PATH"], "PORT": str(port)}
    command = ["node", "--import", ON_LOOPBACK, EVERYTHING[1], "streamableHttp"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, **pipes) as process:
        try:
            assert any(b"listening" in line for line in process.stderr)
            yield
        finally:
            process.kill()


async def test_server_everything_on_http_and_through_its_restart(path, hasty):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = McpServer("all", url=f"http://127.0.0.1:{port}/mcp")
    with ExitStack() as first:
        first.enter_context(everything_on(port))
        async with open_harness(path, server) as h:
            await use_everything(h, server)
            first.close()
            with everything_on(port):
                assert await h.call(server.call("echo", message="back")) == "Echo: back"


async def test_server_filesystem(path, tmp_path):
    (root := tmp_path / "files").mkdir()
    (root / "a.png").write_bytes(b"\x89PNG")
    command = ["node", PACKAGES / "server-filesystem/dist/index.js", root]
    async with open_harness(path, fs := McpServer("fs", command=command, trust_hints=True)) as h:
        await h.call(fs.call("write_file", path=str(root / "a"), content="thé"))
        assert await h.call(fs.call("read_text_file", path=str(root / "a"))) == {"content": "thé"}
        shown = await h.call(fs.on_demand[1]("fs_read_media_file", {"path": str(root / "a.png")}))
        assert shown[0] == Image(b"\x89PNG", "image/png") and "[attached]" in shown[1].text
        with pytest.raises(Failed, match=r"ToolError.*Access denied"):
            await h.call(fs.call("read_text_file", path=str(tmp_path / "outside")))
