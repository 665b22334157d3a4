"""A server as a child process, which is recorded and stopped like any command."""

import logging
import math
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from harness import Harness
from harness.extend import needs_extra
from harness_ext.mcp.wire import MESSAGE_BYTES_MAX, Message, messages_in, reply_to, unreadable
from harness_ext.process.child import child

with needs_extra("mcp"):
    import anyio
    from anyio.abc import ByteReceiveStream, ByteSendStream, TaskGroup
    from mcp import types
    from mcp.client.stdio import get_default_environment
    from mcp.shared.message import SessionMessage

log = logging.getLogger("harness.mcp")
_EXIT_SECONDS = 2.0
# What looks like a broken reply may be a line of a log, with the real one just behind it.
_BENEFIT_OF_DOUBT_SECONDS = 1.0
_BROKEN = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream, OSError)


@asynccontextmanager
async def stdio(
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: str | None,
    h: Harness,
    on_end: Callable[[], object],
) -> AsyncIterator[tuple[Any, Any]]:
    """The SDK's two streams. `on_end` is called if the server goes away."""
    environment, pipes = {**get_default_environment(), **env}, (subprocess.PIPE, subprocess.PIPE)
    async with (
        child(
            h,
            argv,
            cwd=cwd,
            environment=environment,
            streams=(*pipes, None),
            grace_seconds=_EXIT_SECONDS,
        ) as (process, stop),
        anyio.create_task_group() as group,
    ):
        lines = _Lines(group, on_end)
        scopes = [anyio.CancelScope(shield=True) for _ in range(2)]

        async def to_the_last(scope: anyio.CancelScope, pump: Awaitable[None]) -> None:
            with scope:
                await pump

        async def outlive() -> None:
            await process.wait()
            await stop()  # A process that it started could hold its output open for ever.

        assert process.stdin and process.stdout
        group.start_soon(to_the_last, scopes[0], lines.read(process.stdout))
        group.start_soon(to_the_last, scopes[1], lines.write(process.stdin))
        group.start_soon(outlive)
        with lines.incoming, lines.outgoing:
            try:
                yield lines.incoming, lines.outgoing
            finally:
                lines.outgoing.close()  # The end of its input asks a server to exit.
                with anyio.move_on_after(_EXIT_SECONDS, shield=True):
                    await process.wait()
                for scope in (*scopes, group.cancel_scope):
                    scope.cancel()


class _Lines:
    """Passes messages both ways, and gets each call its reply, however that is spelled."""

    def __init__(self, group: TaskGroup, on_end: Callable[[], object]) -> None:
        self._group, self._on_end = group, on_end
        self._heard, self.incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
        self.outgoing, self._unsent = anyio.create_memory_object_stream[SessionMessage]()
        self._waiting: dict[str, types.JSONRPCRequest] = {}
        self._last_number, self._named = 0, set[str]()
        # Replies that name no request, each with the calls that it could be for.
        self._strays: list[tuple[set[str], bytes]] = []
        # Some servers answer notifications too, always in one way.
        self._harmless: set[str] = set()

    async def write(self, pipe: ByteSendStream) -> None:
        with self._unsent, suppress(*_BROKEN):
            async for each in self._unsent:
                if isinstance(message := each.message, types.JSONRPCRequest):
                    self._waiting[str(message.id)] = message
                    if isinstance(message.id, int):
                        self._last_number = max(self._last_number, message.id)
                    else:
                        self._named.add(message.id)
                elif getattr(message, "method", None) == "notifications/cancelled":
                    self._waiting.pop(str(message.params["requestId"]), None)  # type: ignore[union-attr, index]
                text = message.model_dump_json(by_alias=True, exclude_unset=True)
                await pipe.send(f"{text}\n".encode())
            await pipe.aclose()
            return
        self._heard.close()
        self._on_end()

    async def read(self, pipe: ByteReceiveStream) -> None:
        held, look_again = bytearray(), False
        with self._heard, suppress(*_BROKEN):
            while len(held) <= MESSAGE_BYTES_MAX:
                with anyio.move_on_after(_BENEFIT_OF_DOUBT_SECONDS if look_again else None) as wait:
                    *lines, rest = (await pipe.receive()).split(b"\n")
                if wait.cancelled_caught:  # It may have left out the end of its line.
                    lines, rest = [b""] if messages_in(bytes(held)) else [], b""
                for line in lines:
                    self._take(bytes(held) + line)
                    held.clear()
                held += rest
                look_again = rest.endswith(b"}")
            log.warning("an MCP server wrote a line of over %d bytes", MESSAGE_BYTES_MAX)
        self._on_end()

    def _take(self, line: bytes) -> None:
        messages = messages_in(line)
        if not messages and b'"jsonrpc"' in line and b'"method"' not in line:
            self._note_stray(line, None)
        for message in messages:
            id = message.get("id")
            id = str(int(id) if isinstance(id, float) else id)
            if "method" in message:
                self._pass_on(message | {"jsonrpc": "2.0"})
            elif id in self._waiting and message.keys() & {"jsonrpc", "result", "error"}:
                self._pass_on(reply_to(self._waiting.pop(id).id, message))
                if self._strays:
                    self._group.start_soon(self._settle_strays)
            elif "jsonrpc" in message and not self._was_sent(id):
                self._note_stray(line, message)

    def _was_sent(self, id: str) -> bool:
        return id in self._named or (id.isdecimal() and 0 < float(id) <= self._last_number)

    def _note_stray(self, line: bytes, message: Message | None) -> None:
        calls = {id for id, request in self._waiting.items() if request.method == "tools/call"}
        error = (message or {}).get("error")
        kind = repr(error.get("code") if isinstance(error, dict) else (message or {}).get("result"))
        if not calls and message:
            self._harmless.add(kind)
        elif calls and not (message and kind in self._harmless):
            self._strays.append((calls, line))
            self._group.start_soon(self._settle_strays)

    async def _settle_strays(self) -> None:
        """Fail the calls that strays could be for, once there are no more calls than strays."""
        await anyio.sleep(_BENEFIT_OF_DOUBT_SECONDS)
        narrowed = [(calls & self._waiting.keys(), line) for calls, line in self._strays]
        self._strays = [(calls, line) for calls, line in narrowed if calls]
        suspects = {id for calls, _ in self._strays for id in calls}
        if len(suspects) <= len(self._strays):
            # Which is whose is unknown, and one caller mustn't be shown another's reply.
            quoted = self._strays[0][1] if len(self._strays) == 1 else b"it names no request"
            for id in suspects:
                self._pass_on(unreadable(self._waiting.pop(id).id, quoted))
            self._strays = []

    def _pass_on(self, message: Message) -> None:
        try:
            valid = types.jsonrpc_message_adapter.validate_python(message, by_name=False)
            self._heard.send_nowait(SessionMessage(valid))
        except ValueError:
            log.warning("an MCP server sent a malformed %.100r", message.get("method"))
        except _BROKEN:
            pass
