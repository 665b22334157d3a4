"""The one model of waiting, for parked tasks, pauses, and the keyed waits of running code."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, assert_never

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from harness.define.errors import DefinitionError
from harness.define.handle import Handle
from harness.define.outcome import Reason
from harness.define.policies import Duration, until_ms_of
from harness.define.signals import Signal, awaited_classes
from harness.define.steps import First, Join, Receive, Sleep
from harness.define.task import TaskDefinition
from harness.rules import transitions
from harness.rules.failures import failure
from harness.rules.records import Ending, Queued, Record, Wait, WaitPolicy


class Joined(Struct, frozen=True):
    """The work that a wait names has ended, or the first of it has. `seq` says when."""

    ids: tuple[str, ...]
    seq: int


class TimeUp(Struct, frozen=True):
    """A wait's time has come."""


Woken = Queued | Joined | TimeUp


def timed(timeout: Duration | datetime | None, now_ms: int, **fields: Any) -> Wait:
    """A wait that begins now, with or without a timeout."""
    if timeout is None:
        return Wait(**fields)
    until_ms = until_ms_of(timeout, now_ms)
    return Wait(until_ms, span_ms=max(1, until_ms - now_ms), **fields)


def rivals(of: Iterable[Any]) -> tuple[list[type[Signal]], dict[str, Any]]:
    """The classes of signals in a race, and the fields of its `Wait`."""
    if not isinstance(of, Iterable) or not (given := list(of)):
        raise DefinitionError("a wait for the first takes a list of handles and classes of signals")
    ids = tuple(each.id for each in given if isinstance(each, Handle))
    classes = awaited_classes(each for each in given if not isinstance(each, Handle))
    names = tuple(cls.__name__ for cls in classes)
    return classes, {"signals": names, "ids": ids, "policy": "first" if ids else None}


def wait_of(step: object, task: TaskDefinition, phase: str, now_ms: int) -> tuple[str, Wait]:
    """The next phase and the wait before it, for a step that parks a task."""
    if isinstance(step, Sleep):
        return task.phase_name(step.then, "Sleep"), Wait(until_ms_of(step.until, now_ms))
    if isinstance(step, Join):
        handles = [*step.handles]
        ids = tuple([handle.id for handle in handles if isinstance(handle, Handle)])
        if len(ids) < len(handles):
            raise DefinitionError("Join takes a list of handles, as `ctx.start` returns")
        if step.policy not in ("all", "any", "fail_fast"):
            raise DefinitionError("`policy` of Join must be 'all', 'any' or 'fail_fast'")
        return task.phase_name(step.then, "Join"), Wait(ids=ids, policy=step.policy)
    if not isinstance(step, Receive | First):
        raise DefinitionError(
            f"the phase {phase} of {task.name} returned {step!r:.100}: return Done(value), Next, "
            "Sleep, Receive, First or Join"
        )
    classes, fields = rivals(step.of if isinstance(step, First) else awaited_classes([step.signal]))
    then = task.phase_name(step.then, type(step).__name__)
    if any(cls.__name__ not in task.phases[then].takes() for cls in classes):
        names = " | ".join(fields["signals"])
        raise DefinitionError(f"annotate the third parameter of {then} as {names}")
    late = step.on_timeout and task.phase_name(step.on_timeout, "`on_timeout`")
    return then, timed(step.timeout, now_ms, on_timeout=late or None, **fields)


def dooms_the_rest(policy: WaitPolicy | None, ended: Record) -> Reason | None:
    """Why the other work of a wait is aborted, now that this has ended."""
    if policy == "any":
        return "leftover" if ended.status == "completed" else None
    return "failed" if policy == "fail_fast" and ended.status != "completed" else None


def ran_out_before(wait: Wait | None, sent_ms: int) -> bool:
    """Whether a wait's time had passed when something was sent to it."""
    return wait is not None and wait.until_ms is not None and wait.until_ms < sent_ms


def is_late(signal: Queued, wait: Wait, now_ms: int) -> bool:
    """Whether a signal came after a wait's time. One from the future is from a wrong clock."""
    return ran_out_before(wait, signal.sent_ms) and signal.sent_ms <= now_ms


def winner(wait: Wait, signal: Queued | None, joined: Joined | None, now_ms: int) -> Woken | None:
    """What ends a wait, if anything does yet. What has come beats a time that has passed."""
    if signal is not None and joined is not None:
        return signal if signal.seq < joined.seq else joined
    due = wait.until_ms is not None and wait.until_ms <= now_ms
    return signal or joined or (TimeUp() if due else None)


def wake(record: Record, wait: Wait, woken: Woken) -> Record:
    """The end of a wait. A keyed wait ends with it, and a task's next phase is given what came."""
    match woken:
        case Queued():
            value = Raw(woken.value.encode())
            record = replace(record, delivered=woken.name, delivered_key=woken.key)
        case Joined():
            value = Raw(msgspec.json.encode(woken.ids))
            record = replace(record, joined=wait.policy)
        case TimeUp():
            return _time_up(record, wait)
        case _:
            assert_never(woken)
    if record.has_code:
        return replace(record, wait=None, delivery=value)
    return transitions.conclude(record, Ending("completed", value))


def _time_up(record: Record, wait: Wait) -> Record:
    if record.kind == "sleep":
        return transitions.conclude(record, Ending("completed"))
    if record.has_code and (wait.is_pause or wait.on_timeout):
        return replace(record, wait=None, phase=wait.on_timeout or record.phase)
    missed = f"no {' or '.join(wait.signals)} signal came" if wait.signals else "nothing ended"
    missed = "no answer came" if record.kind == "question" else missed
    return transitions.conclude(record, failure("timeout", f"{missed} in time"))
