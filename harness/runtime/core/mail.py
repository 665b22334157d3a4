"""Signals: queued for each task, and each consumed once."""

import functools
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import takewhile

from msgspec import Raw
from msgspec.structs import replace

from harness.define.context import Delivery
from harness.define.errors import BadValue
from harness.define.handle import Host
from harness.define.registry import Registry
from harness.define.signals import Family
from harness.define.task import TaskDefinition
from harness.define.values import codec_of
from harness.journal import Store
from harness.rules import keys, retries, transitions, waits
from harness.rules.forgetting import PRUNED_VALUE
from harness.rules.records import UNEXPECTED, Queued, Record, Wait
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.node import Node
from harness.runtime.core.table import Table
from harness.runtime.io.writer import Writer

_PUT_BACK = "@back."  # The start of the key of a signal that is queued for the second time.
_IN_HAND = "@in-hand."  # And of one that is shown to a person, while its task's record has it too.


class Unreadable(Exception):
    """The next signal doesn't fit today's code. It stays queued, and its task is blocked."""


class Mail:
    """Every pending signal to unfinished work is in memory."""

    def __init__(
        self,
        store: Store,
        writer: Writer,
        table: Table,
        agenda: Agenda,
        registry: Registry,
        host: Host,
    ) -> None:
        self._store, self._writer, self._table, self._agenda = store, writer, table, agenda
        self._registry, self._host = registry, host
        # Both are by task, and then by the signal's name.
        self._queues: dict[str, dict[str, deque[Queued]]] = {}
        self._listeners: dict[str, dict[str, OrderedDict[Node, None]]] = {}
        self._unsaved_keys: set[tuple[str, str]] = set()
        self._unsaved: dict[int, Queued] = {}  # Kept or discarded, for work that has ended.
        self._unreadable: dict[str, Queued] = {}

    def restore(self, signals: Iterable[Queued]) -> None:
        """Take in stored signals that were never delivered."""
        for queued in signals:
            self._queues.setdefault(queued.task, {}).setdefault(queued.name, deque()).append(queued)

    def restore_for(self, id: str, *, starts_over: bool) -> None:
        """Take in what was left for reopened work and, if it starts over, what it had received."""
        for queued in self._sent_to(id):
            if (queued.key or "").startswith((_IN_HAND, _PUT_BACK) if starts_over else _IN_HAND):
                self._writer.touch().consumed.append(queued.seq)
            elif queued.pending:
                self.restore([queued])
            elif starts_over and queued.value != PRUNED_VALUE:
                # Its sender won't send it again, and would be told `duplicate`.
                (batch := self._writer.touch()).dropped.append(queued.seq)
                batch.signals.append(again := replace(queued, pending=True, sent_ms=0))
                self.restore([again])

    def _sent_to(self, id: str) -> list[Queued]:
        """The signals of work that has ended, with the changes that aren't durable yet."""
        found = {each.seq: each for each in self._store.signals_to(id)}
        found |= {seq: each for seq, each in self._unsaved.items() if each.task == id}
        return [*found.values()]

    def _note_unsaved(self, queued: Queued) -> None:
        def forget() -> None:
            if self._unsaved.get(queued.seq) is queued:
                del self._unsaved[queued.seq]

        self._unsaved[queued.seq] = queued
        self._writer.after(forget)

    def foresee(self, record: Record | None, name: str, key: str | None) -> Delivery:
        """What sending a signal would answer."""
        if record is None or not record.has_code:
            return "not_found"
        id = record.id
        if key is not None and ((id, key) in self._unsaved_keys or self._store.signalled(id, key)):
            return "duplicate"
        if record.ended_ms is not None or (record.stopping and not record.handler):
            return "kept" if retries.awaits_retry(record) else "closed"
        awaited = name in self._listeners.get(id, ()) or (
            record.wait and name in record.wait.signals
        )
        return "delivered" if awaited or self.is_expected(record.name, name) else "unexpected"

    def is_expected(self, work: str, signal: str) -> bool:
        """Whether the code of this name could take a signal, as far as can be told."""
        definition = self._registry.definitions.get(work)
        hooked = self._registry.before_hooks or self._registry.after_hooks
        if definition is None or (hooked and definition.kind == "tool"):
            return True
        return definition.expects(signal)

    def queue(
        self,
        node: Node,
        name: str,
        value: Raw,
        key: str | None,
        sent_ms: int,
        expected: bool = True,
    ) -> None:
        """Store a signal, and hand it over if its task is waiting for it."""
        detail = name if expected else name + UNEXPECTED
        self._table.save(node, transitions.note(node.record), "signal", detail)
        self.restore([self._store_signal(node.record.id, name, value, key, sent_ms)])
        self._agenda.advance(node)
        self._offer(node.record.id)

    def put_back(self, node: Node, name: str, value: Raw) -> None:
        """Queue a signal again that was consumed, and that no code has seen."""
        self.queue(node, name, value, f"{_PUT_BACK}{self._writer.seq}", 0)

    def undo_put_backs(self, node: Node, since_seq: int) -> None:
        """Use up those that were put back after this, since their waits will have them again."""
        for queued in [*self.since(node.record.id, since_seq)]:
            if (queued.key or "").startswith(_PUT_BACK):
                self.consume(node, queued)

    def keep(self, ended: Record, name: str, value: Raw, key: str | None, sent_ms: int) -> None:
        """Store a signal for the retry of work that has failed."""
        # Outside its history, whose last event says where its end stands among the others.
        self._writer.event(ended.id, "signal", name, 0)
        self._note_unsaved(self._store_signal(ended.id, name, value, key, sent_ms))

    def _store_signal(
        self, id: str, name: str, value: Raw, key: str | None, sent_ms: int
    ) -> Queued:
        writer = self._writer
        queued = Queued(writer.seq, id, name, key, bytes(value).decode(), True, sent_ms)
        writer.batch.signals.append(queued)
        if key is not None:
            self._unsaved_keys.add((id, key))
            writer.after(functools.partial(self._unsaved_keys.discard, (id, key)))
        return queued

    def check(self, id: str, work: str, name: str, value: Raw) -> None:
        """Refuse a signal that came as bare JSON and doesn't fit what its task declares."""
        definition = self._registry.definitions.get(work)
        phases = definition.phases.values() if isinstance(definition, TaskDefinition) else ()
        listener = next(iter(self._listeners.get(id, {}).get(name, ())), None)
        for family in (*(phase.takes() for phase in phases), listener and listener.takes):
            if family and name in family:
                codec_of(family[name]).decode_whole(value, self._host)

    def listen(self, wait: Node, family: Family) -> None:
        """Have a keyed wait advanced when its turn for one of these signals has come."""
        wait.takes, by_name = family, self._listeners.setdefault(wait.record.parent or "", {})
        for name in family:
            by_name.setdefault(name, OrderedDict())[wait] = None

    def stop_listening(self, wait: Node) -> None:
        """No code waits on it any more, so it mustn't use up a signal."""
        family, wait.takes, id = wait.takes, None, wait.record.parent or ""
        if family:
            by_name = self._listeners[id]
            for name in family:
                del by_name[name][wait]
                if not by_name[name]:
                    del by_name[name]
            if not by_name:
                del self._listeners[id]
            self._offer(id)

    def _offer(self, id: str) -> None:
        if listeners := self._listeners.get(id):
            names = [name for name in self._queues.get(id, ()) if name in listeners]
            for wait in [next(iter(listeners[name])) for name in names]:
                self._agenda.advance(wait)

    def has(self, id: str, names: Iterable[str]) -> bool:
        """Whether any such signal is queued."""
        return any(name in self._queues.get(id, ()) for name in names)

    def since(self, id: str, seq: int) -> Iterator[Queued]:
        """A task's queued signals that came after `seq`."""
        for queue in self._queues.get(id, {}).values():
            yield from takewhile(lambda queued: queued.seq > seq, reversed(queue))

    def peek(self, node: Node, family: Family, wait: Wait, now_ms: int) -> Queued | None:
        """A task's oldest signal among these, unless it is late. Raises `Unreadable`."""
        queues = self._queues.get(node.record.id, {})
        heads = [queue[0] for name, queue in queues.items() if name in family]
        in_time = (each for each in heads if not waits.is_late(each, wait, now_ms))
        if (queued := min(in_time, key=lambda each: each.seq, default=None)) is None:
            return None
        try:
            codec_of(family[queued.name]).decode_whole(queued.value.encode(), self._host)
        except BadValue as error:
            self._unreadable[queued.task] = queued
            remedy = "install code that can, or `discard` it"
            self._table.block(node, "signal", f"it can't read the signal {error}: {remedy}")
            raise Unreadable from None
        return queued

    def consume(self, node: Node, queued: Queued) -> None:
        """Use up the signal that `peek` gave."""
        queues = self._queues[queued.task]
        queues[queued.name].remove(queued)
        if not queues[queued.name]:
            del queues[queued.name]
        if not queues:
            del self._queues[queued.task]
        self._writer.touch().consumed.append(queued.seq)
        if self._unreadable.get(queued.task, queued) is queued:
            self._unreadable.pop(queued.task, None)
            self._table.unblock(node, "signal")

    def discard(self, node: Node) -> bool:
        """Drop the signal that blocks some work, if one does."""
        if (queued := self._unreadable.get(node.record.id)) is None:
            return False
        self.consume(node, queued)
        self._table.save(node, transitions.note(node.record), "rejected", queued.name)
        self._agenda.advance(node)
        for listeners in list(self._listeners.get(queued.task, {}).values()):
            self._agenda.advance(next(iter(listeners), node))
        return True

    def discard_unread(self, ended: Record) -> bool:
        """Drop the signals that some work has ended without, if there are any."""
        read = {seq for batch in self._writer.unsaved for seq in batch.consumed}
        unread = [each for each in self._sent_to(ended.id) if each.pending and each.seq not in read]
        for queued in unread:
            batch = self._writer.touch()
            if queued.seq in self._unsaved:  # A commit deletes before it inserts.
                batch.signals = [each for each in batch.signals if each.seq != queued.seq]
            # Only its key stays, or work that starts over would take it for one that it had read.
            batch.dropped.append(queued.seq)
            batch.signals.append(blank := replace(queued, value=PRUNED_VALUE, pending=False))
            self._note_unsaved(blank)
        return bool(unread)

    def forget(self, record: Record) -> None:
        """Let go of work that has ended. Its signals stay stored, for a retry or for a person."""
        if record.delivered and record.has_code and record.status != "completed":
            self._show_in_hand(record, record.delivered)
        if self._queues and (queues := self._queues.pop(record.id, None)):
            self._unreadable.pop(record.id, None)
            if record.status == "completed":  # The sender of a request has been told.
                self._writer.touch().consumed += [
                    each.seq
                    for queue in queues.values()
                    for each in queue
                    if each.key and self._table.record(keys.request_id(record.id, each.key))
                ]

    def _show_in_hand(self, ended: Record, name: str) -> None:
        """Leave a signal for a person, if the phase that was given it has been called off."""
        if not retries.awaits_retry(ended):
            key = f"{_IN_HAND}{self._writer.seq}.{ended.delivered_key or ''}"
            self.keep(ended, name, ended.delivery, key, 0)
