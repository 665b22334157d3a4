"""From a description of work to its first record, or to the record that its id already names."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from harness.define.codec.fresh import differs_by_chance
from harness.define.definition import Definition
from harness.define.errors import BadValue, KeyConflict
from harness.define.handle import Host
from harness.define.outcome import Failed, Outcome
from harness.define.policies import Duration, priority_of, seconds_of, until_ms_of
from harness.define.task import Task, definition_of
from harness.define.tool import Call, Tool
from harness.define.values import codec_of, storable
from harness.rules import loading
from harness.rules.failures import clip, failure
from harness.rules.records import NULL, Ending, Kind, Record, Space, Wait

_QUOTED_BYTES_MAX = 300
# The keys of metadata that tell which request started some work, and not whom it is for.
_OF_THE_REQUEST = ("trace", "traceparent", "tracestate")


class Order(Struct):
    """Work as it will be stored. With an `ending`, it is over as soon as it is started."""

    kind: Kind
    name: str
    input: Raw
    version: int = 1
    definition: Definition | None = None
    value: Any = None
    ending: Ending | None = None
    by_model: bool = False
    wait: Wait | None = None
    work: Call[Any] | Task[Any] | None = None  # As its caller wrote it.


class Terms(Struct, frozen=True):
    """When some work runs, and for how long."""

    timeout_ms: int | None = None
    priority: int | None = None
    at_ms: int | None = None
    background: bool = False


def terms_of(
    now_ms: int,
    timeout: Duration | None,
    priority: int | None = None,
    at: Duration | datetime | None = None,
    background: bool = False,
) -> Terms:
    """The checked options of `start`."""
    timeout_ms = None if timeout is None else round(seconds_of(timeout, "`timeout`") * 1000)
    at_ms = None if at is None else until_ms_of(at, now_ms)
    return Terms(timeout_ms, priority_of(priority), at_ms, bool(background))


def describe(
    work: object, definitions: Mapping[str, Definition], bytes_max: int, host: Host | None = None
) -> Order:
    """Check work against the installed code. Only what isn't work at all raises."""
    own: Definition | None
    if isinstance(work, Call):
        name, own = work.name, work.tool
    elif isinstance(work, Task):
        own = definition_of(work)
        name = own.name
    else:
        raise BadValue(f"{work!r} is not work: call the tool, or make an instance of the task")
    installed = definitions.get(name)
    definition = installed if isinstance(work, Call) and installed else own
    order = Order("tool", name, NULL, 0, definition, work=work)
    if definition is not None:
        order.kind, order.version = definition.kind, definition.version
        try:
            if isinstance(work, Call):
                order.input, order.value = definition.seal_call(work, bytes_max, host)
            else:
                order.input, order.value = definition.input.seal(work, bytes_max, host)
        except BadValue as error:
            order.ending = failure("invalid_arguments", str(error))
    if installed is None:
        order.name = clip(storable(str(name)), _QUOTED_BYTES_MAX)
        order.ending = failure("unknown_tool", f"no tool or task named {order.name!r} is installed")
    if isinstance(work, Call):
        order.by_model = work.by_model
        order.ending = wrong_caller(installed, work.by_model) or order.ending
        if order.input is NULL:
            order.input = _as_given(work.args, bytes_max)
    return order


def check_startable(order: Order, id: str | None) -> None:
    """Refuse root work that would be over as soon as it was started."""
    if (ending := order.ending) is not None:
        raise Failed(
            Outcome("failed", code=ending.code, message=ending.message, id=id or order.name)
        )


def as_stored(name: str, input: Raw, version: int, definitions: Mapping[str, Definition]) -> Order:
    """Work that other code described. What this code can't read waits for code that can."""
    definition = definitions.get(name)
    kind = definition.kind if definition else "tool"
    ending = wrong_caller(definition, by_model=False)
    return Order(kind, storable(name), input, version, definition, ending=ending)


def wrong_caller(definition: Definition | None, by_model: bool) -> Ending | None:
    """The ending of a call that its tool doesn't take from this kind of caller."""
    if isinstance(definition, Tool) and definition.callers == ("code" if by_model else "model"):
        why = f"{definition.name} is declared with `callers={definition.callers!r}`"
        return failure("blocked", why)
    return None


def _as_given(args: object, bytes_max: int) -> Raw:
    try:
        return codec_of(Any).dump(args, bytes_max)
    except BadValue:
        return NULL


def root_record(
    seq: int, id: str, order: Order, now_ms: int, salt: str, metadata: Raw, vouched: int
) -> Record:
    """The first record of work that the host starts."""
    kind, name, version = order.kind, order.name, order.version
    return Record(
        seq, id, kind, name, order.input, now_ms, version, seq, 0, 0, False, vouched, salt, metadata
    )


