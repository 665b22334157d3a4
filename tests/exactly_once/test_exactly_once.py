"""Wherever the process stops, each charge is made exactly once, and the order completes."""

import anyio
import pytest

from harness import Call, Context, NoEffect
from harness.testing import every_crash
from tests.exactly_once.bank import Bank
from tests.exactly_once.shop import Packed, due, order, release

ITEMS = ("tea", "jam")
FAULTS = ["reply lost", "search down", "request lost", "refused"]
on_both_loops = pytest.mark.parametrize("loop", ["trio", "asyncio"])


def sweep(ledger, faults, code, items=ITEMS, mend=None, **options):
    """Run one order at every point. `mend(h, bank)` is what an operator does if it is stuck."""

    @every_crash(*code, **options)
    async def story(trial):
        ledger.unlink(missing_ok=True)
        bank = Bank(ledger, list(faults))

        async def main(h):
            handle = await h.handle("o") or await h.start(order("o", items), id="o")
            await h.send("o", Packed(), key="once")
            if mend:
                await mend(h, bank)
            return await handle.result()

        receipts = await trial.drive(main, deps=bank)
        assert receipts.keys() == due("o", items)
        bank.audit(receipts)

    story()


@on_both_loops
@pytest.mark.parametrize("faults", [[], FAULTS], ids=["a sound bank", "every fault"])
def test_at_every_point(ledger, loop, faults):
    sweep(ledger, faults, release(2), event_loop=loop, modes=("power" if faults else "close",))


@on_both_loops
def test_under_two_crashes(ledger, loop):
    sweep(ledger, [], release(1), items=(), event_loop=loop, modes=("crash",), twice=True)


@on_both_loops
def test_with_a_deploy_at_every_point(ledger, loop):
    sweep(ledger, FAULTS, release(1), event_loop=loop, upgrade_to=release(2), modes=("crash",))


@on_both_loops
def test_with_a_retry_after_the_bank_s_search_was_down_for_too_long(ledger, loop):
    async def retry(h, bank):
        while (await (await h.handle("o")).outcome()).status != "completed":
            await h.retry("o")

    faults = ["reply lost", *["search down"] * 3]
    sweep(ledger, faults, release(2), mend=retry, event_loop=loop, modes=("crash",))


@pytest.mark.parametrize(("loop", "on_doubt"), [("trio", "hold"), ("asyncio", "fail")])
def test_with_a_person_who_settles_each_call(ledger, loop, on_doubt):
    async def look_in_the_ledger(h, bank):
        while await h.idle() or (top := h.record("o")).status != "completed":
            for call in [each for each in h.list() if each.in_doubt]:
                id = bank.find(call.idempotency_key(top))
                await h.settle(call.id, **({"result": id} if id else {"no_effect": True}))
            if top.status == "failed":
                await h.retry("o")
            await anyio.sleep(1)

    code = release(2, find_charges=False, on_doubt=on_doubt)
    options = {"mend": look_in_the_ledger, "event_loop": loop, "modes": ("crash",)}
    sweep(ledger, ["reply lost", "request lost"], code, **options)


def test_the_sweep_catches_a_reconcile_that_does_not_look(ledger):
    shop, payments = release(2, find_charges=False)

    @payments.definitions["charge"].reconcile
    async def guess(ctx: Context, call: Call) -> str:
        raise NoEffect("probably not")

    with pytest.raises(AssertionError, match="charged more than once"):
        sweep(ledger, [], (shop, payments))
