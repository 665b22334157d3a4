"""What a host can do to work, each written once. `Harness` and clients' commands both come here.

An operation checks everything before it changes anything, and never waits. Its caller waits for the
commit before it answers.
"""

from collections.abc import Container, Sequence
from typing import Any

from msgspec import Raw, Struct

from harness.define.context import Delivery
from harness.define.definition import Definition
from harness.define.errors import HarnessError, JournalError
from harness.define.handle import Handle
from harness.define.outcome import Reason
from harness.define.tool import Tool
from harness.journal import Wanted
from harness.rules import doubt, keys, loading, orders, retries, transitions
from harness.rules.commands import check_reason
from harness.rules.orders import Order, Terms
from harness.rules.records import NULL, Record
from harness.runtime.code import settling
from harness.runtime.core.node import Node
from harness.runtime.core.questions import Answered
from harness.runtime.core.sending import Message, Recipient
from harness.runtime.host.assembly import Runner
from harness.runtime.host.pruning import Pruning
from harness.runtime.host.reopening import RetryPlan, plan_ahead, plan_now
from harness.runtime.host.timekeeper import Timekeeper
from harness.runtime.io import slices
from harness.runtime.io.loop import protected

Target = str | Handle[Any]


class NewWork(Struct):
    """Root work to be started. Without an `id`, it gets one."""

    id: str | None
    order: Order
    metadata: Raw = NULL
    terms: Terms | None = None
    command: str | None = None  # The `uid` of the command that asks for it.
    seed: str | None = None  # As in `commands.Start`.
    suspect: bool = False


