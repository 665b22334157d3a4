"""The ways to reach a server. Each takes a function to call if the connection ends for good."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

from harness.extend import needs_extra

with needs_extra("mcp"):
    import httpx2
    from mcp import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

Streams = tuple[Any, Any]
Transport = Callable[..., AbstractAsyncContextManager[Streams]]
_STDERR: Any = 2  # Not `sys.stderr`, which has no descriptor in a notebook.


@asynccontextmanager
async def stdio(
    parameters: StdioServerParameters, on_end: Callable[[], object], mark: Mapping[str, str]
) -> AsyncIterator[Streams]:
    """Run the server as a child process, with a `mark` by which the next open can find it."""
    parameters = parameters.model_copy(update={"env": {**(parameters.env or {}), **mark}})
    async with stdio_client(parameters, errlog=_STDERR) as (read, write):
        yield _Watched(read, on_end), write


@asynccontextmanager
async def http(
    url: str, headers: Mapping[str, str], auth: httpx2.Auth | None, on_end: Callable[[], object]
) -> AsyncIterator[Streams]:
    """Streamable HTTP. One request's network error leaves the others be."""
    # A call's own `timeout` bounds its wait, and each call in flight holds a connection.
    timeout, limits = httpx2.Timeout(30, read=None), httpx2.Limits(max_connections=None)
    async with (
        httpx2.AsyncClient(headers=headers, auth=auth, timeout=timeout, limits=limits) as client,
        streamable_http_client(
            url, http_client=client, keep_open_on_network_error=True, max_sse_event_size=2**25
        ) as (read, write),
    ):
        yield _Watched(read, on_end), write


class _Watched:
    """A stream that reports its end, so that no call is sent to a server known to be dead."""

    def __init__(self, stream: Any, on_end: Callable[[], object]) -> None:
        self._stream, self._on_end = stream, on_end

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._stream)
        except Exception:
            self._on_end()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._stream.aclose()
