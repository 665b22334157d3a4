"""Commands to a journal from another process, whether or not its runner is up."""

import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

import attrs
import msgspec

from harness.define import errors
from harness.define.definition import Definition
from harness.define.errors import BadValue, HarnessError
from harness.define.outcome import Outcome
from harness.define.policies import Bounds, Duration, seconds_of
from harness.define.signals import Signal
from harness.define.task import Task, definition_of
from harness.define.tool import Call, Work
from harness.define.values import codec_of
from harness.journal import Inbox, Location, Reader, Record, open_inbox, open_reader
from harness.journal.locations import backend_of, path_of
from harness.journal.sqlite_file import check_place
from harness.rules import commands, keys, loading
from harness.rules.orders import describe

if TYPE_CHECKING:
    from harness.agent import Agent

T = TypeVar("T")
_POLL_SECONDS_MAX = 0.02


@attrs.frozen
class Receipt:
    """A command that is durable. A runner applies it once, now or when one next starts."""

    _client: "Client" = attrs.field(repr=False)
    _uid: str
    _reply: commands.Reply | None = None

    def reply(self, timeout: Duration | None = None) -> Any:
        """Wait for the runner's reply, and raise its error if it refused the command."""

        def stored(reader: Reader) -> commands.Reply | None:
            entries = reader.latest(stream=commands.reply_stream(self._uid))
            return msgspec.json.decode(entries[0].detail, type=commands.Reply) if entries else None

        reply = self._reply or self._client._wait(stored, timeout, "no runner has replied")
        if reply.error is not None:
            raise getattr(errors, reply.error, HarnessError)(reply.result)
        return reply.result


@attrs.frozen
class Started(Receipt, Generic[T]):
    """The receipt for work that is to be started."""

    id: str = attrs.field(kw_only=True)
    _definition: Definition | None = attrs.field(kw_only=True, default=None)

    def outcome(self, timeout: Duration | None = None) -> Outcome[T]:
        """Wait for the work to end. A `TimeoutError` only stops the waiting."""
        began = time.monotonic()
        id = self.reply(timeout)
        if timeout is not None:
            timeout = max(0, seconds_of(timeout, "`timeout`") - (time.monotonic() - began))

        def started(reader: Reader) -> Record:
            if (record := reader.record(id)) is None:
                raise HarnessError(f"{id} has ended, and has been pruned since")
            return record

        return self._client._outcome(id, started, self._definition, timeout)

    def result(self, timeout: Duration | None = None) -> T:
        """Wait for the work's value, and raise `Failed` if it ends without one."""
        return self.outcome(timeout).unwrap()


