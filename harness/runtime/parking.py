"""Ends the stored waits whose time, signal or joined work has come."""

from typing import TYPE_CHECKING

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.task import TaskDefinition
from harness.rules import transitions
from harness.rules.records import Ending, Joining, Receiving
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler


def check_parked(k: "Scheduler", node: Node, definition: Definition) -> bool:
    """Whether a task's wait, or a pause before a retry, has ended so that its code can run."""
    wait = node.record.wait
    if isinstance(wait, Joining):
        if (node.gathering or k.waits.gather(node, wait)).pending or node.record.stopping:
            return False
        ids = Raw(msgspec.json.encode(wait.ids))
        k.table.save(node, replace(node.record, wait=None, delivery=ids))
        return True
    if isinstance(wait, Receiving) and isinstance(definition, TaskDefinition):
        codec = definition.phases[node.record.phase or ""].signals[wait.signal]
        if (value := k.mail.take(node, wait.signal, codec)) is not None:
            record = replace(node.record, wait=None, delivery=value, delivered=wait.signal)
            k.table.save(node, record)
            k.timers.set(record.id, record.due_ms)
            return True
    if not _is_due(k, node):
        k.table.park(node)
        return False
    if isinstance(wait, Receiving) and wait.on_timeout is None:
        k.conclude(node, transitions.no_signal(wait.signal))
        k.advance(node)
        return False
    k.table.save(node, transitions.time_up(node.record))
    return True


def check_keyed_wait(k: "Scheduler", node: Node) -> None:
    """End a `ctx.sleep`, `ctx.receive` or `ctx.ask`, if it is time."""
    record, ending = node.record, None
    if record.kind == "receive" and node.owner is not None:
        if node.codec is None:
            # Its code isn't back yet to say the signal's type. One that came in time still counts.
            if k.mail.has(node.owner.record.id, record.name):
                return
        elif (value := k.mail.take(node.owner, record.name, node.codec)) is not None:
            ending = Ending("completed", value)
    if ending is None and _is_due(k, node):
        if record.kind == "sleep":
            ending = Ending("completed")
        elif record.kind == "receive":
            ending = transitions.no_signal(record.name)
        else:
            ending = transitions.failure("timeout", "no answer came in time")
    if ending is not None:
        k.conclude(node, ending)
        k.advance(node)


def _is_due(k: "Scheduler", node: Node) -> bool:
    """Whether its wait has run out. If not, its timer is set."""
    record = node.record
    until_ms = getattr(record.wait, "until_ms", None)
    due = until_ms is not None and until_ms <= k.now_ms()
    k.timers.set(record.id, record.deadline_ms if due else record.due_ms)
    return due
