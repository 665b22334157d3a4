"""Follows a journal's events as they become durable."""

import functools
from collections.abc import AsyncGenerator

from harness.define.errors import HarnessError
from harness.journal import Event, Wanted, browsing
from harness.runtime.core.waiters import Waiter
from harness.runtime.host.assembly import Runner


async def follow(
    runner: Runner, cursor: int, stream: str | None, writer_id: str | None
) -> AsyncGenerator[Event, None]:
    """Events after a cursor, until the close or the end of the work with this stored id."""
    writer, loop = runner.writer, runner.loop
    while not _has_stopped(runner):
        durable_seq = writer.durable_seq
        look = functools.partial(browsing.page, runner.store, cursor, stream, writer_id)
        events, over = await runner.reads.run(look)
        if runner.reads.remote and writer_id is not None:
            await runner.reads.fetch(Wanted([writer_id]))
        page = [event for event in events if event.seq <= writer.durable_seq]
        if page:
            await loop.pause()
        elif durable_seq != writer.durable_seq or _has_stopped(runner):
            continue  # That came during the look, and no flag would tell of it.
        elif writer_id is None:
            await writer.next_event(stream).wait()
        elif (record := runner.table.record(writer_id)) and record.ended_ms is None:
            await _entry_or_end(runner, stream, writer_id)
        elif over and not events and writer_id not in runner.table.nodes:
            return
        else:
            await runner.barrier.durable()
        for event in page:
            cursor = event.seq
            yield event
    if writer_id is not None:  # Its reader must not take the close for the end.
        raise HarnessError(f"the harness was closed while watching {writer_id}")


def _has_stopped(runner: Runner) -> bool:
    return runner.life.stage == "closed" or runner.writer.failed


async def _entry_or_end(runner: Runner, stream: str | None, id: str) -> None:
    flag = runner.writer.next_event(stream)
    waiter = Waiter(runner.loop.flag(), None, lambda _: runner.writer.wake_watchers_of(stream))
    runner.waiters.add(id, waiter)
    try:
        await flag.wait()
    finally:
        if waiter.record is None:
            runner.waiters.remove(id, waiter)
