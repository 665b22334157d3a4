"""Deploys, rollbacks and restores, on both stores: no charge is lost or doubled."""

from contextlib import asynccontextmanager

import anyio

from harness import connect, open_harness
from harness.journal import open_reader
from harness_ext.postgres import Worker
from tests.exactly_once.bank import Bank
from tests.exactly_once.shop import Packed, due, order, release
from tests.kernel.conftest import open_until_crash
from tests.postgres.test_workers import until, wait


@asynccontextmanager
async def running(journal, number, bank):
    async with open_harness(journal, *release(number), deps=bank) as h:
        yield h
        await h.idle()
        assert await h.drain(30)


def audit(bank, results):
    assert {id: set(each) for id, each in results.items()} == {id: due(id) for id in results}
    bank.audit({what: id for each in results.values() for what, id in each.items()})


async def test_a_deploy_a_rollback_and_the_deploy_again(journal, ledger):
    bank = Bank(ledger)
    async with running(journal, 1, bank) as h:
        await h.start_all({"old": order("old"), "abroad": order("abroad", abroad=True)})
        await h.send("abroad", Packed())
    async with running(journal, 2, bank) as h:
        assert h.record("abroad").status == "failed"
        await h.start(order("new"), id="new")
    async with running(journal, 1, bank) as h:
        for id in ("old", "new"):
            assert await h.send(id, Packed()) == "delivered"
        await h.idle()
        assert (h.record("old").status, h.record("new").blocked_by) == ("completed", "code")
        assert "install the newer code" in h.record("new").blocked
    async with running(journal, 2, bank) as h:
        await h.retry("abroad")
        audit(bank, {id: await (await h.handle(id)).result() for id in ("old", "new", "abroad")})


async def test_a_rollback_to_code_that_cannot_reconcile_holds_a_charge_in_doubt(journal, ledger):
    charged = anyio.Event()
    bank = Bank(ledger, on_request=charged.set)
    async with open_until_crash(journal, *release(1, reply_pause=3600), deps=bank) as h:
        await h.send("o", Packed(), start=order("o"))
        await charged.wait()
    async with open_harness(journal, *release(1, find_charges=False), deps=bank) as h:
        await h.idle()
        assert [each.blocked_by for each in h.live() if each.blocked] == ["doubt"]
    async with running(journal, 1, bank) as h:
        audit(bank, {"o": await (await h.handle("o")).result()})


async def test_a_restored_backup_finds_the_charges_that_its_original_went_on_to_make(
    journal, ledger, tmp_path
):
    bank, ids = Bank(ledger), ("went on", "did not")
    async with running(tmp_path / "original.db", 1, bank) as h:
        await h.start_all({id: order(id) for id in ids})
        await h.idle()
        await h.backup(journal)
        await h.send("went on", Packed())
    assert len(bank.charges()) == 3
    async with open_harness(journal, paused=True) as h:
        assert await h.restore()
    async with running(journal, 2, bank) as h:
        for id in ids:
            await h.send(id, Packed())
        await h.idle()
        await h.retry("did not", ignore_restore=True)
        audit(bank, {id: await (await h.handle(id)).result() for id in ids})


async def test_a_rolling_deploy_and_rollback_of_workers(url, ledger):
    bank, url = Bank(ledger, ["reply lost"] * 3), url + "&lease=2"
    orders = {}

    def take(id):
        orders[id] = client.start(order(id), id=id)

    def is_paid(id):
        record = reader.poll(lambda it: it.record(id))
        return record is not None and record.wait is not None

    async with anyio.create_task_group() as group:

        def hire(number):
            worker = Worker(url, *release(number), deps=bank, linger=0)
            group.start_soon(worker.run)
            return worker

        with connect(url) as client, open_reader(url, missing_ok=True) as reader:
            old = hire(1)
            take("before")
            await until(lambda: is_paid("before"))
            new = hire(2)
            take("between")
            old.drain()
            take("after")
            await until(lambda: is_paid("between") and is_paid("after"))
            take("newest")
            await until(lambda: is_paid("newest"))
            old = hire(1)
            new.drain()
            await until(lambda: not reader.has_runner())
            for id in orders:
                client.send(id, Packed())
            await wait(orders["before"].result)
            await until(lambda: reader.record("newest").blocked_by == "code")
            new = hire(2)
            audit(bank, {id: await wait(each.result) for id, each in orders.items()})
            old.drain()
            new.drain()
