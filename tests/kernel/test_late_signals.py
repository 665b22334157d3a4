"""A signal that was acknowledged reaches code or a person, whenever it came."""

from datetime import UTC, datetime

import anyio
import pytest

from harness import Done, Failed, Next, Receive, Signal, Task, phase
from harness.cli.views import overview
from harness.runtime.host.needs import Needs


class Paid(Signal):
    cents: int


@pytest.fixture
def invoice(ext, log):
    @ext.task
    class Invoice(Task[list[int]]):
        payments: int
        fails_at: int | None = None
        paid: list[int] = []

        @phase
        async def wait(self, ctx):
            assert len(self.paid) != self.fails_at or "mended" in log
            if len(self.paid) < self.payments:
                return Receive(Paid, then=self.take)
            await anyio.sleep(10)
            return Done(self.paid)

        @phase
        async def take(self, ctx, paid: Paid):
            self.paid.append(paid.cents)
            return await self.wait(ctx)

        async def abort(self, ctx, reason): ...

    return Invoice


async def test_one_that_its_task_completes_without_is_shown(opened, ext, invoice, autojump_clock):
    async with opened(ext) as h:
        handle = await h.start(invoice(1), id="i")
        assert [await h.send("i", Paid(n), key=f"e{n}") for n in (1, 2)] == ["delivered"] * 2
        assert await handle.result() == [1]
    async with opened(ext) as h:
        assert [await h.send("i", Paid(n), key=f"e{n}") for n in (1, 2)] == ["duplicate"] * 2
        (item,) = overview(h.journal, 20).attention
        assert (item.need, item.work.id) == ("signal", "i")
        assert [await h.discard("i"), await h.discard("i")] == [True, False]
        assert overview(h.journal, 20).attention == []


async def test_one_for_failed_work_is_kept_for_its_retry(
    ending, opened, ext, log, invoice, autojump_clock
):
    async with ending(ext) as h:
        await (await h.start(invoice(2, fails_at=0), id="i")).outcome()
        assert [await h.send("i", Paid(1), key="e") for _ in range(2)] == ["kept", "duplicate"]
        called_off = await h.start(invoice(1))
        await called_off.abort()
        await called_off.outcome()
        assert await h.send(called_off, Paid(1)) == "closed"
    log.append("mended")
    async with opened(ext) as h:
        async with anyio.create_task_group() as group:  # These two may share a commit.
            group.start_soon(h.send, "i", Paid(2))
            group.start_soon(lambda: h.retry("i", repeat_compensated=False))
        assert await (await h.handle("i")).result() == [1, 2]


async def test_work_that_starts_over_receives_them_again(
    ending, opened, ext, log, invoice, autojump_clock
):
    async with ending(ext) as h:
        handle = await h.start(invoice(3, fails_at=2), id="i")
        for cents in (1, 2, 3):
            await h.send("i", Paid(cents), key=f"e{cents}")
        await handle.outcome()
        log.append("mended")
        await h.drain(0)
        await h.retry("i", repeat_compensated=True)
    async with opened(ext) as h:
        assert await (await h.handle("i")).result() == [1, 2, 3]
        assert h.journal.signals() == []


async def test_work_that_starts_over_goes_without_those_that_were_pruned(
    opened, ext, log, invoice, autojump_clock
):
    async with opened(ext) as h:
        handle = await h.start(invoice(2, fails_at=2), id="i")
        await h.send("i", Paid(1), key="e1")
        await anyio.sleep(100)
        await h.prune(50)
        await h.send("i", Paid(2), key="e2")
        await handle.outcome()
        log.append("mended")
        handle = await h.retry("i", repeat_compensated=True)
        assert [await h.send("i", Paid(n), key=f"e{n}") for n in (1, 3)] == [
            "duplicate",
            "delivered",
        ]
        assert await handle.result() == [2, 3]


async def test_a_young_one_keeps_its_failed_run_from_a_prune(opened, ext, invoice, autojump_clock):
    async with opened(ext) as h:
        await (await h.start(invoice(1, fails_at=0), id="i")).outcome()
        await anyio.sleep(100)
        assert await h.send("i", Paid(1)) == "kept"
        assert await h.prune(50) == 0
        await anyio.sleep(100)
        assert await h.prune(50) == 1


@pytest.mark.parametrize("starts_over", [False, True])
async def test_one_whose_phase_is_aborted_is_shown_and_a_retry_gets_it_once(
    opened, ext, invoice, autojump_clock, starts_over
):
    async with opened(ext) as h:
        handle = await h.start(invoice(1), id="i")
        await h.send("i", Paid(7), key="e")
        await anyio.sleep(1)
        await handle.abort()
        await handle.outcome()
    async with opened(ext) as h:
        (item,) = overview(h.journal, 20).attention
        assert (item.need, item.work.id) == ("signal", "i")
        assert "may have acted on it" in item.why
        assert [signal.value for signal in h.journal.signals()] == ['{"cents":7}']
        assert await (await h.retry("i", repeat_compensated=starts_over)).result() == [7]
        assert overview(h.journal, 20).attention == []


async def test_one_that_comes_during_a_prune_keeps_its_failed_run(
    opened, ext, invoice, autojump_clock, monkeypatch
):
    async def survey_then_send(needs, survey=Needs.survey):
        await survey(needs)
        assert await h.send("i", Paid(1)) == "kept"

    monkeypatch.setattr(Needs, "survey", survey_then_send)
    async with opened(ext) as h:
        await (await h.start(invoice(1, fails_at=0), id="i")).outcome()
        await anyio.sleep(100)
        assert await h.prune(50) == 0


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("inline", [False, True])
async def test_one_that_comes_after_the_deadline_loses_though_the_task_was_busy(
    ending, opened, ext, autojump_clock, inline, restarts
):
    @ext.task
    class Sale(Task[list[int]]):
        ends: datetime
        bids: list[int] = []

        @phase
        async def listen(self, ctx):
            if not inline:
                return Receive(Paid, then=self.take, timeout=self.ends, on_timeout=self.close)
            try:
                return await self.take(ctx, await ctx.receive(Paid, timeout=self.ends))
            except Failed:
                return Done(self.bids)

        @phase
        async def take(self, ctx, paid: Paid):
            self.bids.append(paid.cents)
            await ctx.sleep(100)
            return Next(self.listen)

        @phase
        async def close(self, ctx):
            return Done(self.bids)

    async with ending(ext) as h:
        await h.start(Sale(datetime.fromtimestamp(h.now_ms() / 1000 + 10, UTC)), id="s")
        for cents in (1, 2, 3):
            await h.send("s", Paid(cents))
            await anyio.sleep(7)
        await anyio.sleep(0 if restarts else 500)
    async with opened(ext) as h:
        assert await (await h.handle("s")).result() == [1, 2]
        assert [each.value for each in h.journal.signals()] == ['{"cents":3}']
