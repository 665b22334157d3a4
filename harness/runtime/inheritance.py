"""Running failed work again: what the new run takes over from the earlier ones."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.errors import BadValue, HarnessError, KeyConflict
from harness.define.handle import Handle
from harness.rules import keys, transitions
from harness.rules.records import Record, Space
from harness.runtime import pruning, starting
from harness.runtime.starting import Order
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

_NOT_REPEATED = ". A retry doesn't repeat it unless told to, with `repeat_interrupted`"
_COMPARED_MAX = 32  # Past this many calls of one name, only lookalikes are compared.


class Inheritance:
    """What the earlier runs of a root started, and which of that the present run has matched."""

    def __init__(self, k: "Scheduler", last_run: str | None) -> None:
        self.earlier: dict[str, Record] = {}  # Newest run first, and oldest record first in each.
        self.unclaimed: dict[str, dict[str, Record]] = defaultdict(dict)  # By name, then by id.
        self.heirs: dict[str, str] = {}  # For each claimed id, the id in the present run.
        self.opened: set[str] = set()  # What is above something claimed.
        self._handled: set[str] = set()  # Its abort handler ran, in its run or in a later one.
        self._alike: dict[Definition, dict[int | None, list[Record]]] = {}
        followed: set[str | None] = set()
        while last_run and (root := k.table.record(last_run)):
            for record in [root, *_below(k, root.id)]:
                if record.parent and (record.space != "body" or record.parent not in self.earlier):
                    continue  # Each run has its own hooks and handlers.
                self.earlier[record.id] = record
                if record.compensated or record.id in self._handled:
                    self._handled.update(filter(None, (record.id, record.retry_of)))
                # Work that never began mustn't hide what the run before it did.
                if record.parent and (record.began_ms is not None or record.status == "completed"):
                    followed.add(record.retry_of)
                    if record.id not in followed:
                        self.unclaimed[record.name][record.id] = record
            last_run = root.retry_of

    def lineage(self, id: str | None) -> Iterator[Record]:
        """An earlier record, and those that it was a retry of."""
        while record := self.earlier.get(id or ""):
            yield record
            id = record.retry_of

    def take(self, id: str | None, heir: str) -> None:
        """Note that the present run has matched an earlier record."""
        for record in self.lineage(id):
            self.unclaimed[record.name].pop(record.id, None)
            self.heirs[record.id] = heir
            self.opened.update(_above(record.id))

    def candidates(self, k: "Scheduler", definition: Definition, input: Raw) -> list[Record]:
        """The unclaimed records that may be of a call, without comparing each with each."""
        named = self.unclaimed[definition.name]
        if len(named) <= _COMPARED_MAX:
            return list(named.values())
        if (alike := self._alike.get(definition)) is None:
            alike = self._alike[definition] = defaultdict(list)
            for record in named.values():
                try:
                    value = transitions.upgrade(
                        record.input, record.input_version, definition, k.waits
                    )
                    today, _ = definition.input.pack(value, k.bounds.value_bytes_max, k.waits)
                except BadValue:
                    alike[None].append(record)
                else:
                    alike[_fingerprint(today)].append(record)
        return [r for r in (*alike[_fingerprint(input)], *alike[None]) if r.id in named]

    def may_be_undone(self, record: Record) -> bool:
        """Whether an abort handler ran on it, or on anything above it."""
        return not self._handled.isdisjoint((record.id, *_above(record.id)))


def retry(
    k: "Scheduler",
    old: Record,
    new_id: str | None,
    repeat_interrupted: bool,
    repeat_compensated: bool | None = None,
) -> Handle[Any]:
    """Start a new run of root work that didn't succeed, or find the one that was started."""
    if old.parent is not None:
        raise HarnessError(f"{old.id} is nested work: retry {old.root}, which started it")
    if old.ended_ms is None or old.status == "completed":
        raise HarnessError(f"{old.id} is {old.status}: only work that has failed can be retried")
    if pruning.is_going(k, old.id):
        raise HarnessError(f"{old.id} has been pruned")
    id = None if new_id is None else keys.checked(new_id, "an id", k.bounds.key_chars_max)
    unsaved = (n.record.id for n in k.table.nodes.values() if n.record.retry_of == old.id)
    # Two runs that followed the same one would each repeat what the other did.
    if later := old.retried_as or next(unsaved, None):
        if id not in (None, later) or k.table.record(later) is None:
            raise HarnessError(f"{old.id} was retried as {later}: only the latest run can be")
        return Handle(later, k.waits)
    if k.table.record(id := id or old.id + "+retry") is not None:
        raise KeyConflict(f"{id} is other work, and not a retry of {old.id}: use another id")
    definition = k.registry.definitions.get(old.name)
    if definition is None:
        raise HarnessError(f"{old.name} is not installed: install it, and then retry {old.id}")
    transitions.upgrade(old.input, old.input_version, definition, k.waits)
    left = Inheritance(k, old.id)
    _check_safe(k, left, old, repeat_interrupted, repeat_compensated)
    fields: dict[str, Any] = {"retry_of": old.id, "repeats": repeat_interrupted}
    fields["repeat_compensated"] = repeat_compensated
    if not old.compensated or repeat_compensated is False:
        fields["salt"] = old.salt
    timeout = None if old.deadline_ms is None else (old.deadline_ms - old.created_ms) / 1000
    order = Order(definition.kind, old.name, old.input, old.input_version)
    handle = starting.start_root(k, id, order, old.metadata, timeout, **fields)
    node = k.table.nodes[id]
    resend_signals(k, node, node.record)
    k.table.save(
        k.table.nodes.get(old.id) or Node(old, old), replace(old, retried_as=id), "retry", id
    )
    return handle


