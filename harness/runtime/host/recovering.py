"""Reads a journal's unfinished work, and takes it in as the recovery plan says."""

import functools
from collections import defaultdict

from harness.rules import transitions
from harness.rules.records import Queued, Record
from harness.rules.recovery import Decision, Recovery, plan_recovery
from harness.runtime.core.node import Node
from harness.runtime.host.assembly import Runner


class Plan:
    """What a recovery would do now. Making one stores nothing."""

    def __init__(self, runner: Runner) -> None:
        self._runner, store = runner, runner.store
        # Parked tasks that stay out of memory: the time when each is due, by owner and id.
        self._dormant: defaultdict[str | None, dict[str, int | None]] = defaultdict(dict)
        self._signals: list[Queued] = store.signals()
        self._decisions = self._decide()
        self.summary = Recovery()
        for decision in self._decisions:
            self.summary.count(decision)

    def _decide(self) -> list[Decision]:
        runner, store, dormant = self._runner, self._runner.store, self._dormant
        decide = functools.partial(
            plan_recovery,
            definitions=runner.registry.definitions,
            crashed=store.left_open(),
            restart_limit=runner.restart_limit,
            host=runner.handles,
        )
        signalled, owners = {queued.task for queued in self._signals}, set()
        records: list[Record] = []
        for record in store.records(status="unfinished"):  # Newest first, so owners come last.
            owners.add(owner := record.owner)
            alone = record.id not in owners and record.id not in signalled
            if alone and record.only_waits and decide([record])[0].after is record:
                dormant[owner][record.id] = record.due_ms
            else:
                records.append(record)
        decisions = decide(records)
        # Below an owner that is ending or was running, they are part of the decision after all.
        affected = (each.before.id for each in decisions if each.action != "wait")
        if ids := [id for owner in affected for id in dormant.pop(owner, ())]:
            decisions = decide([*records, *store.records_by_id(ids).values()])
        return decisions

    def carry_out(self) -> None:
        """Store the decisions, and put the work on the agenda, which is on hold."""
        runner = self._runner
        nodes = [self._take_in(decision) for decision in self._decisions]
        runner.gates.restore_loans()
        for owner, tasks in self._dormant.items():
            if owner is not None and (above := runner.table.nodes.get(owner)):
                above.children = (above.children or {}) | dict.fromkeys(tasks)
            for id, due_ms in tasks.items():
                runner.timers.set(id, due_ms)
        runner.mail.restore(each for each in self._signals if each.task in runner.table.nodes)
        for node in nodes:
            if node.record.accounting:
                runner.accounts.start(node, list(runner.store.below(node.record.id)))
        runner.accounts.question(node for node in nodes if node.restarted and node.record.replay)
        for top in list(runner.accounts.open):
            runner.accounts.review(top)
        actions = (decision.action for decision in self._decisions)
        runner.suspects.round_up(
            [
                node
                for node, action in zip(nodes, actions, strict=True)
                if node.record.has_code and action not in ("wait", "block")
            ]
        )

    def _take_in(self, decision: Decision) -> Node:
        runner, before, action = self._runner, decision.before, decision.action
        node = runner.table.node_of(before)
        in_flight = before.began_ms is not None and (before.wait is None or before.stopping)
        node.restarted = before.in_hooks or in_flight
        node.awaits_code = (action == "block" or before.inline) and before.replay is not None
        if decision.after is not before or action == "rerun":
            why = f"{action}: {decision.why}"
            runner.table.save(node, transitions.note(decision.after), "recovered", why)
        runner.admission.restore(node)
        if before.kind == "question":
            runner.questions.show(node)
        runner.agenda.advance(node)
        return node
