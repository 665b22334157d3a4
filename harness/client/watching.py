"""Follows a journal's events from another process."""

import math
from collections.abc import AsyncGenerator
from concurrent.futures import Future

from harness.client.lookout import ForEntry, Sent
from harness.client.packing import Target
from harness.client.receipts import Remote
from harness.define.errors import HarnessError
from harness.journal import Event, Reader
from harness.journal.cursors import Cursor


async def follow(
    remote: Remote, after: int | Future[list[int]], stream: str | None, until: Target | None
) -> AsyncGenerator[Event, None]:
    """Events after a cursor, for ever or until the end of some work."""
    link = remote.link
    if isinstance(after, Future):
        cursor = Cursor(await link.marked(after), stream)
    else:
        found = await link.read(lambda reader: Cursor.after(reader, after, stream))
        cursor = found or Cursor([after], stream)
    id, seen = None if until is None else await _started(remote, until), [0]

    def next_page(reader: Reader) -> tuple[list[Event], list[int], list[int]]:
        if id is not None:
            cursor.end_with(reader, id)
        return *cursor.peek(reader), seen if id is None else reader.heads([None])[None]

    while not cursor.is_over:
        # The end of the work is no entry of the stream, so then any event may be news.
        news = (stream, cursor.seqs) if id is None else (None, seen)
        await link.find(ForEntry(*news, deadline=math.inf))
        events, cursor.seqs, heads = await link.read(next_page) or ([], cursor.seqs, [0])
        seen = seen if events else heads
        for event in events:
            yield event


async def _started(remote: Remote, target: Target) -> str:
    """The stored id of some work, once its start has been applied."""
    if (found := await remote.look_up(target)) is None:
        raise HarnessError(f"there is no work {target!r}: `inspect` lists the ids")
    if found.uid:
        await remote.reply_to(Sent(found.uid), math.inf)
    return found.record.id
