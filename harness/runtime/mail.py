"""What comes to waiting work from outside: signals and answers."""

import functools
from collections import deque
from typing import TYPE_CHECKING, Any, Literal

import attrs
import msgspec
from msgspec import Raw
from msgspec.structs import replace

from harness.define.errors import BadValue
from harness.define.task import TaskDefinition
from harness.define.values import Codec, codec_of
from harness.rules.records import NULL, Asked, Ending, Queued, Record
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

Delivery = Literal["delivered", "duplicate", "closed", "not_found"]
Answered = Literal["answered", "duplicate", "expired", "cancelled", "not_found"]
_SCALARS = {"boolean": bool, "string": str, "integer": int, "number": float}


@attrs.frozen
class Question:
    """An open question. `schema` is the JSON Schema of its answer."""

    id: str
    asker: str
    prompt: str
    schema: dict[str, Any]
    secret: bool
    asked_ms: int
    until_ms: int | None


def question_of(record: Record) -> Question:
    """The question that a record of that kind holds."""
    asked = msgspec.json.decode(record.input, type=Asked)
    facts = asked.prompt, asked.schema, asked.secret, record.created_ms, record.due_ms
    return Question(record.id, record.parent or "", *facts)


class Mail:
    """Every pending signal is in memory, and so is every open question."""

    def __init__(self, k: "Scheduler") -> None:
        self._k = k
        self._queues: dict[str, dict[str, deque[Queued]]] = {}  # By task, and then by name.
        self._unsaved_keys: set[tuple[str, str]] = set()
        self.questions: dict[str, Node] = {}

    def restore(self) -> None:
        """Read the signals that no earlier runner delivered."""
        for queued in self._k.store.signals():
            self._enqueue(queued)

    def _enqueue(self, queued: Queued) -> None:
        self._queues.setdefault(queued.task, {}).setdefault(queued.name, deque()).append(queued)

    def send(self, record: Record | None, name: str, value: Raw, key: str | None) -> Delivery:
        """Queue a signal, and hand it over if its task is waiting for it."""
        k = self._k
        if record is None or not record.has_code:
            return "not_found"
        id = record.id
        if key is not None and ((id, key) in self._unsaved_keys or k.store.signalled(id, key)):
            return "duplicate"
        if record.ended_ms is not None or (record.stopping and not record.handler):
            return "closed"
        node = k.table.node_of(record)
        self.queue(node, name, value, key)
        k.advance(node)
        for receiver in list(node.receivers or ()):
            k.advance(receiver)
        return "delivered"

    def queue(self, node: Node, name: str, value: Raw, key: str | None) -> None:
        """Store a signal."""
        k, id = self._k, node.record.id
        k.table.save(node, replace(node.record), "signal", name)
        queued = Queued(k.writer.seq, id, name, key, bytes(value).decode())
        k.writer.batch.signals.append(queued)
        self._enqueue(queued)
        if key is not None:
            self._unsaved_keys.add((id, key))
            k.writer.after(functools.partial(self._unsaved_keys.discard, (id, key)))

    def check_signal(self, record: Record | None, name: str, value: Raw) -> None:
        """Refuse a signal that came as JSON and doesn't fit, if its task's code declares it."""
        definition = self._k.registry.definitions.get(record.name) if record else None
        for phase in definition.phases.values() if isinstance(definition, TaskDefinition) else ():
            if name in phase.signals:
                phase.signals[name].decode(value, self._k.waits)

    def has(self, id: str, name: str) -> bool:
        """Whether such a signal is queued."""
        return name in self._queues.get(id, ())

    def take(self, node: Node, name: str, codec: Codec) -> Raw | None:
        """Consume a task's oldest signal of this name. One that doesn't fit is dropped, noted."""
        queues = self._queues.get(node.record.id, {})
        while name in queues:
            queued = queues[name].popleft()
            if not queues[name]:
                del queues[name]
            if not queues:
                del self._queues[node.record.id]
            self._k.writer.touch().consumed.append(queued.seq)
            try:
                codec.decode(value := Raw(queued.value.encode()), self._k.waits)
            except BadValue as error:
                self._k.table.save(node, replace(node.record), "rejected", str(error))
            else:
                return value
        return None

    def forget(self, id: str) -> None:
        """Drop what is kept for work that has ended."""
        self.questions.pop(id, None)
        for queue in self._queues.pop(id, {}).values():
            self._k.writer.touch().consumed += [queued.seq for queued in queue]

    def show(self, node: Node) -> None:
        """List a question, which is durable, unless it has ended."""
        if node.record.ended_ms is None:
            self.questions[node.record.id] = node

    def answer(self, record: Record | None, value: Any, *, stored: bool = False) -> Answered:
        """End a question. `stored` says that the answer came through a file."""
        if record is None or record.kind != "question":
            return "not_found"
        if record.ending is not None and record.ending.status == "completed":
            return "duplicate"
        if record.stopping:
            timed_out = record.ending is not None and record.ending.code == "timeout"
            return "expired" if timed_out or record.abort_reason == "restart" else "cancelled"
        k, question = self._k, question_of(record)
        node = k.table.node_of(record)
        # An asker that is not back yet can't say its type. It asks again if the answer is wrong.
        codec = node.codec or codec_of(_SCALARS.get(str(question.schema.get("type")), Any))
        if codec.annotation is Any:
            codec = codec_of(type(value))
        try:
            data, _ = codec.pack(codec.convert(value, k.waits), k.bounds.value_bytes_max, k.waits)
        except BadValue:
            if question.secret:  # The error might quote it.
                raise BadValue(f"the answer doesn't fit the schema of {record.id}") from None
            raise
        if question.secret and node.owner is not None:
            if stored:
                raise BadValue(f"{record.id} asks for a secret: answer it with `h.answer`")
            node.owner.secrets = (node.owner.secrets or {}) | {record.id: data}
        k.conclude(node, Ending("completed", NULL if question.secret else data))
        k.advance(node)
        return "answered"
