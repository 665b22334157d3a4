"""A restored backup goes on by itself only where its original can't have done otherwise."""

from contextlib import closing

import anyio
import pytest

from harness import (
    Context,
    Done,
    Failed,
    NoEffect,
    Receive,
    Signal,
    Sleep,
    Task,
    connect_async,
    phase,
)
from harness.journal import open_inbox
from tests.kernel.conftest import open_harness


class Bill(Signal):
    cents: int


class Bank:
    def __init__(self, ext, reconciles=True):
        self.charges, self.declines = [], 0

        @ext.tool
        async def charge(ctx: Context, cents: int) -> int:
            if self.declines:
                self.declines -= 1
                raise NoEffect("declined")
            self.charges.append((ctx.idempotency_key, cents))
            return cents

        async def find(ctx, call):
            if (cents := dict(self.charges).get(ctx.idempotency_key)) is None:
                raise NoEffect
            return cents

        self.charge = charge
        if reconciles:
            charge.reconcile(find)

    def amounts(self):
        return [cents for _, cents in self.charges]


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup.db"


async def restored(backup):
    async with open_harness(backup, paused=True) as h:
        await h.restore()
    return backup


@pytest.mark.parametrize("reconciles", [True, False])
async def test_a_try_that_the_original_may_have_gone_on_from_is_held(
    opened, ext, log, backup, autojump_clock, reconciles
):
    bank = Bank(ext, reconciles)
    bank.declines = 1

    @ext.task
    class Invoice(Task[int]):
        @phase
        async def collect(self, ctx):
            try:
                return Done(await ctx.call(bank.charge(100)))
            except Failed:
                log.append("failed")
                return Sleep(10, then=self.collect)

    async with opened(ext) as h:
        invoice = await h.start(Invoice(), id="i", at=5)
        await h.backup(backup)
        await invoice.result()
    async with open_harness(await restored(backup), ext) as h:
        await anyio.sleep(100)
        await h.retry("i", ignore_unaccounted=True)
        assert h.record("i/1").blocked_by == "doubt"
        await h.settle("i/1", result=100)
        assert await (await h.handle("i")).result() == 100
    assert (bank.amounts(), log) == ([100], ["failed"])


@pytest.mark.parametrize("original_seconds", [5, 100])
async def test_only_a_sleep_from_the_backup_shows_how_far_the_original_got(
    opened, ext, backup, autojump_clock, original_seconds
):
    bank = Bank(ext)

    @ext.task
    class Subscription(Task[None]):
        period: int = 0

        @phase
        async def renew(self, ctx):
            await ctx.call(bank.charge(self.period), key=f"period-{self.period}")
            self.period += 1
            return Sleep(20, then=self.renew) if self.period < 4 else Done()

    async with opened(ext) as h:
        await h.start(Subscription(), id="s")
        await h.idle()
        await h.backup(backup)
        await anyio.sleep(original_seconds)
    async with open_harness(await restored(backup), ext) as h:
        await anyio.sleep(100)
        assert h.record("s").status == "completed"
    assert bank.amounts() == [0, 1, 2, 3]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_call_is_not_given_the_result_of_another_in_its_position(
    opened, ext, backup, nested
):
    bank = Bank(ext)

    @ext.tool(replay="safe")
    async def pay(ctx: Context, cents: int) -> int:
        return await ctx.call(bank.charge(cents), key="charge")

    @ext.task
    class Account(Task[int]):
        @phase
        async def wait(self, ctx):
            return Receive(Bill, then=self.bill)

        @phase
        async def bill(self, ctx, bill: Bill):
            return Done(await ctx.call((pay if nested else bank.charge)(bill.cents)))

    async with opened(ext) as h:
        account = await h.start(Account(), id="a")
        await h.idle()
        await h.backup(backup)
        await h.send("a", Bill(10))
        await account.result()
    async with open_harness(await restored(backup), ext) as h:
        await h.send("a", Bill(999))
        await h.idle()
        (held,) = [each for each in h.live() if each.blocked]
        assert "`reconcile` found 10" in held.blocked
    assert bank.amounts() == [10]


@pytest.mark.parametrize("command", ["nonsense", '{"type":"of_a_later_release","uid":"1"}'])
async def test_a_command_that_cannot_be_read_keeps_no_backup_from_running(
    opened, ext, location, backup, command
):
    bank = Bank(ext)
    async with opened(ext, paused=True) as h:
        with closing(open_inbox(location)) as inbox:
            inbox.put(command)
        await h.backup(backup)
    async with open_harness(await restored(backup), ext) as h:
        assert await h.call(bank.charge(100)) == 100


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("named", [False, True])
async def test_a_safe_write_never_takes_the_key_of_another_row(
    opened, ext, backup, named, in_thread
):
    files, rows, bank = ["b", "c"], {}, Bank(ext, reconciles=False)

    def load(ctx: Context, file: str) -> None:
        rows.setdefault(ctx.idempotency_key, file)

    async def load_async(ctx: Context, file: str) -> None:
        load(ctx, file)

    tool = ext.tool(name="load", replay="safe")(load if in_thread else load_async)

    @ext.tool(replay="safe")
    async def night(ctx: Context) -> None:
        await ctx.receive(Bill)
        key = (lambda call: call.args["file"]) if named else None
        await ctx.map(map(tool, files), key=key, window=2)
        await ctx.call(bank.charge(100), key="bill")

    async with opened(ext) as h:
        run = await h.start(night(), id="n")
        await h.backup(backup)
        await h.send(run, Bill(0))
        await run.result()
    files.insert(0, "a")
    async with open_harness(await restored(backup), ext) as h:
        await h.send("n", Bill(0))
        await h.idle()
        assert sorted(rows.values()) == (["a", "b", "c"] if named else ["b", "c"])
        if not named:
            assert "restored backup" in h.record("n/2").blocked
            await h.retry("n", ignore_unaccounted=True)
        await h.idle()
        assert [each.name for each in h.live() if each.blocked] == ["charge"]
    assert bank.amounts() == [100]


@pytest.mark.parametrize("way", ["start", "start_all", "a client"])
async def test_a_root_that_restored_work_starts_is_suspect_too(opened, ext, backup, location, way):
    bank, where = Bank(ext), [location]

    @ext.tool(replay="safe")
    async def month(ctx: Context) -> None:
        await ctx.receive(Bill)
        if way == "start":
            await ctx.harness.start(bank.charge(100), id="invoice")
        elif way == "start_all":
            await ctx.harness.start_all({"invoice": bank.charge(100)})
        else:
            async with connect_async(where[-1]) as client:
                await (await client.start(bank.charge(100), id="invoice")).reply()

    async def finish(h):
        await h.send("m", Bill(0))
        await (await h.handle("m")).result()
        assert await (await h.handle("invoice")).result() == 100

    async with opened(ext) as h:
        await h.start(month(), id="m")
        await h.backup(backup)
        await finish(h)
    where.append(backup)
    async with open_harness(await restored(backup), ext) as h:
        await finish(h)
    assert bank.amounts() == [100]
