"""Lets a program on trio use the SDKs that call asyncio themselves."""

import asyncio
import functools
import math
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import trio

from harness.agent import Emit, ModelMessage, Reasoning, Text, Usage


async def on_asyncio(
    respond: Callable[[Emit], Coroutine[Any, Any, ModelMessage]], emit: Emit
) -> ModelMessage:
    """Run `respond` on an asyncio loop, in another thread if need be. `emit` is called here."""
    if not trio.lowlevel.in_trio_task():
        return await respond(emit)
    token = trio.lowlevel.current_trio_token()
    sender, pieces = trio.open_memory_channel[Text | Reasoning | Usage | None](math.inf)

    def hand_over(piece: Text | Reasoning | Usage | None) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(sender.send_nowait, piece)

    reply = asyncio.run_coroutine_threadsafe(respond(hand_over), _loop(os.getpid()))
    reply.add_done_callback(lambda _: hand_over(None))
    try:
        while (piece := await pieces.receive()) is not None:
            emit(piece)
        return reply.result()
    finally:
        reply.cancel()


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a thread doesn't survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="harness-models", daemon=True).start()
    return loop
