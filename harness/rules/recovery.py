"""What a restart does with unfinished work. The runner and `harness inspect` share this plan."""

from collections.abc import Iterable, Mapping
from typing import Literal

import attrs
from msgspec.structs import replace

from harness.define.definition import Definition
from harness.define.errors import BadValue
from harness.define.handle import Host
from harness.rules import transitions
from harness.rules.records import Record

Action = Literal[
    "wait", "start", "rerun", "clean_up", "interrupt", "abandon", "expire", "block", "retire"
]


@attrs.frozen
class Decision:
    """What becomes of one unfinished record. `after` is `before` if nothing has to be stored."""

    action: Action
    why: str
    before: Record
    after: Record


@attrs.define
class Recovery:
    """What a recovery did. `decisions` has each id that isn't merely waiting."""

    resumed: int = 0
    interrupted: int = 0
    abandoned: int = 0
    blocked: int = 0
    retired: int = 0
    requests_closed: int = 0
    processes_stopped: int = 0
    inputs_retired: int = 0
    decisions: dict[str, Decision] = attrs.field(factory=dict, repr=False, eq=False)

    def count(self, decision: Decision) -> None:
        """Add one decision."""
        action = decision.action
        if action != "wait":
            self.decisions[decision.before.id] = decision
        self.resumed += action in ("start", "rerun", "clean_up")
        self.interrupted += action == "interrupt"
        self.abandoned += action == "abandon"
        self.retired += action == "retire"
        self.requests_closed += action == "expire"
        self.blocked += decision.after.blocked is not None


def plan_recovery(
    unfinished: Iterable[Record],
    definitions: Mapping[str, Definition] | None,
    *,
    crashed: bool,
    restart_limit: int,
    host: Host | None = None,
) -> list[Decision]:
    """A decision for each record, owners first. Without `definitions`, the code is as it was."""
    records = sorted(unfinished, key=lambda record: record.seq)
    owners = {record.owner for record in records}
    # Suspects have their last tries one at a time, so the latest such try was the one running.
    last_tries = [record for record in records if record.crashes >= restart_limit]
    culprit = max(last_tries, key=lambda record: record.last_event, default=None)
    decided: dict[str | None, Decision] = {}
    for record in records:
        owner = decided.get(record.owner)
        definition = definitions.get(record.name) if definitions else None
        action, why, after = _fate(record, owner.after if owner else None, definition)
        # An owner was most likely just waiting. If so, its count is cleared when it waits again.
        spared = record.id in owners and (restart_limit == 1 or action != "rerun")
        if crashed and _was_executing(record, action) and not spared:
            if record is culprit or restart_limit == 1:
                action, why, after = _retire(after, restart_limit)
            else:
                after = replace(after, crashes=min(record.crashes + 1, restart_limit - 1))
        elif after.crashes:
            after = replace(after, crashes=0)
        obstacle = after.blocked if definitions is None else _obstacle(after, definition, host)
        if obstacle != after.blocked:
            after = replace(after, blocked=obstacle)
        if obstacle is not None and action in ("wait", "start", "rerun", "clean_up"):
            action, why = "block", obstacle
        decided[record.id] = Decision(action, why, record, after)
    return list(decided.values())


def _fate(
    record: Record, owner: Record | None, definition: Definition | None
) -> tuple[Action, str, Record]:
    if record.stopping:
        return "clean_up", "it was already ending, and only its cleanup is left", record
    if owner and record.space != "abort" and (reason := transitions.reason_below(owner)):
        action: Action = "expire" if record.kind == "question" else "abandon"
        return action, f"its owner {owner.id} can't resume", transitions.mark(record, reason)
    if transitions.cut_off(record, definition):
        why = "it had begun, and is not replay-safe"
        if record.kind == "task":
            return "interrupt", why, transitions.mark(record, "restart")
        return "interrupt", why, transitions.conclude(record, transitions.INTERRUPTED)
    if record.wait is not None or record.held or not record.has_code:
        return "wait", "it goes on waiting", record
    if record.began_ms is None:
        return "start", "it had not begun", record
    if record.kind == "task":
        return "rerun", f"the phase {record.phase} runs again from its top", record
    return "rerun", "it is replay-safe", record


def _was_executing(record: Record, action: Action) -> bool:
    if record.blocked is not None:
        return False
    if action == "clean_up":
        return record.handler
    return action == "rerun" or (action == "start" and record.in_hooks)


def _retire(record: Record, restart_limit: int) -> tuple[Action, str, Record]:
    why = f"was cut off by {restart_limit} crashes in a row, and may be their cause"
    if record.stopping:
        why = f"restart_limit: its abort handler {why}"
        return "retire", why, replace(record, handler=False, crashes=0, cleanup_error=why)
    ending = transitions.failure("restart_limit", f"it {why}")
    return "retire", ending.message, transitions.conclude(record, ending)


def _obstacle(record: Record, definition: Definition | None, host: Host | None) -> str | None:
    if transitions.needs_code(record):
        try:
            transitions.load(record, definition, host)
        except BadValue as error:
            return str(error)
    return None
