"""Each change that can happen to a record."""

from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.errors import BadValue
from harness.define.handle import Host
from harness.define.outcome import Code, Outcome, Reason
from harness.define.task import TaskDefinition
from harness.define.values import codec_of, storable
from harness.rules.records import NULL, Asleep, Ending, Receiving, Record, Wait

_ABORT_MESSAGES: dict[Reason, str] = {
    "requested": "an abort was requested",
    "restart": "a restart ended the work that owned it",
    "timeout": "it ran out of time",
    "failed": "the work that owned it, or was joined with it, failed",
    "leftover": "its owner no longer needed it",
    "budget": "its budget ran out",
}


def failure(code: Code, message: str, traceback: str = "") -> Ending:
    """The ending of work that failed by itself."""
    return Ending("failed", NULL, code, storable(message), storable(traceback))


INTERRUPTED = failure(
    "interrupted",
    "a restart cut it off after it had begun, so its effect may or may not have happened",
)


def begin(record: Record, definition: Definition, now_ms: int) -> Record:
    """The record that must be durable before a first phase or an attempt of a body."""
    return replace(
        record,
        kind=definition.kind,
        in_hooks=False,
        began_ms=now_ms if record.began_ms is None else record.began_ms,
        replay=definition.replay,
        handler=definition.has_handler,
        phase=definition.first if isinstance(definition, TaskDefinition) else None,
    )


def checkpoint(
    record: Record, state: Raw, version: int, phase: str, wait: Wait | None, position: int
) -> Record:
    """The end of a phase."""
    return replace(
        record,
        state=state,
        version=version,
        phase=phase,
        wait=wait,
        delivery=NULL,
        delivered=None,
        position=position,
        visit=record.visit + 1,
        attempt=1,
        crashes=0,
    )


def back_off(record: Record, until_ms: int) -> Record:
    """The pause before a retry. No body is in flight, so a restart doesn't interrupt a call."""
    replay = record.replay if record.kind == "task" else None
    return replace(
        record, wait=Asleep(until_ms), attempt=record.attempt + 1, replay=replay, crashes=0
    )


def time_up(record: Record) -> Record:
    """The end of a wait whose time has come."""
    wait = record.wait
    phase = wait.on_timeout if isinstance(wait, Receiving) else record.phase
    return replace(record, wait=None, phase=phase)


def no_signal(name: str) -> Ending:
    """The ending of a wait for a signal that ran out."""
    return failure("timeout", f"no {name} signal came in time")


def conclude(record: Record, ending: Ending) -> Record:
    """Store the result. From here on there is only cleanup."""
    handler = record.handler and ending.status != "completed"
    return replace(record, ending=ending, handler=handler, wait=None, blocked=None, crashes=0)


def mark(record: Record, reason: Reason) -> Record:
    """Store an abort. An earlier reason stands, and so does a stored result."""
    if not record.stopping:
        record = replace(record, abort_reason=reason, wait=None, blocked=None, crashes=0)
    if reason == "requested" and not record.forced:
        record = replace(record, forced=True)
    return record


def reason_below(record: Record) -> Reason | None:
    """Why what this record owns is aborted, which is also what its own handler is told."""
    if record.abort_reason is not None or record.ending is None:
        return record.abort_reason
    if record.ending.status == "completed":
        return "leftover"
    if record.ending.code in ("interrupted", "restart_limit"):
        return "restart"
    return "timeout" if record.ending.code == "timeout" else "failed"


def orphan(record: Record, obstacle: str) -> Record:
    """Give up on missing code, after a requested abort."""
    if record.ending is not None:
        return replace(record, handler=False, cleanup_error=f"its handler never ran: {obstacle}")
    return replace(record, handler=False, ending=Ending("orphaned", NULL, "missing_task", obstacle))


def finish(record: Record, now_ms: int) -> Record:
    """The last change: nothing of it is left to run."""
    ending, reason = record.ending, record.abort_reason
    if ending is None and reason is not None:
        code: Code = "timeout" if reason == "timeout" else "aborted"
        if reason == "restart":
            code = "abandoned" if record.began_ms is None else "interrupted"
        ending = Ending("aborted", NULL, code, _ABORT_MESSAGES[reason])
    return replace(
        record, ending=ending, ended_ms=now_ms, blocked=None, replay=None, in_hooks=False
    )


def cut_off(record: Record, definition: Definition | None) -> bool:
    """Whether code that was in flight at a restart must never run again."""
    if record.replay is None or record.stopping:
        return False
    return record.replay == "unsafe" or (definition is not None and definition.replay == "unsafe")


def needs_code(record: Record) -> bool:
    """Whether the record can't end until its definition is installed."""
    if record.ending is not None:
        return record.handler
    if record.abort_reason is not None:
        return record.handler or (record.kind == "task" and record.began_ms is not None)
    return record.has_code


def load(record: Record, definition: Definition | None, host: Host | None = None) -> Any:
    """The task's fields or the call's arguments. `BadValue` says why the record is blocked."""
    if definition is None:
        raise BadValue(f"the {record.kind} {record.name} is not installed: install its extension")
    if record.began_ms is not None and definition.kind != record.kind:
        raise BadValue(f"{record.name} began as a {record.kind}, and is now a {definition.kind}")
    if isinstance(definition, TaskDefinition) and not record.stopping:
        on_timeout = record.wait.on_timeout if isinstance(record.wait, Receiving) else None
        for phase in (record.phase, on_timeout):
            if phase is not None and phase not in definition.phases:
                raise BadValue(
                    f"it needs the phase {phase!r}, which {record.name} no longer has: restore it"
                )
        signal = record.wait.signal if isinstance(record.wait, Receiving) else record.delivered
        if signal is not None and signal not in definition.phases[record.phase or ""].signals:
            raise BadValue(f"its phase {record.phase!r} no longer takes {signal}: restore that")
    if record.state == NULL:
        return upgrade(record.input, record.input_version, definition, host)
    return upgrade(record.state, record.version, definition, host)


def upgrade(data: Raw, version: int, definition: Definition, host: Host | None) -> Any:
    """Stored fields or arguments as today's definition reads them. Version 0 is any."""
    if version and version != definition.version and isinstance(definition, TaskDefinition):
        if version > definition.version or definition.migrate is None:
            raise BadValue(
                f"it was stored by version {version} of {definition.name}, and version "
                f"{definition.version} is installed: "
                + ("install the newer code" if version > definition.version else "add `migrate=`")
            )
        try:
            migrated = definition.migrate(msgspec.json.decode(data), version)
        except Exception as error:
            raise BadValue(f"`migrate` of {definition.name} raised {error!r}: mend it") from error
        return definition.input.convert(migrated, host)
    try:
        return definition.input.decode(data, host)
    except BadValue as error:
        remedy = "restore the old types, or give what is new a default"
        raise BadValue(f"what is stored no longer fits {error}: {remedy}") from None


def outcome_of(record: Record, definition: Definition | None, host: Host | None) -> Outcome[Any]:
    """A record's stored result. Without the definition, its value is plain JSON data."""
    ending = record.ending
    if ending is None:
        raise BadValue(f"{record.id} has no result yet")
    value = None
    if ending.status == "completed":
        codec = definition.result if definition and record.has_code else codec_of(Any)
        value = codec.decode(ending.value, host)
    return Outcome(
        ending.status,
        value,
        ending.code,
        ending.message,
        record.began_ms is not None,
        record.abort_reason,
        record.cleanup_error,
        record.output,
        None if record.details is NULL else msgspec.json.decode(record.details),
        ending.traceback,
        record.id,
    )
