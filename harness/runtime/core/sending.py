"""Sends a signal, for a host or for running code, with the start or the reply that goes with it."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from harness.define.context import Delivery
from harness.define.errors import BadValue, HarnessError, KeyConflict
from harness.define.handle import Handle, Host
from harness.define.outcome import Failed, Outcome
from harness.define.policies import Bounds
from harness.define.signals import Signal
from harness.define.values import codec_of
from harness.rules import keys
from harness.rules.orders import Order
from harness.runtime.core.mail import Mail
from harness.runtime.core.starter import Starter
from harness.runtime.core.table import Table


class Message(Struct, frozen=True):
    """A signal as it is stored, and its escaped key. It is `checked` if its class made the JSON."""

    name: str
    value: Raw
    key: str | None = None
    checked: bool = True
    sent_ms: int | None = None  # When a client sent it.


class Recipient(Struct, frozen=True):
    """Work that is started under the signal's id if that is free. `start` does it, or raises."""

    name: str
    start: Callable[[str], object]


def message_of(signal: object, key: str | None, bounds: Bounds, host: Host | None) -> Message:
    """A signal and its key, checked."""
    if not isinstance(signal, Signal):
        raise BadValue(f"a signal is an instance of a subclass of Signal, not {signal!r:.100}")
    value = codec_of(type(signal)).dump(signal, bounds.value_bytes_max, host)
    key = None if key is None else keys.checked(key, "a key", bounds.key_chars_max)
    return Message(type(signal).__name__, value, key)


class Sending:
    """All is checked before anything is stored."""

    def __init__(
        self,
        table: Table,
        mail: Mail,
        starter: Starter,
        bounds: Bounds,
        host: Host,
        now_ms: Callable[[], int],
    ) -> None:
        self._table, self._mail, self._now_ms = table, mail, now_ms
        self._starter, self._bounds, self._host = starter, bounds, host

    def send(
        self, target: str | Handle[Any], message: Message, recipient: Recipient | None = None
    ) -> Delivery:
        """Queue a signal."""
        return self._send(target, message, recipient, wants_reply=False)[0]

    def request(
        self, target: str | Handle[Any], message: Message, recipient: Recipient | None = None
    ) -> Handle[Any]:
        """Queue a signal, and give the record that will hold its reply."""
        message = replace(message, key=message.key or keys.random_key())
        delivery, task = self._send(target, message, recipient, wants_reply=True)
        id = keys.request_id(task, message.key or "")
        if delivery == "not_found":
            raise HarnessError(f"{target} is not in this journal, so it can't reply")
        if delivery == "closed":
            why = "it has ended, so it can't reply"
            raise Failed(Outcome("failed", code="error", message=why, id=task))
        earlier = self._table.record(id)
        if earlier is None or (earlier.name, earlier.input) != (message.name, message.value):
            raise KeyConflict(f"{task} was sent another signal with this key: use a new key")
        return Handle(id, self._host)

    def _send(
        self,
        target: str | Handle[Any],
        message: Message,
        recipient: Recipient | None,
        wants_reply: bool,
    ) -> tuple[Delivery, str]:
        record = self._table.resolve(target)
        if record is None and recipient is not None and isinstance(target, str):
            id = keys.checked(target, "an id", self._bounds.key_chars_max)
            self._check(id, recipient.name, message, wants_reply)
            recipient.start(id)
            record = self._table.record(id)
        delivery = self._mail.foresee(record, message.name, message.key)
        if record is None or delivery not in ("delivered", "unexpected", "kept"):
            return delivery, record.id if record else ""
        self._check(record.id, record.name, message, wants_reply and delivery == "unexpected")
        if wants_reply and record.stopping:
            return "closed", record.id
        sent_ms = self._now_ms() if message.sent_ms is None else message.sent_ms
        signal = message.name, message.value, message.key, sent_ms
        if record.ended_ms is not None:
            self._mail.keep(record, *signal)
            return delivery, record.id
        node = self._table.node_of(record)
        if wants_reply:
            order = Order("request", message.name, message.value)
            self._starter.child(node, keys.request_id(record.id, message.key or ""), order, "body")
        self._mail.queue(node, *signal, delivery != "unexpected")
        return delivery, record.id

    def _check(self, id: str, work: str, message: Message, must_be_taken: bool) -> None:
        if not message.checked:
            self._mail.check(id, work, message.name, message.value)
        if must_be_taken and not self._mail.is_expected(work, message.name):
            raise BadValue(
                f"{work} never receives {message.name}, so no reply would come: annotate a phase "
                "with it, or call `ctx.receive` in the task's own code"
            )
