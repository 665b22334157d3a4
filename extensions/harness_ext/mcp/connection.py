"""One harness's connection to one server, which is made again when it is needed."""

import functools
import logging
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, cast

from harness import Context, DefinitionError, HarnessError
from harness.extend import needs_extra
from harness_ext.mcp.asking import Flights
from harness_ext.mcp.errors import CallRefused, ConnectionLost, ServerUnavailable, ToolError
from harness_ext.mcp.http import HttpFailure
from harness_ext.mcp.listing import drop_flawed_tools, list_tools
from harness_ext.mcp.wire import Message

with needs_extra("mcp"):
    import anyio
    from mcp import Client, ConnectionClosedError, MCPError, types
    from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost

IDEMPOTENCY_KEY = "durable-harness/idempotency-key"
"""The entry of a request's `_meta` that is the same whenever one call is sent again."""
IN_DOUBT = "durable-harness/in-doubt"
"""The entry of an error result's `_meta` that says whether the call is in doubt."""
NO_EFFECT = "durable-harness/no-effect"
"""The entry that says whether it is known to have done nothing. A safe call may be neither."""
# How the SDKs begin an error result for arguments that they have kept from the tool.
NEVER_RAN = re.compile(
    r"(MCP error -32602: )?(Input validation error|Invalid arguments for tool)"
    r"|Error executing tool (\S+): \d+ validation errors? for \3Arguments"
)
# The TypeScript SDK gives the code for bad arguments to a bad result too.
_RAN = re.compile(r"Output validation|structured content|tools/call result|Elicitation response")
_REFUSALS = (
    types.INVALID_PARAMS,
    types.INVALID_REQUEST,
    types.METHOD_NOT_FOUND,
    types.HEADER_MISMATCH,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
)
Transport = Callable[[Callable[[], object]], AbstractAsyncContextManager[tuple[Any, Any]]]
log = logging.getLogger("harness.mcp")
_PAUSE_SECONDS_MAX = 60
_START_PAUSES_SECONDS = (0.25, 1, 4)
_LANDING_SECONDS = 5


