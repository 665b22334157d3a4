"""What holds of every record. It is checked whenever one is read, and in tests at each write."""

import msgspec

from harness.rules.records import Record

_decode = msgspec.json.Decoder(Record).decode


def flaw_of(r: Record) -> str | None:
    """The first invariant that a record breaks."""
    ending, stopping = r.ending, r.ending is not None or r.abort_reason is not None
    if r.ended_ms is not None:
        if ending is None:
            return "it has ended with no result"
        if r.handler or r.replay or r.blocked or r.doubt or r.in_hooks:
            return "it has ended with something left to do"
    elif r.redo is not None:
        return "it is to be run again, and hasn't ended"
    if ending is not None:
        if (ending.status == "completed") != (ending.code is None):
            return "only a result that isn't a success has a code"
        if ending.status == "completed" and r.handler:
            return "it has succeeded, and is to be compensated"
        if r.doubt is not None:
            return "it has a result, and is still being settled"
    if r.began_ms is None and (r.replay or r.handler or r.phase or r.effect == "possible"):
        return "its code has left a mark, and hasn't begun"
    if r.kind != "task" and r.kind != "tool" and (r.began_ms is not None or r.held):
        return "only tasks and calls begin"
    if r.kind != "task" and r.phase is not None:
        return "only a task has a phase"
    if r.kind == "task" and r.replay is not None and r.phase is None:
        return "it has begun at no phase"
    if r.doubt is not None and (r.effect != "possible" or r.replay or r.kind != "tool"):
        return "only a call whose unsafe body is over can be in doubt"
    if (r.blocked is None) != (r.blocked_by is None):
        return "it is blocked with no cause"
    if r.held and r.replay is not None:
        return "it is held, and its code is in flight"
    if (r.swept and r.abort_reason is None) or (r.forced and not stopping):
        return "it was aborted for no reason"
    if r.attempt < 1 or min(r.visit, r.position, r.crashes, r.round) < 0:
        return "a count is out of range"
    return None


def checked(record: Record) -> Record:
    """`record`, unless it breaks an invariant. Then it raises msgspec's `ValidationError`."""
    if (flaw := flaw_of(record)) is not None:
        raise msgspec.ValidationError(f"{record.id} is impossible: {flaw}")
    return record


def decode_record(data: str | bytes) -> Record:
    """The checked record for some JSON."""
    return checked(_decode(data))