def _check_safe(
    k: "Scheduler", left: Inheritance, old: Record, interrupted: bool, compensated: bool | None
) -> None:
    began = next((run for run in left.lineage(old.id) if run.began_ms is not None), old)
    if _is_in_doubt(k, began) and not interrupted:
        raise HarnessError(f"{began.id} is unsafe, and may have had its effect{_NOT_REPEATED}")
    for record in left.earlier.values():
        if record.ended_ms is None:
            raise HarnessError(f"{record.id} is still {record.status}: wait for it, or abort it")
    # Only a person knows what a handler undid. A wrong guess charges twice, or not at all.
    unknown = [
        record.id
        for records in left.unclaimed.values()
        for record in records.values()
        if compensated is None and _had_effect(k, record) and left.may_be_undone(record)
        if record.status == "completed" or not interrupted
    ]
    if unknown:
        more = f" and {len(unknown) - 3:,} more" if len(unknown) > 3 else ""
        raise HarnessError(
            f"an abort handler ran after the unsafe {', '.join(unknown[:3])}{more}: say whether it "
            "undid that, with `repeat_compensated=True` if so and `repeat_compensated=False` if not"
        )


def claim(k: "Scheduler", node: Node, space: Space, part: str, order: Order) -> dict[str, Any]:
    """The fields that a new child inherits. If it mustn't run, `order` gets an ending."""
    # The root may have kept its salt, and new work must not get the idempotency key of old work.
    fields: dict[str, Any] = {"place": f"/{node.record.id}/{part}"}
    ids = [node.record.id, *_above(node.record.id)]
    path = [record for id in ids if (record := k.table.record(id))]
    if space != "body" or any(record.space != "body" for record in path):
        return fields
    if order.kind == "receive" or (order.refusal is not None and order.kind != "memo"):
        return fields
    left = _inheritance_of(k, node)
    if (old := _match(k, left, path, part, order)) is None:
        return fields
    fields["retry_of"] = old.id
    undone = _is_undone(left, node.root, old)
    if _is_in_doubt(k, old) and not node.root.repeats and old.ending is not None:
        message = old.ending.message.removesuffix(_NOT_REPEATED) + _NOT_REPEATED
        order.refusal = replace(old.ending, message=message)
    elif old.status == "completed":
        if _is_unsafe(k, old):
            again = undone and node.root.repeat_compensated is True
        else:
            # If its calls may have moved, it runs again, and they are matched one by one.
            moved = any(each.id in left.opened for each in left.lineage(old.id))
            again = (
                undone or moved or (old.has_code and old.input_version not in (0, order.version))
            )
        order.refusal = order.refusal if again else old.ending
    left.take(old.id, f"{node.record.id}/{part}")
    if order.refusal is not None and old.has_code:
        fields |= {"began_ms": old.began_ms, "output": old.output, "details": old.details}
        fields["in_doubt"] = old.in_doubt
    if order.refusal is not None or not undone:
        # With the same key, a service can tell a repeat of a call whose reply was lost.
        fields["salt"] = old.salt or left.earlier[old.root].salt
        fields["place"] = old.place or old.id.partition("/")[2]
    return fields


