"""From a description of work to its record: a new one, or the one that its id already names."""

import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
from msgspec import Raw
from msgspec.structs import force_setattr

from harness.define.definition import Definition
from harness.define.errors import BadValue, KeyConflict
from harness.define.handle import Handle
from harness.define.outcome import Failed, Outcome
from harness.define.policies import Duration, seconds_of
from harness.define.task import Task, definition_of
from harness.define.tool import Call, Tool
from harness.define.values import codec_of, storable
from harness.rules import transitions
from harness.rules.records import NULL, Ending, Kind, Record
from harness.runtime.output import clip
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

_QUOTED_BYTES_MAX = 300
_random_bits = random.SystemRandom().getrandbits


@attrs.define
class Order:
    """Work as it will be stored. With a `refusal`, it has failed before it could start."""

    kind: Kind
    name: str
    input: Raw
    version: int = 1
    definition: Definition | None = None
    value: Any = None
    refusal: Ending | None = None


def describe(
    work: object, definitions: Mapping[str, Definition], bytes_max: int, host: Any = None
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
    order = Order("tool", name, NULL, 0, definition)
    if definition is not None:
        order.kind, order.version = definition.kind, definition.version
        try:
            if isinstance(work, Call):
                order.input, order.value = definition.pack_call(work, bytes_max, host)
            else:
                order.input, order.value = definition.input.pack(work, bytes_max, host)
        except BadValue as error:
            order.refusal = transitions.failure("invalid_arguments", str(error))
    if installed is None:
        order.name = clip(storable(str(name)), _QUOTED_BYTES_MAX)
        why = f"no tool or task named {order.name!r} is installed"
        order.refusal = transitions.failure("unknown_tool", why)
    if isinstance(work, Call):
        if isinstance(installed, Tool) and installed.callers == (
            "code" if work.by_model else "model"
        ):
            why = f"{name} is declared with `callers={installed.callers!r}`"
            order.refusal = transitions.failure("blocked", why)
        if order.input is NULL:
            order.input = _as_given(work.args, bytes_max)
    return order


def _as_given(args: object, bytes_max: int) -> Raw:
    try:
        return codec_of(Any).pack(args, bytes_max)[0]
    except BadValue:
        return NULL


def refusal_of(order: Order, id: str) -> Failed | None:
    """The error for a host that asked for work which can't start."""
    if (ending := order.refusal) is None:
        return None
    return Failed(Outcome("failed", code=ending.code, message=ending.message, id=id))


def is_same(record: Record, order: Order, host: Any) -> bool:
    """Whether a record is of this work, however its arguments were spelled."""
    if record.name != order.name or record.has_code != (order.kind in ("task", "tool")):
        return False
    if not record.has_code:
        return record.kind == order.kind
    if record.input == order.input:
        return True
    if order.definition is not None and order.value is not None:
        try:
            stored = transitions.upgrade(record.input, record.input_version, order.definition, host)
            return bool(stored == order.value)
        except BadValue:
            pass
    # Without code that reads both, the stored one may have had its defaults filled in.
    stored, given = msgspec.json.decode(record.input), msgspec.json.decode(order.input)
    return isinstance(stored, dict) and isinstance(given, dict) and (stored | given) == stored


def check_same(record: Record, order: Order, host: Any) -> None:
    """Raise `KeyConflict` unless `is_same`."""
    if not is_same(record, order, host):
        raise KeyConflict(
            f"{record.id} is {_spelled(record)}, and was now asked for as {_spelled(order)}: "
            "use another id or key, or restore the code that made the first call"
        )


def _spelled(work: Record | Order) -> str:
    if work.kind not in ("task", "tool"):
        return f"a {work.kind} ({work.name})"
    return f"{work.name}({clip(bytes(work.input).decode(), _QUOTED_BYTES_MAX)})"


def new_record(k: "Scheduler", id: str, order: Order, timeout: Duration | None) -> Record:
    """The first record of some work. The caller sets its other fields, and then calls `launch`."""
    now_ms, seq = k.now_ms(), k.writer.seq + 1
    record = Record(
        seq, id, order.kind, order.name, order.input, now_ms, order.version, last_event=seq
    )
    if timeout is not None:
        force_setattr(
            record, "deadline_ms", now_ms + round(seconds_of(timeout, "`timeout`") * 1000)
        )
    return record


def launch(k: "Scheduler", record: Record, order: Order, parent: Node | None) -> Handle[Any]:
    """Store new work and schedule it."""
    node = k.table.add(record, parent)
    node.definition, node.value = order.definition, order.value
    handle = node.handle = Handle(record.id, k.waits, order.definition)
    if order.refusal is not None:
        k.conclude(node, order.refusal)
    k.advance(node)
    return handle


def start_root(
    k: "Scheduler",
    id: str | None,
    order: Order,
    metadata: Raw,
    timeout: Duration | None = None,
    **fields: Any,
) -> Handle[Any]:
    """Start work for the host, under an escaped id that is free, or a new one."""
    # The time comes first, so that new ids land on one page of the index.
    salt = f"{k.now_ms():011x}{_random_bits(68):017x}"
    record = new_record(k, id or salt, order, timeout)
    force_setattr(record, "salt", salt)
    force_setattr(record, "metadata", metadata)
    for name, value in fields.items():
        force_setattr(record, name, value)
    return launch(k, record, order, None)


def pack_metadata(metadata: Mapping[str, Any] | None, bytes_max: int) -> Raw:
    """A host's metadata as it is stored."""
    if metadata is None:
        return NULL
    if not isinstance(metadata, Mapping):
        raise BadValue(f"`metadata` must be a dict, not {metadata!r}")
    return codec_of(Any).pack(dict(metadata), bytes_max)[0]
