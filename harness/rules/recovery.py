"""What a restart does with unfinished work. The runner and `harness inspect` share this plan."""

from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Literal

import attrs
import msgspec

from harness.define.definition import Definition
from harness.define.errors import BadValue
from harness.define.handle import Host
from harness.rules import doubt, loading, transitions
from harness.rules.failures import failure
from harness.rules.records import Record

Action = Literal[
    "wait",
    "start",
    "rerun",
    "settle",
    "clean_up",
    "interrupt",
    "abandon",
    "expire",
    "block",
    "retire",
]


class Decision(msgspec.Struct, frozen=True, gc=False):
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
        self.resumed += action in ("start", "rerun", "settle", "clean_up")
        self.interrupted += action == "interrupt"
        self.abandoned += action == "abandon"
        self.retired += action == "retire"
        self.requests_closed += action == "expire"
        self.blocked += decision.after.blocked_by == "code"


def plan_recovery(
    unfinished: Iterable[Record],
    definitions: Mapping[str, Definition] | None,
    *,
    crashed: bool,
    restart_limit: int,
    host: Host | None = None,
) -> Iterator[Decision]:
    """A decision for each record, owners first. Without `definitions`, the code is as it was."""
    records = sorted(unfinished, key=attrgetter("seq"))
    owners: set[str | None] | None = None
    # Suspects have their last tries one at a time, so the latest such try was the one running.
    last_tries = [record for record in records if record.crashes >= restart_limit]
    culprit = max(last_tries, key=lambda record: record.last_event, default=None)
    decided: dict[str | None, Decision] = {}
    for record in records:
        owner = decided.get(record.owner)
        definition = loading.definition_of(record, definitions) if definitions else None
        action, why, after = _fate(record, owner.after if owner else None, definition)
        blamed = crashed and _was_executing(record, action)
        if blamed and (restart_limit == 1 or action != "rerun"):
            # An owner was most likely just waiting. If it reruns, waiting again clears its count.
            owners = owners or {each.owner for each in records}
            blamed = record.id not in owners
        if blamed:
            if record is culprit or restart_limit == 1:
                action, why, after = _retire(after, restart_limit)
            else:
                after = transitions.count_crashes(after, min(record.crashes + 1, restart_limit - 1))
        elif after.crashes:
            after = transitions.count_crashes(after, 0)
        if definitions is not None:
            after = _with_todays_code(after, definition, host)
        # Retried work that has begun goes on, while a call below it is blocked by an effect.
        stuck = after.blocked_by != "effect" or record.replay is None
        if after.blocked and stuck and action in ("wait", "start", "rerun", "settle", "clean_up"):
            action, why = "block", after.blocked
        decided[record.id] = decision = Decision(action, why, record, after)
        yield decision


def _fate(
    record: Record, owner: Record | None, definition: Definition | None
) -> tuple[Action, str, Record]:
    if record.stopping:
        return "clean_up", "it was already ending, and only its cleanup is left", record
    if owner and not record.is_cleanup and (reason := transitions.reason_below(owner)):
        action: Action = "expire" if record.kind == "question" else "abandon"
        after = transitions.mark(record, reason, swept=True)
        return action, f"its owner {owner.id} can't resume", after
    if doubt.cut_off(record, definition):
        after = doubt.interrupt(record, definition)
        why = "it had begun, and is not replay-safe"
        until = ": it is in doubt until its `reconcile`, or else a person, settles it"
        return "interrupt", why + (until if after.doubt else ""), after
    if record.doubt is not None:
        return "settle", "it is in doubt, and is being reconciled", record
    if record.wait is not None or record.held or not record.has_code:
        return "wait", "it goes on waiting", record
    if record.unbegun:
        return "start", "it had not begun", record
    if record.kind == "task":
        return "rerun", f"the phase {record.phase} runs again from its top", record
    return "rerun", "it is replay-safe" if record.replay else "it has had no effect", record


def _was_executing(record: Record, action: Action) -> bool:
    if record.blocked is not None:
        return False
    if action in ("settle", "clean_up") and record.doubt is not None:
        return record.wait is None
    if action == "clean_up":
        return record.handler
    return action == "rerun" or (action == "start" and record.in_hooks)


def _retire(record: Record, restart_limit: int) -> tuple[Action, str, Record]:
    why = f"was cut off by {restart_limit} crashes in a row, and may be their cause"
    if record.doubt is not None:
        why = f"restart_limit: it {why}"
        return "retire", why, doubt.tried(record, record.doubt, why, again=False)
    if record.stopping:
        why = f"restart_limit: its abort handler {why}"
        return "retire", why, transitions.handled(record, why, compensated=True)
    ending = failure("restart_limit", f"it {why}")
    return "retire", ending.message, transitions.conclude(record, ending)


def _with_todays_code(record: Record, definition: Definition | None, host: Host | None) -> Record:
    """Block it if the code can't read it. What other code blocked gets another try."""
    if loading.needs_code(record) and not record.inline:
        try:
            loading.load(record, definition, host)
        except BadValue as error:
            known = record.blocked == str(error)
            return record if known else transitions.block(record, "code", str(error))
    stale = record.blocked_by in ("code", "rerun", "signal")
    return transitions.unblock(record) if stale else record
