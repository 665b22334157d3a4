"""Follows a journal's events from another process."""

import math
from collections.abc import AsyncGenerator
from concurrent.futures import Future

from harness.client.link import Mark
from harness.client.lookout import ForEntry, Sent
from harness.client.packing import Target
from harness.client.receipts import Remote
from harness.define.errors import HarnessError, JournalError
from harness.journal import Event, Reader
from harness.journal.cursors import Cursor, Origin


async def follow(
    remote: Remote, after: int | Future[Mark], stream: str | None, until: Target | None
) -> AsyncGenerator[Event, None]:
    """Events after a cursor, for ever or until the end of some work."""
    link = remote.link
    if isinstance(after, Future):
        seqs, origin = await link.marked(after)
        cursor = Cursor(seqs, stream)
    else:
        found = await link.read(lambda it: (Cursor.after(it, after, stream), Origin.of(it)))
        cursor, origin = found or (Cursor([after], stream), None)
    id, seen = None if until is None else await _started(remote, until), [0]

    def next_page(reader: Reader) -> tuple[list[Event], list[int], list[int]] | None:
        nonlocal origin
        now = Origin.of(reader)
        if origin and not origin.leads_to(now):
            return None
        origin = now
        if id is not None:
            cursor.end_with(reader, id)
        return *cursor.peek(reader), seen if id is None else reader.heads([None])[None]

    while not cursor.is_over:
        # The end of the work is no entry of the stream, so then any event may be news.
        news = (stream, cursor.seqs) if id is None else (None, seen)
        await link.find(ForEntry(*news, origin, deadline=math.inf))
        if (page := await link.read(next_page)) is None and origin:
            raise JournalError(
                f"{(await link.run(link.reader)).name} was deleted or replaced while it was being "
                "watched: to follow a new journal of that name, watch again from 0"
            )
        events, cursor.seqs, heads = page or ([], cursor.seqs, [0])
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
