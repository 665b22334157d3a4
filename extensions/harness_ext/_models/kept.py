"""Clients that stay open between requests. A connection belongs to the event loop that made it."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel

T = TypeVar("T")
_KEPT_MAX = 64


class Kept(Generic[T]):
    """Holds context managers open until their loop ends, or until many newer ones have come."""

    def __init__(self) -> None:
        self._loops: dict[object, dict[Hashable, tuple[T, AsyncExitStack]]] = {}
        self._closers: dict[object, AsyncGenerator[None]] = {}

    async def get(
        self, key: Hashable, make: Callable[[], Awaitable[AbstractAsyncContextManager[T]]]
    ) -> T:
        """What is open under `key` on this loop."""
        loop = anyio.lowlevel.current_token().native_token
        if loop not in self._loops:
            self._loops[loop] = {}
            self._closers[loop] = closer = self._close_at_the_end(loop)
            await anext(closer)
        held = self._loops[loop]
        if key not in held:
            stack = AsyncExitStack()
            value = await stack.enter_async_context(await make())
            if held.setdefault(key, (value, stack))[1] is not stack:  # Another task was first.
                await stack.aclose()
        value = held[key][0]
        if len(held) > _KEPT_MAX:
            await held.pop(next(each for each in held if each != key))[1].aclose()
        return value

    async def _close_at_the_end(self, loop: object) -> AsyncGenerator[None]:
        # Neither loop has a hook for its end, but both close the generators that are left then.
        try:
            yield
        finally:
            del self._closers[loop]
            with anyio.CancelScope(shield=True):
                for _, stack in self._loops.pop(loop).values():
                    await stack.aclose()
