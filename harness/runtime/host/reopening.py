"""Plans the retry of failed work: at once, or if its tree is large, while other tasks run."""

from msgspec import Struct

from harness.rules import retries
from harness.rules.records import Record
from harness.runtime.core.accounts import Account, account_of
from harness.runtime.host.assembly import Runner
from harness.runtime.host.pruning import Pruning
from harness.runtime.io import slices


class RetryPlan(Struct, frozen=True):
    """What retrying `top` would store. It holds for as long as nothing below that has changed."""

    top: Record
    marked: list[Record]
    account: Account


def plan_now(runner: Runner, top: Record, below: list[Record], told: retries.Consent) -> RetryPlan:
    """Raises if the retry needs consent. It changes nothing, and runs none of an author's code."""
    marked = retries.plan_retry(top, below, runner.registry.definitions, told)
    latest = {record.id: record for records in (below, marked[1:]) for record in records}
    return RetryPlan(top, marked, account_of(retries.reopen(marked[0], 0), [*latest.values()]))


async def plan_ahead(
    runner: Runner, pruning: Pruning, top: Record, told: retries.Consent
) -> RetryPlan | None:
    """The plan for a large tree, which holds until the caller next waits. Otherwise None."""
    if not any(number >= slices.ITEMS_MAX for number, _ in enumerate(runner.store.below(top.id))):
        return None
    # Only a host's `settle`, `retry` and deletions change a tree that has ended, and they now wait.
    async with pruning.kept_out():
        await runner.barrier.durable()
        below, count = list[Record](), slices.Count()
        for record in runner.store.below(top.id):
            if record.ended_ms is None:
                return None
            if count.is_full():
                await runner.loop.pause()
                runner.life.check_alive()
            below.append(record)

        def plan() -> RetryPlan:
            return plan_now(runner, top, sorted(below, key=lambda record: record.seq), told)

        return plan() if runner.loop.virtual else await runner.loop.in_thread(plan)
