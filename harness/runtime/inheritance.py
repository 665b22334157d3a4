"""Running failed work again: what the new run takes over from the old one."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
from msgspec import Raw
from msgspec.structs import replace

from harness.define.errors import HarnessError, KeyConflict
from harness.define.handle import Handle
from harness.rules import keys
from harness.rules.records import Record
from harness.runtime import starting
from harness.runtime.starting import Order
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

_NOT_REPEATED = " A retry doesn't repeat it unless told to, with `repeat_interrupted`."


@attrs.define
class Inheritance:
    """What earlier runs of one task started and this run has not matched, newest run first."""

    unclaimed: dict[str, Record]
    runs: list[str]
    undone: set[str]  # The runs that an abort handler compensated for.


def retry(k: "Scheduler", old: Record, new_id: str | None, repeat_interrupted: bool) -> Handle[Any]:
    """Start a new run of root work that didn't succeed, or find the one that was started."""
    if old.parent is not None:
        raise HarnessError(f"{old.id} is nested work: retry {old.root}, which started it")
    if old.ended_ms is None or old.status == "completed":
        raise HarnessError(f"{old.id} is {old.status}: only work that has failed can be retried")
    definition = k.registry.definitions.get(old.name)
    if definition is None:
        raise HarnessError(f"{old.name} is not installed: install it, and then retry {old.id}")
    if _is_in_doubt(k, old) and not repeat_interrupted:
        raise HarnessError(f"{old.id} is unsafe, and may have had its effect.{_NOT_REPEATED}")
    # By default the id follows from the old one, so asking twice can't make two runs.
    id = old.id + "+retry"
    if new_id is not None:
        id = keys.checked(new_id, "an id", k.bounds.key_chars_max)
    if (existing := k.table.record(id)) is not None:
        if existing.retry_of != old.id:
            raise KeyConflict(f"{id} is other work, and not a retry of {old.id}: use another id")
        return Handle(id, k.waits)
    order = Order(definition.kind, old.name, old.input, old.input_version)
    fields = {"retry_of": old.id, "repeats": repeat_interrupted}
    if old.kind == "tool" and _keeps_its_key(old):
        fields["salt"] = old.salt
    handle = starting.start_root(k, id, order, old.metadata, **fields)
    if not old.compensated and (node := k.table.live(id)):
        _resend_signals(k, old, node)
    return handle


def _resend_signals(k: "Scheduler", old: Record, node: Node) -> None:
    """A task starts again at its first phase, so it needs again what it had been sent."""
    if old.kind == "task":
        for queued in k.store.signals_to(old.id):
            k.mail.queue(node, queued.name, Raw(queued.value.encode()), queued.key)


def claim(k: "Scheduler", node: Node, part: str, order: Order) -> dict[str, Any]:
    """The fields that a new child inherits. If it needn't run, `order` gets its old ending."""
    if order.refusal is not None and order.kind != "memo":
        return {}
    if node.inheritance is None:
        node.inheritance = _survey(k, node.record)
    left = node.inheritance
    # By its key if that fits, and else by its arguments, since mended code may shift positions.
    at_key = filter(None, (left.unclaimed.get(f"{run}/{part}") for run in left.runs))
    anywhere = left.unclaimed.values() if order.kind in ("task", "tool") else ()
    for candidates in (at_key, anywhere):
        if old := next((r for r in candidates if _matches(k, r, order)), None):
            break
    else:
        return {}
    del left.unclaimed[old.id]
    fields: dict[str, Any] = {"retry_of": old.id}
    undone = old.parent in left.undone
    if _is_in_doubt(k, old) and not node.root.repeats and old.ending is not None:
        message = old.ending.message.removesuffix("." + _NOT_REPEATED) + "." + _NOT_REPEATED
        order.refusal = replace(old.ending, message=message)
    elif old.status == "completed" and not undone:
        order.refusal = old.ending
    if order.refusal is not None and old.has_code:
        fields |= {"began_ms": old.began_ms, "output": old.output, "details": old.details}
    if order.refusal is not None or (not undone and _keeps_its_key(old)):
        fields["salt"] = old.salt or (k.table.record(old.root) or old).salt
        fields["place"] = old.place or old.id.partition("/")[2]
    return fields


def _matches(k: "Scheduler", old: Record, order: Order) -> bool:
    if order.kind == "question":
        return old.input == order.input  # A yes must never pass for another question.
    return order.kind != "receive" and starting.is_same(old, order, k.waits)


def _survey(k: "Scheduler", record: Record) -> Inheritance:
    found = Inheritance({}, [], set())
    claimed = {child.retry_of for child in _children(k, record.id)}
    while record.retry_of and (old := k.table.record(record.retry_of)):
        found.runs.append(old.id)
        if found.undone or _was_undone(k, old):
            found.undone.add(old.id)
        for child in sorted(_children(k, old.id), key=lambda child: child.seq):
            if child.id not in claimed and child.space == "body":
                found.unclaimed[child.id] = child
            claimed.add(child.retry_of)
        record = old
    return found


def _children(k: "Scheduler", id: str) -> Iterator[Record]:
    return (record for record in k.store.below(id) if record.parent == id)


def _was_undone(k: "Scheduler", record: Record | None) -> bool:
    while record is not None and not record.compensated:
        record = k.table.record(record.parent) if record.parent else None
    return record is not None


def _is_in_doubt(k: "Scheduler", record: Record) -> bool:
    """Whether it is an unsafe call that was cut off, so that its effect is unknown."""
    definition = k.registry.definitions.get(record.name)
    unsafe = record.kind == "tool" and (definition is None or definition.replay == "unsafe")
    return unsafe and record.status != "completed" and _was_cut_off(record)


def _was_cut_off(record: Record) -> bool:
    return record.began_ms is not None and (record.ending is None or record.ending.code != "error")


def _keeps_its_key(record: Record) -> bool:
    """With its old idempotency key, a service can tell a repeat of a call that was cut off."""
    return _was_cut_off(record) and record.status != "completed" and not record.compensated
