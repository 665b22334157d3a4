"""Makes work unfinished: new work, and work that is run again."""

import hashlib
import random
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from harness.define.definition import Definition
from harness.define.handle import Handle, Host
from harness.define.registry import Registry
from harness.rules import orders, retries
from harness.rules.orders import Order, Terms
from harness.rules.records import Record, Space
from harness.runtime.core.accounts import Account, Accounts
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.endings import Endings
from harness.runtime.core.mail import Mail
from harness.runtime.core.node import Node
from harness.runtime.core.questions import Questions
from harness.runtime.core.table import Table
from harness.runtime.io import slices
from harness.runtime.io.loop import protected
from harness.runtime.io.slices import Sliced
from harness.runtime.io.writer import Writer

_random_bits = random.SystemRandom().getrandbits


@protected
class Starter:
    """Each method stores the work, and has it advanced."""

    def __init__(
        self,
        table: Table,
        writer: Writer,
        now_ms: Callable[[], int],
        registry: Registry,
        host: Host,
        agenda: Agenda,
        endings: Endings,
        mail: Mail,
        questions: Questions,
        accounts: Accounts,
    ) -> None:
        self._table, self._writer, self._now_ms = table, writer, now_ms
        self._registry, self._host, self._agenda, self._endings = registry, host, agenda, endings
        self._mail, self._questions, self._accounts = mail, questions, accounts

    def root(
        self,
        id: str | None,
        order: Order,
        metadata: Raw,
        terms: Terms | None,
        vouched: int,
        seed: str | None = None,
    ) -> Handle[Any]:
        """Start work for the host, under an escaped id that is free, or a new one.

        With one `seed`, it has the same idempotency keys in a journal and in its backup.
        """
        now_ms = self._now_ms()
        if seed is None:  # The time comes first, so that new ids land on one page of the index.
            salt = f"{now_ms:011x}{_random_bits(68):017x}"
        else:
            salt = hashlib.sha256(seed.encode()).hexdigest()[:28]
        seq = self._writer.seq + 1
        record = orders.root_record(seq, id or salt, order, now_ms, salt, metadata, vouched)
        record = record if terms is None else orders.on_terms(record, terms)
        return self._launch(self._table.add(record, None), order)

    def child(
        self,
        parent: Node,
        id: str,
        order: Order,
        space: Space,
        terms: Terms | None = None,
        instead_of: Record | None = None,
    ) -> Handle[Any]:
        """Start nested work, under an id that is free, or whose work had no effect."""
        seq = self._writer.seq + 1
        record = orders.child_record(seq, id, order, self._now_ms(), parent.record, space)
        record = record if terms is None else orders.on_terms(record, terms)
        if instead_of is None:
            return self._launch(self._table.add(record, parent), order)
        node = self._table.revive(retries.supersede(instead_of, record), f"as {order.name}")
        return self._launch(node, order)

    def _launch(self, node: Node, order: Order) -> Handle[Any]:
        if order.definition is not None:
            if order.definition.inline:
                node.closure = order.definition
            if node.closure or self._registry.definitions.get(order.name) is order.definition:
                node.definition, node.value = order.definition, order.value
        elif order.kind == "question":
            self._questions.asked(node)
        handle = node.handle = Handle(node.record.id, self._host, order.definition)
        if order.ending is not None:
            self._endings.conclude(node, order.ending)
        self._agenda.advance(node)
        return handle

    def retry(self, marked: list[Record], account: Account) -> Sliced:
        """Reopen the first of the records that `plan_retry` has marked."""
        node = self._revive(marked[0])
        for number, records in enumerate(slices.of(marked[1:])):
            if number:
                yield
            for record in records:
                self._table.amend(record)
        self._accounts.open[node.record.id] = account
        self._accounts.review(node.record.id)
        self._agenda.advance(node)

    def mark_below(self, node: Node, marked: list[Record]) -> None:
        """Store the marks below work that is to run again, and open its account."""
        for record in marked:
            self._table.amend(record)
        self._accounts.start(node, self._table.below(node.record.id))
        self._accounts.review(node.record.id)

    def reattach(self, record: Record, definition: Definition | None = None) -> None:
        """Act on the marks of work that its owner has asked for again, and give a step its code."""
        node = self._revive(record) if record.redo is not None else None
        if node is None and record.unaccounted:
            self._table.amend(retries.account_for(record))
        if record.inline and (node := self._table.live(record.id)):
            node.closure, node.unfit = definition, False
        if node is not None:
            self._agenda.advance(node)
        if self._accounts.open:
            self._accounts.confirm(record.id)

    def unconfirm_below(self, node: Node) -> None:
        """Note that the code of some work is to run again, perhaps mended."""
        self._accounts.unconfirm([node])

    def drop_unconfirmed(self, node: Node) -> None:
        """At the end of a retried phase, abort what only an earlier run of it wanted."""
        for id in self._accounts.unconfirmed_below(node) if self._accounts.open else ():
            self._endings.request_abort(self._table.record(id), "leftover")

    def reopen_below(self, node: Node) -> bool:
        """Reopen the children that a retry marked, and that no code will ask for.

        False if they are many. The work is then advanced once all are reopened.
        """
        ids = node.record.reopens
        self._table.save(node, retries.reopened_below(node.record))
        if not (done := self._agenda.do_first(self._reattach_all(ids))):
            self._agenda.advance(node)
        return done

    def _reattach_all(self, ids: tuple[str, ...]) -> Sliced:
        for number, page in enumerate(slices.of(ids)):
            if number:
                yield
            for record in self._table.records(page).values():
                self.reattach(record)

    def _revive(self, record: Record) -> Node:
        node = self._table.revive(retries.reopen(record, self._now_ms()))
        if record.has_code:
            self._mail.restore_for(record.id, starts_over=record.undone)
        elif record.kind == "question":
            self._questions.asked(node)
        return node
