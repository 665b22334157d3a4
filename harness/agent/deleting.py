"""Erases a conversation, with its runs and all that they started."""

from collections.abc import Iterator
from typing import Any

import msgspec

from harness.agent.entries import INDEX, Forked, item_of, stream_of
from harness.agent.transcript import conversation_of
from harness.define.errors import HarnessError
from harness.define.handle import Handle
from harness.journal import Reader, Record
from harness.rules import keys

_WITHOUT_AN_ANSWER = ("failed", "aborted", "orphaned")


async def delete(h: Any, id: str) -> None:
    """Stop a conversation's work, and then erase it all, which no crash leaves half done."""
    reader = h.journal.whole()
    _index_entries(reader, id)  # Refuses before anything is aborted.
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
    work = [Handle[Any](root, h) for root in sorted(roots)]
    listings = _index_entries(reader, id)
    await h.erase(work=work, streams=[stream_of(id)], entries=listings, authored=True)


def _roots(reader: Reader, id: str, live_runs: list[Record]) -> set[str]:
    """The conversation's runs that no other work has started, even those that are pruned."""
    writers = {event.task for event in reader.entries(stream_of(id)) if event.task}
    tops = {writer.partition("/")[0] for writer in writers}
    stored = reader.records_by_id(list(tops))
    # One that was to steer may have written only through the run that it started instead.
    own = keys.escape(id + "#")
    pruned = {top for top in tops - stored.keys() if top in writers or top.startswith(own)}
    # A submission that was rejected or withdrawn has left no entry, but its record has its text.
    silent = reader.records(status=_WITHOUT_AN_ANSWER, roots=True)
    records = (*stored.values(), *live_runs, *silent)
    return pruned | {r.id for r in records if r.parent is None and conversation_of(r) == id}


def _index_entries(reader: Reader, id: str) -> list[int]:
    """Where this conversation is listed. Refuses one that has forks."""
    own, forks = [], []
    for event in reader.entries(INDEX):
        other = msgspec.json.decode(event.detail)
        if other == id:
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
