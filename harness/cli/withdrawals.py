"""Adds to the plan of a restart the calls that agents will abort once it is carried out."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from harness.agent.restarts import foresee_withdrawals
from harness.define.registry import Registry
from harness.journal import Reader, Record
from harness.rules.recovery import Decision
from harness.rules.transitions import mark

WITHDRAW = "withdraw"
_WILL = "its agent no longer lists this tool, so it is aborted for good"
_UNLESS = ", unless `reconcile` finds its result"
_MAY = "; it is aborted if its agent's `tools` function no longer gives this tool"


def with_withdrawals(
    reader: Reader,
    plan: list[Decision],
    code: Registry,
    planned: Callable[[Iterable[Record]], Iterable[Decision]],
) -> list[Decision]:
    """The plan is made again with those calls aborted, which decides the work below them."""
    recovered = {each.after.id: each.after for each in plan}
    foreseen = dict(foresee_withdrawals(reader, recovered, code))
    aborted = {id: mark(recovered[id], "requested") for id, will in foreseen.items() if will}
    again = planned(aborted.get(each.before.id, each.before) for each in plan) if aborted else plan
    decisions = []
    for first, decision in zip(plan, again, strict=True):
        if first.before.id in aborted:
            why = _WILL + (_UNLESS if decision.after.doubt else "")
            decision = replace(decision, action=WITHDRAW, why=why, before=first.before)
        elif first.before.id in foreseen:
            decision = replace(decision, why=decision.why + _MAY)
        decisions.append(decision)
    return decisions
