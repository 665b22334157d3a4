"""Open questions, and their answers."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec import Raw

from harness.define.errors import BadValue
from harness.define.handle import Host
from harness.define.policies import Bounds
from harness.define.questions import Approval, Question
from harness.define.registry import Registry
from harness.define.tool import Call
from harness.define.values import codec_of
from harness.rules import keys, loading, waits
from harness.rules.records import NULL, Ending, Record
from harness.runtime.core.endings import Endings
from harness.runtime.core.node import Node
from harness.runtime.core.table import Table
from harness.runtime.io.writer import Writer

log = logging.getLogger("harness")
Answered = Literal["answered", "duplicate", "expired", "cancelled", "not_found"]
_SCALARS = {"boolean": bool, "string": str, "integer": int, "number": float}


class Questions:
    """Every open question is in memory. `harness` gives what the hooks on questions are passed."""

    def __init__(
        self,
        table: Table,
        writer: Writer,
        endings: Endings,
        registry: Registry,
        bounds: Bounds,
        host: Host,
        harness: Callable[[], Any],
    ) -> None:
        self._table, self._writer, self._endings, self._registry = table, writer, endings, registry
        self._bounds, self._host, self._harness = bounds, host, harness
        self.open: dict[str, Node] = {}

    def asked(self, node: Node) -> None:
        """Take in a new question, which is listed once it is durable."""
        self._writer.after(functools.partial(self.show, node))
        self._tell_hooks(node.record)

    def show(self, node: Node) -> None:
        """List a question, unless it has ended."""
        if node.record.ended_ms is None:
            self.open[node.record.id] = node

    def ended(self, record: Record) -> None:
        """Take a question off the list."""
        self.open.pop(record.id, None)
        self._tell_hooks(record)

    def _tell_hooks(self, record: Record) -> None:
        for hook in dict.fromkeys(self._registry.question_hooks + Registry.common_question_hooks):
            try:
                ending, question = record.ending, loading.question_of(record)
                outcome = (
                    loading.outcome_of(record, ending, codec_of(Any), None) if ending else None
                )
                for stream, entry in hook(self._harness(), question, outcome):
                    keys.check_stream(stream, self._bounds.key_chars_max)
                    data = codec_of(type(entry)).dump(entry, self._bounds.value_bytes_max)
                    self._writer.entry(stream, bytes(data).decode(), record.id)
            except Exception:
                log.exception("a hook on the question %s failed", record.id)

    def answer(self, record: Record | None, value: Any, *, stored: bool, sent_ms: int) -> Answered:
        """End a question. `stored` says that the answer came through a file."""
        if record is None or record.kind != "question":
            return "not_found"
        if record.ending is not None and record.ending.status == "completed":
            return "duplicate"
        if record.stopping:
            timed_out = record.ending is not None and record.ending.code == "timeout"
            return "expired" if timed_out or record.abort_reason == "restart" else "cancelled"
        if waits.ran_out_before(record.wait, sent_ms):
            return "expired"
        question, node = loading.question_of(record), self._table.node_of(record)
        if question.secret and stored:
            raise BadValue(f"{record.id} asks for a secret: answer it with `h.answer`")
        try:
            data = self._packed(node, question, value)
        except BadValue:
            if question.secret:  # The error might quote it.
                raise BadValue(f"the answer doesn't fit the schema of {record.id}") from None
            raise
        if question.secret and node.owner is not None:
            node.owner.secrets = (node.owner.secrets or {}) | {record.id: data}
        self._endings.end(node, Ending("completed", NULL if question.secret else data))
        return "answered"

    def _packed(self, node: Node, question: Question, value: Any) -> Raw:
        if question.tool is not None and isinstance(value, Approval | dict):
            codec = codec_of(Approval)
            value = codec.convert(msgspec.to_builtins(value) if type(value) is Approval else value)
            tool = node.owner.definition if node.owner else None
            if value.arguments and tool and tool.name == question.tool:
                edited: Call[Any] = Call(tool.name, (question.arguments or {}) | value.arguments)
                tool.pack_call(edited, self._bounds.value_bytes_max, self._host)
        else:
            # An asker that is not back yet can't say its type. It asks again if need be.
            declared = None if question.tool else node.answer
            codec = declared or codec_of(_SCALARS.get(str(question.schema.get("type")), Any))
            if codec.annotation is Any:
                codec = codec_of(type(value))
            value = codec.convert(value, self._host)
        return codec.dump(value, self._bounds.value_bytes_max, self._host)
