"""Follows a journal's events from another process."""

import math
from collections.abc import AsyncGenerator
from concurrent.futures import Future

from harness.client.lookout import ForEntry, Sent
from harness.client.packing import Target
from harness.client.receipts import Remote
from harness.define.errors import HarnessError
from harness.journal import Event, Reader, browsing


async def follow(
    remote: Remote, after: int | Future[int], stream: str | None, until: Target | None
) -> AsyncGenerator[Event, None]:
    """Events after a cursor, for ever or until the end of some work."""
    link = remote.link
    cursor = await link.marked(after) if isinstance(after, Future) else after
    id, seen = None if until is None else await _started(remote, until), 0

    def next_page(reader: Reader) -> tuple[list[Event], bool, int]:
        latest = [] if id is None else reader.latest()
        return *browsing.page(reader, cursor, stream, id), latest[0].seq if latest else 0

    while True:
        # The end of the work is no entry of the stream, so then any event may be news.
        news = (stream, cursor) if id is None else (None, seen)
        await link.find(ForEntry(*news, deadline=math.inf))
        events, over, latest = await link.read(next_page) or ([], False, 0)
        if not events:
            if over:
                return
            seen = latest
        for event in events:
            cursor = event.seq
            yield event


async def _started(remote: Remote, target: Target) -> str:
    """The stored id of some work, once its start has been applied."""
    if (found := await remote.look_up(target)) is None:
        raise HarnessError(f"there is no work {target!r}: `inspect` lists the ids")
    if found.uid:
        await remote.reply_to(Sent(found.uid), math.inf)
    return found.record.id