class Client:
    """What `connect` gives. Threads can share one, and it can be made before a fork.

    Each command returns once it is durable. Only a `Receipt` or a result waits for a runner.
    """

    def __init__(self, location: Location, bounds: Bounds) -> None:
        self._path = None if backend_of(location) else path_of(location)
        self._location = self._path or location
        self._bounds = bounds
        self._inbox: Inbox | None = None
        self._reader: Reader | None = None
        self._lock = threading.RLock()
        if self._path is not None:
            check_place(self._path)
            self._read(lambda reader: True)  # Refuses somebody else's file.
        _clients.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the journal. A later command opens it again."""
        with self._lock:
            for opened in (self._inbox, self._reader):
                if opened is not None:
                    opened.close()
            self._inbox = self._reader = None

    def start(
        self, work: Work[T], *, id: str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Started[T]:
        """Start work, or find the work that has this id. `Call(name, args)` needs no code here."""
        id = uuid.uuid4().hex if id is None else self._checked(id)
        name, definition, input = self._describe(work)
        meta = self._pack(dict(metadata) if metadata else None)
        uid = self._put(
            commands.Start, id, name, input, meta, definition.version if definition else 0
        )
        return Started(self, uid, id=id, definition=definition)

    def call(
        self,
        work: Work[T],
        *,
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        timeout: Duration | None = None,
    ) -> T:
        """Start work and wait for its result. A `TimeoutError` only stops the waiting."""
        return self.start(work, id=id, metadata=metadata).result(timeout)

    def submit(
        self,
        conversation: str,
        agent: "Agent[T] | str",
        prompt: Any,
        *,
        when_busy: Literal["queue", "steer", "reject"] = "queue",
        id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Started[T]:
        """Give a conversation input. `agent` is an `Agent`, or its name if the prompt is text."""
        from harness.agent import describe_submission  # Slow to import, and seldom needed.

        work, id = describe_submission(conversation, agent, prompt, when_busy=when_busy, id=id)
        return self.start(work, id=id, metadata=metadata)

    def outcome(self, id: str, timeout: Duration | None = None) -> Outcome[Any]:
        """Wait for the work with this id to be started and to end. Its value is plain data."""
        return self._outcome(self._checked(id), lambda reader: reader.resolve(id), None, timeout)

    def result(self, id: str, timeout: Duration | None = None) -> Any:
        """The value of `outcome(id)`, or `Failed`."""
        return self.outcome(id, timeout).unwrap()

    def send(
        self, id: str, signal: Signal | str, fields: Any = None, *, key: str | None = None
    ) -> Receipt:
        """Send a signal, or one given by the name of its class and its `fields`."""
        checked = isinstance(signal, Signal)
        if isinstance(signal, Signal):
            name, value = type(signal).__name__, self._pack(signal, type(signal))
        else:
            name = self._checked(signal, "a signal that isn't a Signal")
            value = self._pack({} if fields is None else fields)
        key = None if key is None else self._checked(key, "a key")
        return Receipt(self, self._put(commands.Send, self._checked(id), name, value, key, checked))

    def answer(self, question_id: str, value: Any) -> Receipt:
        """Answer a question. A secret one is refused, since a command is stored."""
        self._checked(question_id)
        record = self._read(lambda reader: reader.resolve(question_id))
        if record is None or record.kind != "question":
            # Not stored either: it may be a secret, meant for a mistyped id.
            return Receipt(self, "", commands.Reply("not_found"))
        if msgspec.json.decode(record.input).get("secret"):
            raise BadValue(
                f"{record.id} asks for a secret, which must never be stored: answer it with "
                "`h.answer`, in the runner's own process"
            )
        return Receipt(
            self, self._put(commands.Answer, question_id, self._pack(value, type(value)))
        )

    def abort(self, id: str) -> Receipt:
        """Abort work and all that it owns."""
        return Receipt(self, self._put(commands.Abort, self._checked(id)))

    def retry(
        self,
        id: str,
        *,
        repeat_interrupted: bool = False,
        repeat_compensated: bool | None = None,
    ) -> Receipt:
        """Run failed work again, as `Harness.retry` does. The reply is its stored id."""
        told = (
            bool(repeat_interrupted),
            None if repeat_compensated is None else bool(repeat_compensated),
        )
        return Receipt(self, self._put(commands.Retry, self._checked(id), *told))

    def prune(self, older_than: Duration) -> Receipt:
        """Remove old finished work, as `Harness.prune` does. The reply is the count of records."""
        return Receipt(self, self._put(commands.Prune, seconds_of(older_than, "`older_than`")))

    def _checked(self, text: str, what: str = "an id") -> str:
        keys.checked(text, what, self._bounds.key_chars_max)
        self._pack(text)
        return text

    def _pack(self, value: Any, annotation: Any = Any) -> msgspec.Raw:
        return codec_of(annotation).pack(value, self._bounds.value_bytes_max)[0]

    def _describe(self, work: Work[Any]) -> tuple[str, Definition | None, msgspec.Raw]:
        own = definition_of(work) if isinstance(work, Task) else getattr(work, "tool", None)
        if own is None and isinstance(work, Call):
            return self._checked(work.name, "the name of work"), None, self._pack(dict(work.args))
        order = describe(work, {own.name: own} if own else {}, self._bounds.value_bytes_max)
        if order.ending is not None:
            raise BadValue(order.ending.message)
        return order.name, own, order.input

    def _put(self, kind: Callable[..., commands.Command], *fields: Any) -> str:
        command = kind(uuid.uuid4().hex, *fields)
        with self._lock:
            self._inbox = self._inbox or open_inbox(self._location)
            self._inbox.put(commands.encode_command(command))
        return command.uid

    def _read(self, query: Callable[[Reader], T], seconds: float | None = None) -> T | None:
        """Run a query, unless no runner has made the journal yet."""
        with self._lock:
            self._reader = self._reader or open_reader(self._location, missing_ok=True)
            return self._reader.poll(query, seconds)

    def _wait(self, query: Callable[[Reader], T | None], timeout: Duration | None, what: str) -> T:
        began = time.monotonic()
        patience = float("inf") if timeout is None else seconds_of(timeout, "`timeout`")
        while (found := self._read(query, began + patience - time.monotonic())) is None:
            waited = time.monotonic() - began
            if waited >= patience:
                raise TimeoutError(f"{what} yet: nothing is lost, so wait again or start a runner")
            time.sleep(min(0.001 + waited / 10, _POLL_SECONDS_MAX))
        return found

    def _outcome(
        self,
        id: str,
        find: Callable[[Reader], Record | None],
        definition: Definition | None,
        timeout: Duration | None,
    ) -> Outcome[Any]:
        def ended(reader: Reader) -> Outcome[Any] | None:
            record = find(reader)
            if record is None or record.ended_ms is None or record.ending is None:
                return None
            codec = loading.result_codec(record, definition)
            return loading.outcome_of(record, record.ending, codec, None)

        return self._wait(ended, timeout, f"{id} has not ended")


def connect(location: Location, *, bounds: Bounds = Bounds()) -> Client:  # noqa: B008
    """A plain synchronous client of a journal. The journal's runner may start later."""
    return Client(location, bounds)


_clients: weakref.WeakSet[Client] = weakref.WeakSet()
_forking: list[Client] = []


def _before_fork() -> None:
    # A child that inherited a connection would believe that it holds its parent's file locks.
    for client in list(_clients):
        client._lock.acquire()
        _forking.append(client)
        client.close()


def _after_fork() -> None:
    while _forking:
        _forking.pop()._lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