def _match(
    k: "Scheduler", left: Inheritance, path: list[Record], part: str, order: Order
) -> Record | None:
    """The earlier record of this work: by its key or, as mended code moves calls, its arguments."""
    named = left.unclaimed[order.name]
    parents = [record.id for record in left.lineage(path[0].retry_of)]
    at_key = [named[id] for parent in parents if (id := f"{parent}/{part}") in named]
    if order.definition is None:
        # A yes must never pass for another question.
        return next((r for r in at_key if (r.kind, r.input) == (order.kind, order.input)), None)
    ours = {record.id for record in path}

    def is_free(record: Record) -> bool:
        """Whether it belongs to no other branch of the present run, whether live or reused."""
        id = next((id for id in _above(record.id) if id in left.heirs), "")
        heir = k.table.record(left.heirs.get(id, ""))
        if heir is None or heir.id in ours:
            return True
        old = left.earlier[id]
        return heir.stopping and (heir.began_ms, heir.ending) != (old.began_ms, old.ending)

    def options(definition: Definition) -> Iterator[Record]:
        yield from at_key
        found = left.candidates(k, definition, order.input)
        yield from (record for record in found if record.parent in parents)
        if definition.replay == "unsafe":
            yield from (record for record in found if record.parent not in parents)

    for record in options(order.definition):
        if starting.is_same(record, order, k.waits) and is_free(record):
            return record
    for record in at_key:
        told = path[-1].repeats and record.status != "completed"
        told |= bool(path[-1].repeat_compensated) and left.may_be_undone(record)
        if _had_effect(k, record) and not told:
            order.refusal = transitions.failure(
                "blocked",
                f"{record.id} was this unsafe call with other arguments, and may have had its "
                "effect: restore the arguments or, if it is meant to be a new call, use a new key",
            )
    return None


def resend_signals(k: "Scheduler", near: Node, record: Record) -> None:
    """Work starts again from its beginning, so it needs again what it had been sent."""
    node, left = k.table.nodes[record.id], _inheritance_of(k, near)
    old = left.earlier.get(record.retry_of or "")
    if old and not node.record.stopping and not _is_undone(left, node.root, old):
        for queued in k.store.signals_to(old.id):
            k.mail.queue(node, queued.name, Raw(queued.value.encode()), queued.key)


def _inheritance_of(k: "Scheduler", node: Node) -> Inheritance:
    """One for a whole tree, kept on its root while that is in memory."""
    keeper = k.table.nodes.get(node.root.id, node)
    if keeper.inheritance is None:
        keeper.inheritance = Inheritance(k, node.root.retry_of)
        for record in [node.root, *_below(k, node.root.id)]:
            keeper.inheritance.take(record.retry_of, record.id)
    return keeper.inheritance


def _below(k: "Scheduler", root: str) -> list[Record]:
    found = {record.id: record for record in k.store.below(root)}
    found |= {id: node.record for id, node in k.table.nodes.items() if id.startswith(root + "/")}
    return sorted(found.values(), key=lambda record: record.seq)


def _fingerprint(json: Raw) -> int:
    """The same for equal values, in whichever order their dicts and sets were written."""
    return hash(bytes(sorted(bytes(json))))


def _above(id: str) -> Iterator[str]:
    while id := id.rpartition("/")[0]:
        yield id


def _is_undone(left: Inheritance, root: Record, old: Record) -> bool:
    return root.repeat_compensated is not False and left.may_be_undone(old)


def _is_unsafe(k: "Scheduler", record: Record) -> bool:
    definition = k.registry.definitions.get(record.name)
    return record.has_code and (definition is None or definition.replay == "unsafe")


def _is_in_doubt(k: "Scheduler", record: Record) -> bool:
    """Whether unsafe work began, and its body neither gave a stored result nor raised."""
    ending = record.ending
    if record.began_ms is None or ending is None or ending.status == "completed":
        return False
    if (ending.status, ending.code) == ("failed", "interrupted"):
        return True  # It was unsafe then, whatever it is now.
    return _is_unsafe(k, record) and (record.in_doubt or ending.code != "error")


def _had_effect(k: "Scheduler", record: Record) -> bool:
    return _is_in_doubt(k, record) or (record.status == "completed" and _is_unsafe(k, record))
