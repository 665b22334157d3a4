"""Reads a journal's unfinished work, and takes it in as the recovery plan says."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from harness.define.definition import Definition
from harness.journal import Wanted
from harness.rules import transitions
from harness.rules.records import Queued, Record
from harness.rules.recovery import Decision, Recovery, plan_recovery
from harness.runtime.core.node import Node
from harness.runtime.host.assembly import Runner
from harness.runtime.io import slices
from harness.runtime.io.slices import Sliced


class Plan:
    """What a recovery would do now. `make` only reads."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._count = runner, slices.Count()
        self.summary = Recovery()
        self.definitions: dict[str, Definition] = runner.registry.definitions
        self._decide = functools.partial(
            plan_recovery,
            definitions=self.definitions,
            crashed=runner.store.left_open(),
            restart_limit=runner.restart_limit,
            host=runner.handles,
        )
        self._signals: list[Queued] = []
        self._needed: set[str] = set()  # The tasks that have signals, and the owners.
        self._records: dict[str, Record] = {}
        # Parked children that stay out of memory: the time when each is due, by owner and id.
        self._parked: defaultdict[str, dict[str, int | None]] = defaultdict(dict)
        self._dormant: dict[str, bool] = {}  # The names that have such rows, and whether many.
        self._decisions: list[Decision] = []

    def make(self) -> Sliced:
        """Read the work, and decide."""
        store = self._runner.store
        self._signals = store.signals()
        self._needed.update(queued.task for queued in self._signals)
        for record in store.records(status="unfinished", dormant=False):  # Owners come last.
            if self._count.is_full():
                yield
            if (owner := record.owner) is not None:
                self._needed.add(owner)
            if owner is not None and record.id not in self._needed and self._is_fine(record):
                self._parked[owner][record.id] = record.due_ms
            else:
                self._records[record.id] = record
        for name in store.dormant_names():
            yield from self._check_dormant(name)
        yield from self._read(self._needed)
        yield from self._decide_all()
        # Below an owner that is ending or was running, they are part of the decision after all.
        if affected := [owner for owner in self._parked if owner in self.summary.decisions]:
            for owner in affected:
                yield from self._read(self._parked.pop(owner))
            yield from self._decide_all()

    def _is_fine(self, record: Record) -> bool:
        return record.only_waits and next(self._decide([record])).after is record

    def _check_dormant(self, name: str) -> Sliced:
        """Read the rows that today's code may block: one page, if it is known to read them all."""
        store, size, after, fine = self._runner.store, slices.ITEMS_MAX, None, True
        self._dormant[name] = False
        while rows := store.dormant(name, after, size):
            if self._count.is_full(len(rows)):
                yield
            for record in store.records_by_id([id for _, _, id in rows]).values():
                if not self._is_fine(record):
                    self._records[record.id], fine = record, False
            if len(rows) < size:
                return
            self._dormant[name] = True
            if after is None and fine and self._runner.dormancy.is_known_to_fit(name):
                return
            after = rows[-1]

    def _read(self, ids: Iterable[str]) -> Sliced:
        for page in slices.of([id for id in ids if id not in self._records]):
            if self._count.is_full(len(page)):
                yield
            found = self._runner.store.records_by_id(page).values()
            self._records |= {record.id: record for record in found if record.ended_ms is None}

    def _decide_all(self) -> Sliced:
        self.summary, self._decisions = Recovery(), []
        for decision in self._decide(self._records.values()):
            if self._count.is_full():
                yield
            self._decisions.append(decision)
            self.summary.count(decision)

    def wanted(self) -> Wanted:
        """What `carry_out` and the first steps will read."""
        wanted = Wanted(below=self._parked)
        for decision in self._decisions:
            record = decision.before
            if record.accounting or (record.replay and record.wait is None):
                wanted.below.add(record.id)
            elif record.parent is not None:
                wanted.ids.add(record.parent)
        return wanted

    def carry_out(self) -> Sliced:
        """Store the decisions, and put the work on the agenda, which is on hold."""
        runner, count = self._runner, slices.Count()
        accounting, restarted, about_to_run, suspects = (list[Node]() for _ in range(4))
        for decision in self._decisions:
            if count.is_full():
                yield
            node = self._take_in(decision)
            if node.record.accounting:
                accounting.append(node)
            if node.restarted and node.record.replay:
                restarted.append(node)
            if node.record.has_code and decision.action not in ("wait", "block"):
                about_to_run.append(node)
                suspects += [node] if runner.suspects.has_one_try_left(node) else []
        runner.gates.restore_loans()
        for owner, tasks in self._parked.items():
            if above := runner.table.nodes.get(owner):
                above.children = (above.children or {}) | dict.fromkeys(tasks)
            for id, due_ms in tasks.items():
                if count.is_full():
                    yield
                runner.timers.set(id, due_ms)
        runner.mail.restore(each for each in self._signals if each.task in runner.table.nodes)
        for node in accounting:
            runner.accounts.start(node, list(runner.store.below(node.record.id)))
        runner.accounts.unconfirm(restarted)
        for top in list(runner.accounts.open):
            runner.accounts.review(top)
        runner.suspects.round_up(suspects, about_to_run)
        installed = runner.registry.definitions
        checked = {name for name, each in self.definitions.items() if installed.get(name) is each}
        runner.dormancy.begin(checked, self._dormant)

    def _take_in(self, decision: Decision) -> Node:
        runner, before, action = self._runner, decision.before, decision.action
        node = runner.table.node_of(before)
        in_flight = before.began_ms is not None and (before.wait is None or before.stopping)
        node.restarted = before.in_hooks or in_flight
        node.awaits_code = (action == "block" or before.inline) and before.replay is not None
        if decision.after is not before or action == "rerun":
            why = f"{action}: {decision.why}"
            runner.table.save(node, transitions.note(decision.after), "recovered", why)
        runner.table.unblock(node, "effect")  # If the cause remains, it is blocked again.
        runner.admission.restore(node)
        if before.kind == "question":
            runner.questions.show(node)
        runner.agenda.advance(node)
        return node
