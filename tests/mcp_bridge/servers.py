"""An MCP server on the SDK, for the client's tests: `servers.py FOLDER [SOCKET [legacy]]`.

It notes each call in FOLDER/calls, which outlives it as real effects do.
"""

import base64
import os
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.streamable_http import EventStore
from mcp.types import METHOD_NOT_FOUND, ImageContent, InputRequiredResult, TextContent

LEGACY = "legacy" in sys.argv


async def choose_era(ctx, call_next):
    if LEGACY and ctx.method == "server/discover":
        raise MCPError(METHOD_NOT_FOUND, "this server has sessions")
    return await call_next(ctx)


class Resumable(EventStore):
    """Gives each event an id, so that a client tries to resume a stream that breaks."""

    async def store_event(self, stream_id, message):
        return os.urandom(8).hex()

    async def replay_events_after(self, last_event_id, send_callback):
        return None


server = MCPServer("desk", log_level="ERROR", middleware=[choose_era])
calls = Path(sys.argv[1], "calls")


def note(line):
    with calls.open("a") as file:
        print(line, file=file)


def first_time(ctx):
    key = ctx.request_context.meta["durable-harness/idempotency-key"]
    note(key)
    return calls.read_text().count(key) == 1


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def header(ctx: Context, name: str) -> str:
    return ctx.request_context.request.headers[name]


@server.tool()
def variable(name: str) -> str | None:
    return os.environ.get(name)


@server.tool()
def refuse() -> str:
    raise ToolError("not today")


@server.tool(structured_output=False)
def photo():
    """Take a picture."""
    data = base64.b64encode(b"\x89PNG").decode()
    return [TextContent(text="Look:"), ImageContent(data=data, mime_type="image/png")]


@server.tool()
async def learn(ctx: Context) -> None:
    server.add_tool(lambda: "new", name="trick")
    await ctx.notify_tools_changed()


@server.tool()
def shred(ctx: Context, file: str) -> str | InputRequiredResult:
    if not ctx.input_responses:
        passes = {"type": "integer", "minimum": 1}
        form = {"type": "object", "properties": {"passes": passes}, "required": ["passes"]}
        params = {"message": f"Shred {file}?", "requestedSchema": form}
        request = {"method": "elicitation/create", "params": params}
        return InputRequiredResult(input_requests={"sure": request}, request_state="asked")
    assert ctx.request_state == "asked"
    if (answer := ctx.input_responses["sure"]).action != "accept":
        return answer.action
    note(file)
    return f"{answer.content['passes']} passes"


async def die_once(ctx: Context) -> str:
    if first_time(ctx):
        os._exit(1)
    return "survived"


async def stall_once(ctx: Context) -> str:
    if first_time(ctx):
        try:
            await ctx.report_progress(1, 2, "half way")
            await anyio.sleep_forever()
        finally:
            note("cancelled")
    return "through"


for fn in (die_once, stall_once):
    server.add_tool(fn)
    server.add_tool(fn, name=f"{fn.__name__}_safely")

if len(sys.argv) > 2:
    app = server.streamable_http_app(event_store=Resumable(), retry_interval=10)
    uvicorn.run(app, fd=int(sys.argv[2]), log_level="error")
else:
    server.run()