def child_record(
    seq: int, id: str, order: Order, now_ms: int, parent: Record, space: Space
) -> Record:
    """The first record of work that running code starts."""
    record = Record(
        seq,
        id,
        order.kind,
        order.name,
        order.input,
        now_ms,
        order.version,
        seq,
        parent.visit,
        parent.priority,
        parent.unhooked or space == "hook",
        parent.vouched,
        "",
        NULL,
        space,
        order.by_model,
        order.definition is not None and order.definition.inline,
    )
    return record if order.wait is None else replace(record, wait=order.wait)


def on_terms(record: Record, terms: Terms) -> Record:
    """A first record, with the options of `start`. A timeout counts from when it may begin."""
    from_ms = max(record.created_ms, terms.at_ms or 0)
    return replace(
        record,
        priority=record.priority if terms.priority is None else terms.priority,
        background=terms.background,
        timeout_ms=terms.timeout_ms,
        deadline_ms=None if terms.timeout_ms is None else from_ms + terms.timeout_ms,
        wait=Wait(from_ms) if from_ms > record.created_ms else None,
    )


def with_work(record: Record, order: Order) -> Record:
    """The record of a firing that had no work, with what its schedule gives today."""
    return replace(
        record, kind=order.kind, name=order.name, input=order.input, input_version=order.version
    )


def is_same(record: Record, order: Order, host: Host | None) -> bool:
    """Whether a record is of this work, however its arguments were spelled."""
    if record.name != order.name or record.has_code != (order.kind in ("task", "tool")):
        return False
    if not record.has_code:
        return record.kind == order.kind and (order.kind != "send" or record.input == order.input)
    if record.inline != (order.definition is not None and order.definition.inline):
        return False
    if record.input == order.input:
        return True
    if (definition := order.definition) is not None:
        try:
            stored = loading.upgrade(record.input, record.input_version, definition, host)
            return bool(stored == loading.upgrade(order.input, order.version, definition, host))
        except BadValue:
            pass
    # Without code that reads both, the stored one may have had its defaults filled in.
    stored, given = msgspec.json.decode(record.input), msgspec.json.decode(order.input)
    return isinstance(stored, dict) and isinstance(given, dict) and (stored | given) == stored


def is_same_request(record: Record, order: Order, host: Host | None) -> bool:
    """As `is_same`, apart from defaults that are made afresh each time, such as a new UUID.

    It is for hosts only. Code that reruns would go on with a value that its call never had.
    """
    if is_same(record, order, host):
        return True
    definition, work = order.definition, order.work
    if definition is None or work is None or (record.name, record.inline) != (order.name, False):
        return False
    try:
        stored = loading.upgrade(record.input, record.input_version, definition, host)
        given, again = (
            definition.input.convert(dict(work.args), host) if isinstance(work, Call) else work
            for _ in range(2)
        )
    except BadValue:
        return False
    return differs_by_chance(stored, given, again)


def conflict(record: Record, order: Order) -> KeyConflict:
    """The error for an id or key that names other work."""
    return KeyConflict(
        f"{record.id} is {_spelled(record)}, and was now asked for as {_spelled(order)}: "
        "use another id or key, or restore the code that made the first call"
    )


def is_same_metadata(one: Mapping[str, Any] | None, other: Mapping[str, Any] | None) -> bool:
    """Whether work with these two, as they are stored, acts for the same caller."""
    kept = ({k: v for k, v in (m or {}).items() if k not in _OF_THE_REQUEST} for m in (one, other))
    return len({msgspec.json.encode(each, order="sorted") for each in kept}) == 1


def check_same_caller(root: Record, metadata: Raw) -> None:
    """Refuse a start under an id that is another caller's, and tell nothing of that work."""
    both = root.metadata, metadata
    if both[0] != both[1] and not is_same_metadata(*map(msgspec.json.decode, both)):
        raise KeyConflict(
            f"{root.id} was started with other `metadata`: use another id or, to repeat that "
            "start, pass the same, with what differs for each request under the key 'trace'"
        )


def _spelled(work: Record | Order) -> str:
    if work.kind not in ("task", "tool", "send"):
        return f"a {work.kind} ({work.name})"
    return f"{work.name}({clip(bytes(work.input).decode(), _QUOTED_BYTES_MAX)})"


def pack_metadata(metadata: Mapping[str, Any] | None, bytes_max: int) -> Raw:
    """A host's metadata as it is stored."""
    if metadata is None:
        return NULL
    if not isinstance(metadata, Mapping):
        raise BadValue(f"`metadata` must be a dict, not {metadata!r}")
    return codec_of(Any).dump(dict(metadata), bytes_max)
