"""Checks what a caller gives, and makes commands of it."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from harness.define.definition import Definition
from harness.define.errors import BadValue
from harness.define.handle import Handle, Host
from harness.define.outcome import Failed, Outcome
from harness.define.policies import Bounds
from harness.define.signals import Signal
from harness.define.task import Task, definition_of
from harness.define.tool import Call, Work
from harness.define.values import codec_of
from harness.rules import commands, keys, orders, partitions
from harness.runtime.code.origins import origin_of

Target = str | Handle[Any]
_NO_TERMS = orders.Terms()


def new_uid() -> str:
    """A new `uid` or id. The time comes first, so that new ones land on one page of an index."""
    return f"{now_ms():011x}{secrets.randbits(84):021x}"


def now_ms() -> int:
    """The time by this machine's clock."""
    return round(time.time() * 1000)


def own_definition(work: object) -> Definition | None:
    """The code that made a description of work. `Call(name, args)` has none."""
    return definition_of(work) if isinstance(work, Task) else getattr(work, "tool", None)


class Packing:
    """What can be refused without the runner is refused here, before anything is stored."""

    def __init__(self, bounds: Bounds, host: Host, *, on_server: bool) -> None:
        self._bounds, self._host, self._on_server = bounds, host, on_server

    def text(self, text: str, what: str = "an id") -> str:
        """An id, a key or a name, as it was given."""
        keys.checked(text, what, self._bounds.key_chars_max)
        self.value(text)
        return text

    def id(self, target: Target) -> str:
        """The id of work that may exist. A stored one can be longer than any that is given."""
        if isinstance(target, Handle):
            return target.id
        keys.checked(target, "an id", self._bounds.value_bytes_max)
        self.value(target)
        return target

    def about(self, target: Target) -> dict[str, Any]:
        """The fields of a new command about some work."""
        return {"uid": new_uid(), "id": self.id(target), "exact": isinstance(target, Handle)}

    def value(self, value: Any, annotation: Any = Any) -> Raw:
        """A value's JSON."""
        return codec_of(annotation).dump(value, self._bounds.value_bytes_max, self._host)

    def start(
        self,
        work: Work[Any],
        id: str | None,
        metadata: Mapping[str, Any] | None,
        terms: orders.Terms = _NO_TERMS,
    ) -> commands.Start:
        """The command that starts work. Without an `id`, it gets one."""
        bytes_max, own, sent_ms = self._bounds.value_bytes_max, own_definition(work), now_ms()
        id = self._new_id(work) if id is None else self.text(id)
        if own is None and isinstance(work, Call):
            name, version = self.text(work.name, "the name of work"), 0
            try:
                input = self.value(dict(work.args))
            except BadValue as error:
                refusal = Outcome[Any]("failed", None, "invalid_arguments", str(error), id=id)
                raise Failed(refusal) from None
        else:
            order = orders.describe(work, {own.name: own} if own else {}, bytes_max, self._host)
            orders.check_startable(order, id)
            name, version, input = order.name, order.version, order.input
        meta = orders.pack_metadata(metadata, bytes_max)
        when = terms.timeout_ms, sent_ms, terms.priority, terms.at_ms
        uid = partitions.tagged(new_uid(), keys.escape(id)) if self._on_server else new_uid()
        return commands.Start(
            uid, id, name, input, meta, version, *when, *origin_of(id, name, input)
        )

    def _new_id(self, work: object) -> str:
        """On a server, whose journals can be divided, a run has its conversation's key."""
        fields = work.args if isinstance(work, Call) else {}
        conversation = getattr(work, "conversation", None) or fields.get("conversation")
        if self._on_server and isinstance(conversation, str):
            id = f"{conversation.partition('#')[0]}#{new_uid()}"
            if len(id) <= self._bounds.key_chars_max:
                return id
        return new_uid()

    def send(
        self,
        target: Target,
        signal: Signal | str,
        fields: Any,
        key: str | None,
        start: Work[Any] | None,
        metadata: Mapping[str, Any] | None,
    ) -> commands.Send:
        """The command that sends a signal, or one given by the name of its class and its fields."""
        if isinstance(signal, Signal):
            if fields is not None:
                raise BadValue("`fields` go with the name of a signal: an instance has its own")
            name, value = type(signal).__name__, self.value(signal, type(signal))
        elif not isinstance(signal, str):
            raise BadValue(f"a signal is an instance of a subclass of Signal, not {signal!r:.100}")
        else:
            name = self.text(signal, "the name of a signal")
            value = self.value({} if fields is None else fields)
        command = commands.Send(
            **self.about(target),
            signal=name,
            value=value,
            key=None if key is None else self.text(key, "a key"),
            checked=isinstance(signal, Signal),
            sent_ms=now_ms(),
        )
        if start is None or command.exact:
            return command
        return msgspec.structs.replace(command, start=self.start(start, command.id, metadata))
