"""The stored waits of running code, and its messages. `Context` says what each method promises."""

import itertools
from collections.abc import Iterable
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from harness.define.context import Delivery
from harness.define.errors import BadValue, DefinitionError, KeyConflict
from harness.define.handle import Handle
from harness.define.outcome import Failed
from harness.define.policies import Duration, until_ms_of
from harness.define.schema import schema_of
from harness.define.signals import Family, Query, Signal, awaited_classes, family_of, reply_codec
from harness.define.values import Codec, codec_of, storable
from harness.journal import Wanted
from harness.rules import keys, loading, transitions, waits
from harness.rules.commands import Send, Start
from harness.rules.failures import failure
from harness.rules.orders import Order, Terms, check_startable
from harness.rules.records import NULL, SEVERAL, Asked, Ending, Record, Wait
from harness.runtime.code.keyed import Keyed
from harness.runtime.core.sending import Message, Recipient, message_of
from harness.runtime.io.loop import protected

T = TypeVar("T")
Timeout = Duration | datetime | None
_NO_REPLY = failure("error", "the phase that received it ended without a `ctx.reply` to it")


@protected
class WaitingContext(Keyed):
    """The half of a context that waits."""

    in_unsafe_tool = False
    # Each signal with its request, and the queries that are unanswered, by their `id()`.
    _received: dict[int, tuple[Signal, str | None]] | None = None
    _unanswered: set[int] | None = None
    _replies: dict[str, Ending] | None = None

    async def sleep(self, seconds: Duration | datetime, *, key: str | None = None) -> None:
        self._check_durable_wait("sleep")
        wait = Wait(until_ms_of(seconds, self.services.now_ms()))
        await self._wait(Order("sleep", "sleep", NULL, wait=wait), self.key(key))

    async def receive(self, signal: Any, *, timeout: Timeout = None, key: str | None = None) -> Any:
        self._check_durable_wait("receive")
        return await self._race(awaited_classes([signal]), timeout, key)

    async def first(
        self, of: Iterable[Any], *, timeout: Timeout = None, key: str | None = None
    ) -> Any:
        self._check_durable_wait("first")
        return await self._race([*of] if isinstance(of, Iterable) else [], timeout, key)

    async def _race(self, rivals: list[Any], timeout: Timeout, key: str | None) -> Any:
        services = self.services
        classes, fields = waits.rivals(rivals)
        family, name = family_of(classes), " | ".join(fields["signals"]) or "work"
        # With the subclasses, so that a restart can tell that one came in time.
        wait = waits.timed(timeout, services.now_ms(), **fields | {"signals": tuple(family)})
        services.handles.elsewhere.partition.check_wait(self.node.record.id, wait.ids)
        if wait.ids and self.space == "body" and self.node.record.heard != SEVERAL:
            self.check_active()  # It will go on from the losers, however they end.
            services.table.save(self.node, transitions.hear(self.node.record, SEVERAL))
        order = Order("receive", name, NULL, wait=wait)
        record, value = await self._wait(order, self.key(key), family)
        if record.delivered is not None:
            return self.take_signal(family, record, value)
        (id,) = msgspec.json.decode(value)
        winner = next((each for each in rivals if getattr(each, "id", None) == id), None)
        return services.handles.read(services.table.existing(id), winner)

    def take_signal(self, family: Family, record: Record, value: Raw) -> Signal:
        """Read the signal that a record was given, which `reply` then answers."""
        try:
            if (cls := family.get(record.delivered or "")) is None:
                raise BadValue(f"{record.delivered}: it is no longer awaited")
            signal: Signal = codec_of(cls).decode_whole(value, self.services.handles)
        except BadValue as error:
            unfit = KeyConflict(f"{record.id} can't read the signal {error}: restore its type")
            raise self.mismatch(unfit, False) from None
        key, self._received = record.delivered_key, self._received or {}
        request = key and keys.request_id(self.node.record.id, key)
        request = request if request in (self.node.children or ()) else None
        self._received[id(signal)] = signal, request
        if isinstance(signal, Query):
            self._unanswered = self._unanswered or set()
            self._unanswered.add(id(signal))
        if request is not None:
            self._replies = (self._replies or {}) | {request: _NO_REPLY}
        return signal

    def _replied_to(self, to: Signal | None) -> tuple[Signal, str | None]:
        own, received = self.node.record.id, self._received or {}
        chosen = next(reversed(received), 0) if to is None else id(to)
        if chosen not in received:
            what = "no signal to reply to" if to is None else f"no such object as {to!r:.100}"
            raise DefinitionError(f"{own} has received {what}")
        if to is None and self._unanswered and (others := self._unanswered - {chosen}):
            earlier, last = (type(received[each][0]).__name__ for each in (min(others), chosen))
            raise DefinitionError(
                f"{own} has yet to answer a {earlier}, and has received a {last} since: say which "
                "this reply is for, with `to=`"
            )
        return received[chosen]

    def reply(self, value: Any, *, to: Signal | None = None) -> None:
        self.check_active()
        services, (signal, request) = self.services, self._replied_to(to)
        codec = reply_codec(cls := type(signal))
        try:
            codec = codec_of(type(value)) if codec.annotation is Any else codec
            data = codec.dump(value, services.bounds.value_bytes_max, services.handles)
        except BadValue as error:
            raise BadValue(f"the reply to {cls.__name__} doesn't fit {error}") from None
        if self._unanswered:
            self._unanswered.discard(id(signal))
        if request is not None and self._replies is not None:
            self._replies[request] = Ending("completed", data)
            if self.definition.kind == "tool" or self.space != "body":
                self._end_request(request, self._replies.pop(request))

    def commit_replies(self) -> None:
        """Add the replies to the commit that ends a phase."""
        for id, ending in self._replies.items() if self._replies else ():
            self._end_request(id, ending)

    def _end_request(self, id: str, ending: Ending) -> None:
        if (request := self.services.table.live(id)) and not request.record.stopping:
            self.services.endings.end(request, ending)

    async def send(
        self, id: str | Handle[Any], signal: Signal, *, key: str | None = None, start: Any = None
    ) -> Delivery:
        services = self.services
        message = message_of(signal, None, services.bounds, services.handles)
        if not isinstance(id, Handle):
            keys.checked(id, "an id", services.bounds.value_bytes_max)
            services.pack(id)  # It is stored as it was given, so it must be valid text.
        target = {"to": id.id if isinstance(id, Handle) else id, "signal": message.value}
        order = Order("send", message.name, Raw(msgspec.json.encode(target)))

        part, elsewhere = self.key(key), services.handles.elsewhere
        to = await elsewhere.away(id)
        if to is None and services.reads.remote:
            await services.reads.fetch(Wanted.about([id]))

        def deliver() -> None:  # In the commit that stores its key, and so exactly once.
            if (work := None if start is None else services.describe(start)) is not None:
                check_startable(work, None)
            if to is None:
                recipient = None if work is None else self._recipient(work)
                value = services.pack(services.sending.send(id, message, recipient))
            else:
                command = self._command(id, message, work)
                value = elsewhere.post(to, f"{self.node.record.id}/{part}", command)
            order.ending = Ending("completed", value)

        record, _ = await self._ended(self.attach(order, part, None, deliver))
        with elsewhere.asking(self.node):
            return await elsewhere.delivery(record)  # type: ignore[no-any-return]

    def seed(self) -> str:
        """The start of the seed of each root that this code starts."""
        return f"{self.node.record.idempotency_key(self.node.root)}/{self.node.record.visit}/"

    def _recipient(self, order: Order) -> Recipient:
        record, start = self.node.record, self.services.starter.root
        given = self.node.root.metadata, Terms(priority=record.priority), record.vouched
        return Recipient(order.name, lambda id: start(id, order, *given, self.seed() + id))

    def _command(self, to: str | Handle[Any], message: Message, work: Order | None) -> Send:
        """A send, as another partition is asked for it."""
        if isinstance(to, Handle):
            return Send("", to.id, message.name, message.value, checked=True, exact=True)
        record, start = self.node.record, None
        if work is not None:
            seed = self.seed() + keys.checked(to, "an id", self.services.bounds.key_chars_max)
            given = to, work.name, work.input, self.node.root.metadata, work.version
            suspect = record.vouched < self.services.restored_seq()
            start = Start("", *given, priority=record.priority, seed=seed, suspect=suspect)
        return Send("", to, message.name, message.value, checked=True, start=start)

    async def ask(
        self,
        answer: type[T],
        prompt: str,
        *,
        key: str | None = None,
        timeout: Timeout = None,
        secret: bool = False,
    ) -> T:
        self.check_wait(self.services.handles)
        codec, asked = codec_of(answer), Asked(storable(prompt), schema_of(answer), secret)
        return await self.ask_at(self.key(key), codec, asked, timeout)  # type: ignore[no-any-return]

    async def ask_at(self, part: str, codec: Codec, asked: Asked, timeout: Timeout) -> Any:
        """Ask under a key, and then others while its answer is lost, unfit or not for this."""
        services, input = self.services, Raw(msgspec.json.encode(asked))
        codec_of(str).dump(asked.prompt, services.bounds.value_bytes_max)
        for time in itertools.count(1):
            again = part if time == 1 else f"@again.{time}.{part}"
            if self._asked_otherwise(again, asked):
                continue
            wait = None if timeout is None else waits.timed(timeout, services.now_ms())
            order = Order("question", "question", input, wait=wait)
            record, value = await self._wait(order, again, answer=codec)
            if data := (self.node.secrets or {}).get(record.id) if asked.secret else value:
                try:
                    return codec.decode_whole(data, services.handles)
                except BadValue as error:
                    # With the same type, the answer came before its asker was back to check it.
                    if not asked.secret and loading.asked_by(record).schema != asked.schema:
                        why = f"the answer to {record.id} no longer fits {error}: restore its type"
                        raise self.mismatch(KeyConflict(why), False) from None

    def _asked_otherwise(self, part: str, asked: Asked) -> bool:
        """Whether an earlier run asked something else here. If that is open, it is closed."""
        record = self.services.table.record(f"{self.node.record.id}/{part}")
        if record is None or record.kind != "question":
            return False
        if record.owner_visit != self.node.record.visit and self.space == "body":
            return False
        before = loading.asked_by(record)
        if (before.prompt, before.secret) != (asked.prompt, asked.secret):
            self.services.endings.request_abort(record, "leftover")
            return True
        return record.abort_reason == "leftover" and record.redo is None

    async def memo(self, key: str, value: T) -> T:
        services, codec = self.services, codec_of(type(value))
        data = services.pack(value)
        order = Order("memo", "memo", NULL, ending=Ending("completed", data))
        record, stored = await self._ended(self.attach(order, self.prefix + self.named(key)))
        decode = codec.decode if stored == data else codec.decode_whole
        try:
            return decode(stored, services.handles)  # type: ignore[no-any-return]
        except BadValue as error:
            if bytes(stored)[0] == bytes(data)[0] in b"{[":
                raise self.cannot_read(loading.unfit_result(record, error)) from None
            # This run's value is of another type altogether, such as None.
            return msgspec.json.decode(stored)  # type: ignore[no-any-return]

    def _check_durable_wait(self, name: str) -> None:
        if self.in_unsafe_tool:
            raise DefinitionError(
                f"{self.node.record.name} is unsafe, so a restart would end its `ctx.{name}`: "
                "declare it with `replay='safe'`, and move its effect into a tool of its own"
            )
        self.check_wait(self.services.handles)

    async def _wait(
        self, order: Order, part: str, family: Family | None = None, answer: Codec | None = None
    ) -> tuple[Record, Raw]:
        services, handle = self.services, self.attach(order, part)
        node = services.table.nodes.get(handle.id)
        if node is None or node.record.stopping or handle.id in (self.to_lose or ()):
            return await self._ended(handle)
        node.answer = answer
        if not family:
            return await self._ended(handle)
        services.mail.listen(node, family)
        services.agenda.advance(node)
        losses = len(self.node.record.lost)
        try:
            return await self._ended(handle)
        except BaseException:
            if handle.id in dict(self.node.record.lost[losses:]):
                self._put_back(node.record)
            raise
        finally:
            services.mail.stop_listening(node)

    def _put_back(self, loser: Record) -> None:
        """Queue a signal again that came just as its wait lost a race."""
        if loser.delivered is not None and loser.ending is not None:
            self.services.mail.put_back(self.node, loser.delivered, loser.ending.value)

    async def _ended(self, handle: Handle[Any]) -> tuple[Record, Raw]:
        record = await self.services.handles.end_of(handle)
        if record.ending is None or record.ending.code is not None:
            raise Failed(self.services.handles.read(record))
        return record, record.ending.value