class Connection:
    """`keep` holds the connection in a task of its own. `on_tools` gets each list of tools."""

    def __init__(
        self,
        name: str,
        transport: Transport,
        start_seconds: float,
        on_tools: Callable[[list[types.Tool]], Awaitable[None]],
    ) -> None:
        self.name, self._transport, self._start_seconds = name, transport, start_seconds
        self._on_tools = on_tools
        self._client: Client | None = None
        self._flights = Flights(name)
        self._not_before = -math.inf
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
        flights = self._flights = Flights(self.name)
        try:
            with life:
                async with Client(
                    self._transport(self._on_end),
                    middleware=[functools.partial(drop_flawed_tools, self.name), _keep_raw],
                    elicitation_callback=flights.elicit,
                    message_handler=self._on_message,
                    # The effect has happened by then, and a failure would invite a repeat.
                    validate_tool_results=False,
                ) as client:
                    await self._on_tools(await list_tools(client))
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
                self._error = _cause_of(error)
                self._note(self._error)
                self._announce()
                if isinstance(
                    self._error, DefinitionError
                ):  # In the background, nobody else sees it.
                    log.error("%s", self._error)
            elif not self._closing:
                log.warning("lost the MCP server %s: the next call connects again", self.name)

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
                    await self._on_tools(await list_tools(client))
                except (MCPError, HarnessError, ValueError) as error:
                    cause = _cause_of(error)
                    log.warning("kept the old tools of the MCP server %s: %r", self.name, cause)
                    if isinstance(cause, HttpFailure) and cause.passing:
                        await anyio.sleep(max(cause.pause_seconds, _START_PAUSES_SECONDS[-1]))
                        if cause.session_lost:
                            await self._renew(client)
                        self._changed.set()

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
                log.debug("not following the tools of the MCP server %s: %r", self.name, error)
            await anyio.sleep(_PAUSE_SECONDS_MAX)

    async def open(self) -> None:
        """Connect for the first time, with a few more tries if the server is only busy."""
        give_up = anyio.current_time() + self._start_seconds
        for pause_seconds in (*_START_PAUSES_SECONDS, math.inf):
            try:
                await self.client()
                return
            except ServerUnavailable:
                error = self._error
                busy = isinstance(error, HttpFailure) and error.status and error.passing
                again = max(self._not_before, anyio.current_time() + pause_seconds)
                if not busy or again > give_up:
                    raise
            await anyio.sleep_until(again)

    def _note(self, error: BaseException) -> None:
        if isinstance(error, HttpFailure) and error.passing:
            self._not_before = max(self._not_before, anyio.current_time() + error.pause_seconds)

    async def _renew(self, client: Client) -> None:
        """End a lost session, once the other calls in it have heard that they never ran."""
        if self._client is client:
            self._client, life = None, self._life
            life.deadline = anyio.current_time() + _LANDING_SECONDS
            await self._flights.landed()
            life.cancel()

    async def client(self) -> Client:
        """The live client, after one attempt to connect if there is none."""
        if self._client is None:
            self._wanted.set()
            await self._tried.wait()
        if self._client is not None:
            return self._client
        if isinstance(self._error, DefinitionError):
            raise self._error
        raise self._unavailable(self._error or ConnectionError("it ended as soon as it started"))

    def _unavailable(self, error: BaseException) -> ServerUnavailable:
        return ServerUnavailable(
            f"the MCP server {self.name} is not available ({type(error).__name__}: {error}): "
            "check its command and its standard error, or its URL, `headers` and `auth`"
        )

    async def call(
        self, ctx: Context, tool: str, args: Message, answers: Message | None, state: str | None
    ) -> Message:
        """Send one call, once, and give its result as it came. Cancelling tells the server."""
        furthest = -math.inf

        async def report(progress: float, total: float | None, message: str | None) -> None:
            nonlocal furthest
            if progress >= furthest:  # Each report has a task of its own, and they race.
                furthest = progress
                await ctx.details({"progress": progress, "total": total, "message": message})

        if (pause_seconds := self._not_before - anyio.current_time()) > 0:
            await anyio.sleep(pause_seconds)
        client = await self.client()
        try:
            with self._flights.during(ctx):
                result = await client.call_tool(
                    tool,
                    args,
                    progress_callback=report,
                    input_responses=answers or None,
                    request_state=state,
                    meta=cast(types.RequestParamsMeta, {IDEMPOTENCY_KEY: ctx.idempotency_key}),
                )
        except MCPError as error:
            if error.code == types.URL_ELICITATION_REQUIRED and (visits := _visits(error.data)):
                return {"resultType": "input_required", "inputRequests": visits}
            self._note(cause := _cause_of(error))
            # The SDK's words for the end of the whole transport, and not of one request's.
            ended = isinstance(error, ConnectionClosedError) and str(error) == "Connection closed"
            if ended or (isinstance(cause, HttpFailure) and cause.session_lost):
                await self._renew(client)
            raise self._failure(tool, error, cause) from None
        return cast(Message, result.structured_content)

    def _failure(self, tool: str, error: MCPError, cause: Exception) -> Exception:
        if isinstance(cause, HttpFailure) and cause.turned_away:
            if cause.passing:
                return self._unavailable(cause)
            remedy = ": check its `headers` and `auth`" if cause.status in (401, 403) else ""
            return CallRefused(f"the MCP server {self.name} refused {tool} ({cause}){remedy}")
        if isinstance(error, ConnectionClosedError):
            return ConnectionLost(
                f"the MCP server {self.name} failed during {tool} ({cause}). "
                "The call had begun, so its effect is unknown. Check before you repeat it."
            )
        said = error.message if error.data in (None, "") else f"{error.message} ({error.data})"
        if error.code in _REFUSALS and not _RAN.search(error.message):
            return CallRefused(f"the MCP server {self.name} refused {tool}: {said}")
        return ToolError(f"{tool} of {self.name} may have had its effect: {said}")


async def _keep_raw(message: Any, call_next: Callable[[Any], Awaitable[Message]]) -> Message:
    """Middleware. The SDK refuses a whole result for one odd part, after the call has run."""
    result = await call_next(message)
    if message.method != "tools/call":
        return result
    return {"resultType": "complete", "content": [], "structuredContent": result}


def _visits(data: Any) -> Message:
    """The addresses that a server of 2025 wants visited, as one of 2026 would ask for that."""
    listed = data.get("elicitations") if isinstance(data, dict) else None
    requests = enumerate(listed if isinstance(listed, list) else ())
    return {str(n): {"method": "elicitation/create", "params": each} for n, each in requests}


def _cause_of(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error.__cause__ if isinstance(error.__cause__, HttpFailure) else error
