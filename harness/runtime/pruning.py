"""Removes old finished work."""

import itertools
import re
from typing import TYPE_CHECKING

import msgspec

from harness.define.policies import seconds_of
from harness.journal import Record, encode_record
from harness.journal.reader import FINAL_STATUSES
from harness.rules.commands import REPLIES
from harness.rules.records import RATES

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

_ROOTS_AT_ONCE = 200
_REPLY_MS_MIN = 86_400_000  # A client may still be waiting to read one.
_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')


async def prune(k: "Scheduler", older_than_seconds: float) -> int:
    """Delete each tree that ended before then, unless live work names it. Gives the count."""
    cutoff_ms = k.now_ms() - round(older_than_seconds * 1000)
    await k.barrier.durable()
    needed, removed = _roots_in_use(k), 0
    roots = k.store.records(status=FINAL_STATUSES, roots=True, until_ms=cutoff_ms + 1)
    while page := list(itertools.islice(roots, _ROOTS_AT_ONCE)):
        k.check_open()
        for node in k.table.nodes.values():  # What has begun to refer to old work meanwhile.
            needed |= _roots_named_by(node.record)
        batch = k.writer.touch()
        for root in page:
            tree = [root, *k.store.below(root.id)]
            if root.id not in needed and all((r.ended_ms or 2**62) <= cutoff_ms for r in tree):
                batch.forgotten.append(root.id)
                batch.erased += [e.seq for record in tree for e in k.store.history(record, 2**62)]
                removed += len(tree)
        await k.barrier.durable()
    await _erase_bookkeeping(k, cutoff_ms)
    while True:
        while k.writer.dirty or k.writer.committing:
            await k.barrier.durable()
        k.check_open()
        if not k.store.release_space():
            return removed
        await k.loop.pause()


def _roots_in_use(k: "Scheduler") -> set[str]:
    needed: set[str] = set()
    for root in {record.root for record in k.store.records(status="unfinished")}:
        record = k.store.record(root)
        for each in itertools.chain(filter(None, [record]), k.store.below(root)):
            needed |= _roots_named_by(each)
        while record and record.retry_of:
            needed.add(record.retry_of)
            record = k.store.record(record.retry_of)
    return needed


def _roots_named_by(record: Record) -> set[str]:
    """A stored handle is just an id, so any text in a record may be one."""
    texts = _JSON_STRING.findall(encode_record(record))
    return {msgspec.json.decode(text).partition("/")[0] for text in texts}


async def _erase_bookkeeping(k: "Scheduler", cutoff_ms: int) -> None:
    limits = [limit for each in k.registry.definitions.values() for limit in each.limits]
    period_ms = 1000 * max((seconds_of(limit.every or 0, "`every`") for limit in limits), default=0)
    for prefix, kept_ms in ((REPLIES, _REPLY_MS_MIN), (RATES, max(period_ms, _REPLY_MS_MIN))):
        before_ms = min(cutoff_ms, k.now_ms() - round(kept_ms))
        while seqs := k.store.old_entries(prefix, before_ms):
            k.writer.touch().erased += seqs
            await k.barrier.durable()
