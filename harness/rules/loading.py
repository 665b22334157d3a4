"""Reads a record's values as today's code declares them."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from harness.define.definition import Definition
from harness.define.errors import BadValue, HarnessError, KeyConflict
from harness.define.handle import Host
from harness.define.outcome import Outcome
from harness.define.questions import Question
from harness.define.task import TaskDefinition
from harness.define.values import Codec, codec_of
from harness.rules.records import NULL, Asked, Ending, Record


def definition_of(record: Record, definitions: Mapping[str, Definition]) -> Definition | None:
    """The installed code of a task or a call. A step has none, whatever its name."""
    return definitions.get(record.name) if record.has_code and not record.inline else None


def needs_code(record: Record) -> bool:
    """Whether the record can't end until its definition is installed."""
    if record.ending is not None:
        return record.handler
    if record.abort_reason is not None:
        begun_task = (
            record.kind == "task" and record.began_ms is not None and not record.compensated
        )
        return record.handler or begun_task or record.doubt is not None
    return record.has_code


def load(record: Record, definition: Definition | None, host: Host | None = None) -> Any:
    """The task's fields or the call's arguments. `BadValue` says why the record is blocked."""
    if definition is None:
        raise BadValue(f"the {record.kind} {record.name} is not installed: install its extension")
    if record.began_ms is not None and definition.kind != record.kind:
        raise BadValue(f"{record.name} began as a {record.kind}, and is now a {definition.kind}")
    if isinstance(definition, TaskDefinition) and record.phase and not record.stopping:
        _check_phases(record, record.phase, definition)
    if lacks_handler(record, definition):
        raise BadValue(
            f"it is owed an abort handler, which {record.name} no longer has: restore it"
        )
    return state_of(record, definition, host)


def lacks_handler(record: Record, definition: Definition | None) -> bool:
    """Whether its abort handler is due, and today's code has none."""
    return record.handler and record.stopping and not (definition and definition.has_handler)


def _check_phases(record: Record, phase: str, definition: TaskDefinition) -> None:
    wait = record.wait
    for name in (phase, wait and wait.on_timeout):
        if name and name not in definition.phases:
            raise BadValue(
                f"it needs the phase {name!r}, which {record.name} no longer has: restore it"
            )
    for signal in (*(wait.signals if wait else ()), record.delivered):
        if signal is not None and signal not in definition.phases[phase].takes():
            raise BadValue(f"its phase {phase!r} no longer takes {signal}: restore that")


def state_of(record: Record, definition: Definition, host: Host | None) -> Any:
    """A task's latest fields, or a call's arguments after hooks."""
    if record.state == NULL or record.is_vetted_anew:
        return upgrade(record.input, record.input_version, definition, host)
    return upgrade(record.whole_state, record.version, definition, host)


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
        # Code that dropped a field which it doesn't know would erase it at its next checkpoint.
        return definition.input.decode_whole(data, host)
    except BadValue as error:
        remedy = "install the types that stored it, or give what is new a default"
        raise BadValue(f"what is stored no longer fits {error}: {remedy}") from None


def result_codec(record: Record, definition: Definition | None) -> Codec:
    """What reads a record's result. Without the definition, that is plain data."""
    return definition.result if definition and record.has_code else codec_of(Any)


def outcome_of(
    record: Record,
    ending: Ending,
    codec: Codec,
    host: Host | None,
    *,
    whole: bool = False,
    as_it_ended: bool = False,
) -> Outcome[Any]:
    """A record's outcome. `whole` refuses a value with fields that the codec would drop.

    Code that can rerun reads it `as_it_ended`: told of a later settlement, it could take another
    branch than it took before.
    """
    value, in_doubt = None, False
    decode = codec.decode_whole if whole else codec.decode
    if ending.status == "completed":
        value = decode(ending.value, host)
    elif record.settled and as_it_ended:
        in_doubt = True
    elif record.effect == "certain":
        value = decode(record.found, host)
    else:
        in_doubt = record.effect == "possible" or record.doubt_below or ending.doubt_below
    edited = record.state is not NULL and record.kind == "tool"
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
        in_doubt,
        ending.exception,
        msgspec.json.decode(record.state) if edited else None,
    )


def unfit_result(record: Record, error: BadValue) -> KeyConflict:
    """The error for a stored result that today's type refuses."""
    remedy = "restore its type" + ", or `settle` it with a result that fits" * record.inline
    return KeyConflict(f"what {record.id} returned no longer fits {error}: {remedy}")


def is_blocked_by_result(owner: Record, child: Record) -> bool:
    """Whether some work is blocked with the `unfit_result` of this child."""
    return owner.blocked_by == "rerun" and f"what {child.id} returned" in (owner.blocked or "")


def asked_by(record: Record) -> Asked:
    """What a record of kind `question` asks."""
    return msgspec.json.decode(record.input, type=Asked)


def question_of(record: Record) -> Question:
    """The question that a record of that kind holds."""
    asked, until_ms = asked_by(record), record.wait.until_ms if record.wait else None
    facts = asked.prompt, asked.schema, asked.secret, record.created_ms, until_ms
    return Question(record.id, record.parent or "", *facts, asked.tool, asked.arguments)


def fields_of(record: Record, definition: Definition | None, host: Host | None) -> Any:
    """A task's stored fields, for whoever holds its handle."""
    if record.kind != "task":
        raise HarnessError(f"{record.id} is a {record.kind}, and only a task has fields")
    if definition is None:
        raise HarnessError(
            f"{record.name} is not installed, so {record.id} has no class to be read as"
        )
    return state_of(record, definition, host)


def reply_of(request: Record, codec: Codec, host: Host | None) -> Any:
    """The reply that an ended record of kind `request` holds. Raises `Failed` if it has none."""
    return outcome_of(request, request.ending or Ending("failed"), codec, host).unwrap()