@protected
class Operations:
    """The methods of `Harness` say what each does."""

    def __init__(self, runner: Runner, pruning: Pruning) -> None:
        self._runner, self._table, self._pruning = runner, runner.table, pruning
        self.schedules = Timekeeper(runner)

    def start(self, works: Sequence[NewWork]) -> list[Handle[Any]]:
        """Start all, or none."""
        ids, existing = self._check_starts(works)
        return [self._start(id, work, id in existing) for id, work in zip(ids, works, strict=True)]

    def _check_starts(self, works: Sequence[NewWork]) -> tuple[list[str | None], Container[object]]:
        """The stored ids, and those that have work already."""
        runner, chars_max = self._runner, self._runner.bounds.key_chars_max
        ids = [None if w.id is None else keys.checked(w.id, "an id", chars_max) for w in works]
        existing = self._table.records([id for id in ids if id is not None])
        for id, work in zip(ids, works, strict=True):
            if id not in existing:
                orders.check_startable(work.order, id)
                continue
            orders.check_same_caller(existing[id], work.metadata)  # A conflict quotes arguments.
            if not orders.is_same_request(existing[id], work.order, runner.handles):
                raise orders.conflict(existing[id], work.order)
        return ids, existing

    def _start(self, id: str | None, work: NewWork, exists: bool) -> Handle[Any]:
        if id is not None and (exists or id in self._table.nodes):
            return Handle(id, self._runner.handles, work.order.definition)
        return self._start_new(id, work)

    async def start_many(self, works: list[NewWork]) -> list[Handle[Any]]:
        """As `start`, a slice at a time, and then until that is durable. It empties `works`."""
        handles, refusals = list[Handle[Any]](), list[Exception]()
        self._runner.writer.in_one_commit(self._start_slices(works, handles, refusals))
        await self._runner.barrier.durable()
        if refusals:
            raise refusals[0]
        return handles

    def _start_slices(
        self, works: list[NewWork], handles: list[Handle[Any]], refusals: list[Exception]
    ) -> slices.Reading:
        table, ids, free = self._table, list[str | None](), dict[str, NewWork]()
        try:
            yield None  # From here on nothing is committed, so others' starts stay in the table.
            for page in slices.of(works):
                yield Wanted.about(work.id for work in page) if self._runner.reads.remote else None
                checked, existing = self._check_starts(page)
                ids += checked
                free |= {
                    i: w for i, w in zip(checked, page, strict=True) if i and i not in existing
                }
            taken = free.keys() & table.nodes.keys()
            self._check_starts([free.pop(id) for id in taken])
        except JournalError:
            raise
        except Exception as refusal:
            refusals.append(refusal)
            return
        # Nothing can be refused now, so whoever looks for one of these ids must find its work.
        table.promised, table.keep_promise = free, lambda id: self._start_new(id, free.pop(id))
        works.reverse()
        for some in slices.of(ids):
            for id in some:
                is_new = id is None or free.pop(id, None) is not None
                handles.append(self._start(id, works.pop(), not is_new))
            yield None

    def _start_new(self, id: str | None, work: NewWork) -> Handle[Any]:
        vouched = 0 if work.suspect else self._runner.restoration.vouching_for(work.command)
        seed = work.seed or (work.command and f"{work.command}/{id}")
        return self._runner.starter.root(id, work.order, work.metadata, work.terms, vouched, seed)

    def send(self, target: Target, message: Message, start: NewWork | None) -> Delivery:
        """Queue a signal, after starting its task if need be."""
        return self._runner.sending.send(target, message, self._recipient(start))

    def request(self, target: Target, message: Message, start: NewWork | None) -> Handle[Any]:
        """As `send`, and give the record that will hold the reply."""
        return self._runner.sending.request(target, message, self._recipient(start))

    def _recipient(self, work: NewWork | None) -> Recipient | None:
        if work is None:
            return None
        orders.check_startable(work.order, work.id)
        return Recipient(work.order.name, lambda id: self._start_new(id, work))

    def discard(self, target: Target) -> bool:
        """Drop the signal that blocks some work, or those that it has ended without."""
        record = self._table.resolve(target)
        if record is not None and record.ended_ms is not None:
            return self._runner.mail.discard_unread(record)
        if record is None or record.blocked_by != "signal":
            return False
        return self._runner.mail.discard(self._table.node_of(record))

    def answer(self, target: Target, value: Any, stored: bool, sent_ms: int = 0) -> Answered:
        """End a question. `stored` says that the answer came through a file."""
        record = self._table.resolve(target)
        return self._runner.questions.answer(record, value, stored=stored, sent_ms=sent_ms)

    def abort(self, target: Target, reason: Reason, force: bool) -> bool:
        """Abort work and all that it owns."""
        check_reason(reason)
        return self._runner.endings.request_abort(self._table.resolve(target), reason, bool(force))

    def hold(self, target: Target, held: bool) -> bool:
        """Keep work from beginning, or let it."""
        record = self._table.resolve(target)
        if record is None or not record.has_code or record.stopping:
            return False
        if record.began_ms is not None or record.in_hooks:
            return False
        if record.held != held:
            node = self._table.node_of(record)
            self._table.save(
                node, transitions.hold(record, held), "held", "held" if held else "released"
            )
            self._runner.admission.free_all(node)
            self._runner.agenda.advance(node)
        return held or record.held

    def append(self, stream: str, entry: Raw) -> None:
        """Add an entry to a stream."""
        keys.check_stream(stream, self._runner.bounds.key_chars_max)
        self._runner.writer.entry(stream, bytes(entry).decode())

    def settle(
        self, target: Target, result: Raw | None, seen: tuple[int, int] | None = None
    ) -> None:
        """Store what a person has found of a call in doubt: its result, or None for no effect.

        `seen` is the `round` and `repeats` of the call that they looked into.
        """
        runner, record = self._runner, self.existing(target)
        if seen not in (None, (record.round, record.repeats)):
            raise HarnessError(
                f"{record.id} has been made again since this was sent: find out what became of "
                "that call, and settle it anew"
            )
        if result is not None and (owner := self._owner_that_cannot_read(record)):
            self._table.amend(transitions.replace_value(record, result), "settled", "effect")
            self._table.unblock(owner, "rerun")
            runner.agenda.advance(owner)
            return
        unknown = record.effect == "unrecorded" and record.status != "completed"
        if not record.in_doubt and not unknown:
            what = (
                "was settled before" if record.settled else f"is {record.status}, and not in doubt"
            )
            raise HarnessError(f"{record.id} {what}: `inspect` lists the calls that are")
        value = None if result is None else self._result_of(record, result)
        if record.doubt is not None:
            self._settle_unfinished(record, value)
        elif record.ended_ms is None and self._table.node_of(record).attempt:
            raise HarnessError(f"{record.id} still has code running: settle it once it has ended")
        else:
            detail = "no effect" if value is None else "effect"
            self._table.amend(doubt.settle_late(record, value), "settled", detail)
            if node := self._table.live(record.id):
                runner.agenda.advance(node)

    def _owner_that_cannot_read(self, step: Record) -> Node | None:
        """A step's type is known only to its owner's code, so a settled result is checked there."""
        ended = step.inline and step.ended_ms is not None and step.status == "completed"
        owner = self._table.live(step.parent or "") if ended else None
        return owner if owner and loading.is_blocked_by_result(owner.record, step) else None

    def _code_of(self, record: Record) -> Definition | None:
        node, definitions = self._table.nodes.get(record.id), self._runner.registry.definitions
        return (node.closure if node else None) or loading.definition_of(record, definitions)

    def _result_of(self, record: Record, result: Raw) -> Raw:
        runner = self._runner
        if (definition := self._code_of(record)) is None and not record.inline:
            raise HarnessError(f"{record.name} is not installed, so its result can't be checked")
        codec = loading.result_codec(record, definition)
        value = codec.decode_whole(result, runner.handles)
        return codec.dump(value, runner.bounds.value_bytes_max, runner.handles)

    def _settle_unfinished(self, record: Record, value: Raw | None) -> None:
        runner, node = self._runner, self._table.node_of(record)
        if node.children:
            raise HarnessError(
                f"{record.id} still owns unfinished work: settle it once that has ended"
            )
        if (attempt := node.attempt) is not None:  # Its `reconcile` is no longer needed.
            attempt.call_off()
            attempt.cancel()
        if node.attempt is None:
            runner.admission.free_slot(node)
        if value is not None:
            settling.took_effect(runner.services, node, value, None)
        else:
            tool = self._code_of(record)
            settling.had_no_effect(runner.services, node, tool if isinstance(tool, Tool) else None)
        runner.agenda.advance(node)

    async def prepare_retry(
        self, target: Target, told: retries.Consent, *, after_prunes: bool
    ) -> RetryPlan | None:
        """What `retry` needs just before, since it reads back what the work has left."""
        await self._pruning.until_let_in()
        while (record := self._table.resolve(target)) and record.id in self._table.nodes:
            if record.ended_ms is None:
                break
            await self._runner.barrier.durable()
            await self._pruning.until_let_in()
        if record is None or record.ended_ms is None or told.ignores:
            return None
        if self._pruning.under_way() is not None and not after_prunes:
            return None
        return await plan_ahead(self._runner, self._pruning, record, told)

    def retry(self, target: Target, told: retries.Consent, plan: RetryPlan | None) -> Handle[Any]:
        """Reopen failed work, or let unfinished work go on that doubt or a retry has stopped."""
        runner, record = self._runner, self.existing(target)
        if self._pruning.eraser.takes_part_of(record.root):
            raise HarnessError(f"a part of {record.root} is being deleted: retry once that is done")
        runner.agenda.hold()
        try:
            if record.ended_ms is None and self._reconcile_again(record):
                handle: Handle[Any] = Handle(record.id, runner.handles)
            elif record.blocked_by == "doubt" and not told.ignores:
                raise HarnessError(f"{record.id} is held in doubt: find out, and `settle` it")
            elif record.ended_ms is None and (record.round or told.ignores):
                handle = Handle(record.id, runner.handles)  # Asking twice is harmless.
            else:
                handle = self._reopen(record, told, plan if plan and plan.top == record else None)
            if told.ignores:
                for each in (self._table.existing(record.id), *self._table.below(record.id)):
                    self._ignore(self._table.existing(each.id), told)
                    if doubt.KEY_IN_DOUBT in (each.blocked or ""):
                        self._trust_keys(record.id, each.id)
        finally:
            runner.agenda.release()
        return handle

    def _reopen(
        self, record: Record, told: retries.Consent, ahead: RetryPlan | None
    ) -> Handle[Any]:
        runner, definitions = self._runner, self._runner.registry.definitions
        record = self.schedules.with_work(record)
        plan = ahead or plan_now(runner, record, self._table.below(record.id), told)
        if record.name not in definitions:
            raise HarnessError(
                f"{record.name} is not installed: install it, and then retry {record.id}"
            )
        loading.load(retries.reopen(plan.marked[0], 0), definitions[record.name], runner.handles)
        marking = runner.starter.retry(plan.marked, plan.account)
        if ahead is None:
            slices.all_at_once(marking)
        else:
            runner.agenda.do_first(marking)
        return Handle(record.id, runner.handles)

    def _reconcile_again(self, top: Record) -> bool:
        """Whether some held call, here or below, has a `reconcile` that can now look again."""
        found = False
        for record in (top, *self._table.below(top.id)):
            pending = record.doubt if record.blocked_by == "doubt" else None
            if pending is not None and pending.tries:
                node, found = self._table.node_of(record), True
                self._table.save(node, doubt.look_again(record, pending), "retry", "reconcile")
                self._runner.agenda.advance(node)
        return found

    def _ignore(self, record: Record, told: retries.Consent) -> None:
        runner, table, restored_seq = self._runner, self._table, self._runner.restoration.seq
        # Each option lifts only its own suspicion: that of a restore, or that of an earlier run.
        changed = record
        if told.ignore_unaccounted:
            changed = retries.account_for(doubt.vouch(record, max(record.vouched, 0)))
        if told.ignore_restore and changed.vouched >= 0:
            changed = doubt.vouch(changed, restored_seq)
        if changed != record:
            table.amend(changed)
        if told.ignore_unaccounted and record.id in runner.accounts.open:
            runner.accounts.ignore_effects(record.id)
        if (pending := record.doubt) is not None and doubt.is_suspicion(pending):
            lifted = (
                told.ignore_restore if doubt.is_of_restore(pending) else told.ignore_unaccounted
            )
            if lifted:
                self._settle_unfinished(changed, None)

    def _trust_keys(self, top: str, blocked: str) -> None:
        """Let safe code have its idempotency key after a restore, here and anywhere below `top`."""
        table = self._table
        for node in table.all_live([top, blocked]):
            table.save(node, doubt.trust_keys(node.record, self._runner.restoration.seq))
        for node in table.all_live([blocked]):
            table.unblock(node, "rerun")
            self._runner.agenda.advance(node)

    def existing(self, target: Target) -> Record:
        """The record of work that must be there."""
        if (record := self._table.resolve(target)) is None:
            raise HarnessError(f"there is no work {target!r}: `inspect` lists the ids")
        if self._pruning.eraser.is_going(record.id):
            raise HarnessError(f"{record.id} has been pruned or deleted")
        return record
