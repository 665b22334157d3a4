"""A server on streamable HTTP. The SDK tells a caller neither the status nor the server's words."""

import math
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from harness import Harness
from harness.extend import needs_extra
from harness_ext.mcp.wire import MESSAGE_BYTES_MAX, messages_in, reply_to, unreadable

with needs_extra("mcp"):
    import httpx2
    from mcp.client.auth import OAuthFlowError
    from mcp.client.streamable_http import streamable_http_client

_PAUSE_SECONDS_MAX = 60
_SESSION = "mcp-session-id"
# The specification says 404, but servers built on the SDKs' examples say 400, in these words.
_SESSION_LOST = re.compile(rb"session|not initialized", re.IGNORECASE)
# Any other status may come from a gateway that had passed the request on.
_TURNED_AWAY = {*range(400, 409), 410, 411, 413, 414, 415, 421, 422, 426, 428, 429, 431, 501}
_EVENT_DATA = re.compile(rb"(?<![^\r\n])data:([^\r\n]+)")


class HttpFailure(httpx2.RequestError):
    """A request that got no JSON-RPC reply. `status` is None if it couldn't be sent."""

    def __init__(
        self, status: int | None, words: str, pause_seconds: float = 0, session_lost: bool = False
    ) -> None:
        super().__init__(words if status is None else f"HTTP {status} {words}".strip())
        self.status, self.pause_seconds, self.session_lost = status, pause_seconds, session_lost
        self.turned_away = status is None or session_lost or status in _TURNED_AWAY
        soon = status in (None, 408, 429) or session_lost or not self.turned_away
        self.passing = soon and pause_seconds <= _PAUSE_SECONDS_MAX


@asynccontextmanager
async def http(
    url: str,
    headers: Mapping[str, str],
    auth: httpx2.Auth | None,
    h: Harness,
    on_end: Callable[[], object],
) -> AsyncIterator[tuple[Any, Any]]:
    """The SDK's two streams. One request's failure leaves the others be, and ends nothing."""
    # A call's own `timeout` bounds its wait, and each call in flight holds a connection.
    timeout, limits = httpx2.Timeout(30, read=None), httpx2.Limits(max_connections=None)
    async with (
        _Client(headers=headers, auth=auth, timeout=timeout, limits=limits) as client,
        streamable_http_client(
            url,
            http_client=client,
            keep_open_on_network_error=True,
            max_sse_event_size=MESSAGE_BYTES_MAX,
        ) as streams,
    ):
        yield streams


class _Head(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None


class _Client(httpx2.AsyncClient):
    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        head = msgspec.json.decode(request.content or b"{}", type=_Head)
        try:
            response = await super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            if head.method is None:  # The SDK also connects to resume a call that has begun.
                raise
            raise HttpFailure(None, f"{type(error).__name__}: {error}") from None
        except OAuthFlowError as error:
            raise HttpFailure(401, f"and signing in failed: {error}") from None
        if response.is_success and "text/event-stream" in response.headers.get("content-type", ""):
            return _remade(response, stream=_Events(response), kind="text/event-stream")
        if head.id is None or head.method is None or response.is_redirect:
            return response
        body = await _body_of(response)
        replies = [each for each in messages_in(body) if "method" not in each]
        # The SDK takes any error in reply to its first question as a sign of an older server.
        if response.is_error and head.method != "server/discover":
            _raise_failure(response, body, replies[0].get("error") if replies else None)
        ours = [each for each in replies if str(each.get("id")) in (str(head.id), "None")]
        ours = ours or [each for each in replies if each.get("error")]
        nonsense = b"HTTP %d %b" % (response.status_code, body[:1000])
        reply = reply_to(head.id, ours[0]) if ours else unreadable(head.id, nonsense)
        return _remade(response, content=msgspec.json.encode(reply), kind="application/json")


async def _body_of(response: httpx2.Response) -> bytes:
    body = bytearray()
    async with aclosing(response), aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > MESSAGE_BYTES_MAX:
                return b"a body of over %d bytes" % MESSAGE_BYTES_MAX
    return bytes(body)


def _remade(response: httpx2.Response, kind: str, **body: Any) -> httpx2.Response:
    headers = {name: value for name, value in response.headers.items() if name == _SESSION}
    headers["content-type"] = kind
    return httpx2.Response(200, headers=headers, request=response.request, **body)


def _raise_failure(response: httpx2.Response, body: bytes, error: Any) -> None:
    """Raise `HttpFailure`, unless the status only repeats an error of the protocol's own."""
    status, given = response.status_code, error if isinstance(error, dict) else {}
    code = given.get("code")
    of_protocol = code in (-32602, -32601, -32042, -32022, -32021, -32020)
    lost = _SESSION in response.request.headers and (
        status in (404, 410)
        or (status in (400, 422) and not of_protocol and bool(_SESSION_LOST.search(body)))
    )
    if of_protocol and status in (400, 404) and not lost:
        return
    words = str(given.get("message") or body[:2000].decode(errors="replace"))
    # It says what is wrong with a token, or which scope is missing.
    words += " " + response.headers.get("www-authenticate", "")
    words = " ".join(words.split())[:500]
    if (pause_seconds := _pause_seconds(response)) > 0:
        words += f"; it asks for a pause of {pause_seconds:.0f} s"
    raise HttpFailure(status, words.removeprefix("; "), pause_seconds, lost)


def _pause_seconds(response: httpx2.Response) -> float:
    asked = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return float(asked) if math.isfinite(float(asked)) else 0
    with suppress(ValueError):
        return parsedate_to_datetime(asked).timestamp() - time.time()
    return 0


class _Events(httpx2.AsyncByteStream):
    """A stream of events, with flawed JSON mended."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async with aclosing(self._response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                held += chunk
                end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                if end or len(held) > MESSAGE_BYTES_MAX:  # The SDK refuses what is too long.
                    whole = len(held) - len(chunk) + end
                    yield _EVENT_DATA.sub(_mended, held[:whole])
                    del held[:whole]

    async def aclose(self) -> None:
        await self._response.aclose()


def _mended(line: re.Match[bytes]) -> bytes:
    found = messages_in(bytes(line[1]))
    if len(found) != 1 or "jsonrpc" not in found[0]:
        return bytes(line[0])
    message = found[0] if "method" in found[0] else reply_to(found[0].get("id") or 0, found[0])
    return b"data: " + msgspec.json.encode(message)
