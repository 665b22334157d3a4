"""Erases a conversation, with its runs and all that they started."""

from collections.abc import Iterator
from typing import Any

import msgspec

from harness.agent.entries import INDEX, Forked, item_of, stream_of
from harness.agent.log import Log, logs_of
from harness.agent.transcript import conversation_of
from harness.define.errors import HarnessError
from harness.journal import Reader, Record

_WITHOUT_AN_ANSWER = ("failed", "aborted", "orphaned")


async def delete(h: Any, id: str) -> None:
    """Stop a conversation's work, and then erase it all, which no crash leaves half done."""
    reader, logs = h.journal.whole(), logs_of(h)
    _index_entries(reader, id, set())  # Refuses before anything is aborted.
    while True:
        live = h.live()
        runs = [record for record in live if conversation_of(record) == id]
        roots = _roots(reader, id, runs)
        if not (unfinished := [r for r in live if r.root in roots or r in runs]):
            break
        handles = [await h.handle(record.id) for record in reversed(unfinished)]
        for handle in filter(None, handles):  # Newest first, or the next in the queue would begin.
            await handle.abort()
        for handle in filter(None, handles):
            await handle.outcome()
    listings = _index_entries(reader, id, roots)
    # A run that begins before the erasure is durable must not read the old entries.
    logs.written.pop(id, None)
    logs.loaded[id] = fresh = Log(id, logs, h.bounds.value_bytes_max)
    try:
        await h.erase(work=sorted(roots), streams=[stream_of(id)], entries=listings)
    except HarnessError:
        del logs.loaded[id]
        raise
    del fresh


def _roots(reader: Reader, id: str, live_runs: list[Record]) -> set[str]:
    """The conversation's runs that no other work has started."""
    tops = {event.task.partition("/")[0] for event in reader.entries(stream_of(id)) if event.task}
    # A submission that was rejected or withdrawn has left no entry, but its record has its text.
    silent = reader.records(status=_WITHOUT_AN_ANSWER, roots=True)
    records = (*reader.records_by_id(list(tops)).values(), *live_runs, *silent)
    return {each.id for each in records if each.parent is None and conversation_of(each) == id}


def _index_entries(reader: Reader, id: str, roots: set[str]) -> list[int]:
    """Where this conversation and its subagents' are listed. Refuses one that has forks."""
    own, forks = [], []
    for event in reader.entries(INDEX):
        other = msgspec.json.decode(event.detail)
        if other == id or (other.startswith("@") and other[1:].partition("/")[0] in roots):
            own.append(event.seq)
        elif not event.task and id in _sources(reader, other):  # The host lists each fork.
            forks.append(other)
    if forks:
        names = ", ".join(dict.fromkeys(forks))
        raise HarnessError(f"{id} shares its history with its forks: delete {names:.500} first")
    return own


def _sources(reader: Reader, id: str) -> Iterator[str]:
    for event in reader.events(0, 1, stream=stream_of(id)):
        if isinstance(entry := item_of(event).entry, Forked):
            yield entry.source
