"""One harness's connection to one server, which is made again when it is needed."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, cast

from harness import Context, HarnessError
from harness.extend import InDoubt, needs_extra
from harness_ext.mcp.listing import drop_flawed_tools, list_tools
from harness_ext.mcp.transports import Transport

with needs_extra("mcp"):
    import anyio
    import httpx2
    from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types
    from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost

IDEMPOTENCY_KEY = "durable-harness/idempotency-key"
"""The entry of a request's `_meta` that is the same whenever one call is sent again."""
log = logging.getLogger("harness.mcp")
_PAUSE_SECONDS_MAX = 60


class ServerUnavailable(HarnessError):
    """The server can't be started or reached. No call was sent, so nothing has happened."""


class ConnectionLost(InDoubt):
    """The server went away during a call, which may or may not have had its effect."""


class Connection:
    """`keep` holds the connection in a task of its own. `on_tools` gets each list of tools."""

    def __init__(
        self,
        name: str,
        transport: Transport,
        start_seconds: float,
        on_tools: Callable[["Connection", list[types.Tool]], None],
    ) -> None:
        self._name, self._transport, self._start_seconds = name, transport, start_seconds
        self._on_tools = on_tools
        self._client: Client | None = None
        self._error: Exception | None = None
        self._wanted, self._tried, self._changed = anyio.Event(), anyio.Event(), anyio.Event()
        self._life = anyio.CancelScope()
        self._closing = self._has_listed = self._ended = False

    async def keep(self) -> None:
        """Connect whenever a client is wanted, until `close`."""
        pause_seconds = 0.5
        await self._wanted.wait()
        while not self._closing:
            await self._connect()
            # Until its tools are known, no call can ask for the server.
            pause_seconds = min(2 * pause_seconds, _PAUSE_SECONDS_MAX)
            with anyio.move_on_after(None if self._has_listed else pause_seconds):
                await self._wanted.wait()

    def close(self) -> None:
        """Make `keep` stop the server and return."""
        self._closing = True
        self._wanted.set()
        self._drop()

    def _drop(self) -> None:
        self._client = None
        self._life.cancel()

    async def _connect(self) -> None:
        life = self._life = anyio.CancelScope(deadline=anyio.current_time() + self._start_seconds)
        self._error, self._ended, started = None, False, False
        try:
            with life:
                async with Client(
                    self._transport(self._on_end),
                    middleware=[functools.partial(drop_flawed_tools, self._name)],
                    message_handler=self._on_message,
                    # The effect has happened by then, and a failure would invite a repeat.
                    validate_tool_results=False,
                ) as client:
                    self._on_tools(self, await list_tools(client))
                    if self._ended:
                        raise ConnectionError("it ended as soon as it had listed its tools")
                    life.deadline = math.inf
                    self._client, self._has_listed, started = client, True, True
                    self._announce()
                    await self._follow_changes(client)
            raise TimeoutError(f"it gave no answer in {self._start_seconds:g} s")
        except Exception as error:
            self._client = None
            if not started:
                self._error = _innermost(error)
                self._announce()
                if isinstance(self._error, HarnessError):  # In the background, nobody else sees it.
                    log.error("%s", self._error)
            elif not self._closing:
                log.warning("lost the MCP server %s: the next call connects again", self._name)

    def _on_end(self) -> None:
        self._ended = True
        if self._client is not None:  # During the start, the SDK raises a better error.
            self._drop()

    def _announce(self) -> None:
        self._tried.set()
        self._tried = anyio.Event()
        if not self._closing:
            self._wanted = anyio.Event()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changed.set()

    async def _follow_changes(self, client: Client) -> None:
        async with anyio.create_task_group() as group:
            if (tools := client.server_capabilities.tools) and tools.list_changed:
                group.start_soon(self._listen, client)
            while True:
                await self._changed.wait()
                self._changed = anyio.Event()
                try:
                    self._on_tools(self, await list_tools(client))
                except (MCPError, HarnessError, ValueError) as error:
                    log.warning("kept the old tools of the MCP server %s: %r", self._name, error)

    async def _listen(self, client: Client) -> None:
        """From the protocol of 2026, a server tells of changes only if it is asked to."""
        while True:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    self._changed.set()  # One may have come since the last list.
                    async for _ in changes:
                        self._changed.set()
            except ListenNotSupportedError:
                return
            except (MCPError, SubscriptionLost) as error:
                log.debug("not following the tools of the MCP server %s: %r", self._name, error)
            await anyio.sleep(_PAUSE_SECONDS_MAX)

    async def client(self) -> Client:
        """The live client, after one attempt to connect if there is none."""
        if self._client is None:
            self._wanted.set()
            await self._tried.wait()
        if self._client is not None:
            return self._client
        if isinstance(self._error, HarnessError):
            raise self._error
        raise self._unavailable(self._error or ConnectionError("it ended as soon as it started"))

    def _unavailable(self, error: BaseException) -> ServerUnavailable:
        return ServerUnavailable(
            f"the MCP server {self._name} is not available ({type(error).__name__}: {error}): "
            "check its command and its standard error, or its URL, `headers` and `auth`"
        )

    async def call(self, ctx: Context, tool: str, args: dict[str, Any]) -> types.CallToolResult:
        """Send one call, once. Cancelling this tells the server to stop."""
        furthest = -math.inf

        async def report(progress: float, total: float | None, message: str | None) -> None:
            nonlocal furthest
            if progress >= furthest:  # Each report has a task of its own, and they race.
                furthest = progress
                await ctx.details({"progress": progress, "total": total, "message": message})

        client = await self.client()
        meta = cast(types.RequestParamsMeta, {IDEMPOTENCY_KEY: ctx.idempotency_key})
        try:
            return await client.call_tool(tool, args, progress_callback=report, meta=meta)
        except SessionNotFoundError as error:
            if self._client is client:
                self._drop()
            raise self._unavailable(error) from None
        except ConnectionClosedError as error:
            if error.__cause__ and _was_never_sent(error.__cause__):
                raise self._unavailable(error.__cause__) from None
            raise ConnectionLost(
                f"the MCP server {self._name} went away during {tool}, so its effect is unknown: "
                "check before you repeat it"
            ) from None
        except MCPError as error:
            # A gateway's error, say, tells nothing of what became of the call behind it.
            if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.INVALID_REQUEST):
                raise
            raise InDoubt(f"{tool} of {self._name} may have had its effect: {error}") from None


def _was_never_sent(error: BaseException) -> bool:
    # Not just any failure to connect: the SDK also connects to resume a call that has begun.
    refused = httpx2.ConnectError | httpx2.ConnectTimeout
    return isinstance(error, refused) and b'"tools/call"' in error.request.content


def _innermost(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
