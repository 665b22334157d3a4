"""Wrong or older code may block work, and never fails it, compensates for it or loses its data."""

from contextlib import suppress

import anyio
import msgspec
import pytest

from harness import (
    Call,
    Context,
    Done,
    Extension,
    HarnessError,
    JournalError,
    NoEffect,
    Receive,
    Signal,
    Sleep,
    Task,
    phase,
)
from tests.kernel.conftest import open_harness

KNOWN, MORE = [("cents", int)], [("cents", int), ("currency", str, "EUR")]


class Go(Signal):
    pass


async def status_of(h, id="o"):
    await h.idle()
    return h.record(id).status


async def result_of(h, id="o"):
    return await (await h.handle(id)).result()


@pytest.mark.parametrize("careless", [False, True])
async def test_a_rerun_that_asks_for_other_work_blocks_even_if_it_catches_that(
    ending, opened, ext, log, careless
):
    @ext.tool
    async def note(what: str) -> None:
        log.append(what)

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> None:
        try:
            await ctx.call(note(ctx.deps))
        except HarnessError:
            if not careless:
                raise
            await ctx.call(note("fallback"))
        await log.stall_once("waiting")

    @order.on_abort
    async def undo(ctx, call, reason):
        log.append("refund")

    async with ending(ext, deps="charge") as h:
        await h.start(order(), id="o")
        await log.reaches("waiting")
    async with opened(ext, deps="check") as h:
        assert await status_of(h) == "blocked"
    async with opened(ext, deps="charge") as h:
        await result_of(h)
    assert log == ["charge", "waiting", "waiting"]


def version(fields, where):
    """Code that keeps a value with these fields in one of the places where values are stored."""
    ext, Money = Extension("app"), msgspec.defstruct("Money", fields, bases=(Signal,))
    money = Money(5, "USD") if fields is MORE else Money(*[5] * len(fields))

    @ext.tool
    async def quote() -> Money:
        return money

    @ext.task
    class Order(Task[object]):
        kept: Money | None = None

        @phase
        async def start(self, ctx):
            self.kept = money if where == "field" else None
            if where in ("field", "signal"):
                return Receive(Go, then=self.second)
            if where == "memo":
                got = await ctx.memo("money", money)
            else:
                got = await (ctx.call(quote()) if where == "result" else ctx.ask(Money, "Price?"))
            await ctx.receive(Go)
            return Done(msgspec.to_builtins(got))

        @phase
        async def second(self, ctx, go: Go):
            if where == "signal":
                return Receive(Money, then=self.paid, timeout=1)
            return Done(msgspec.to_builtins(self.kept))

        @phase
        async def paid(self, ctx, signal: Money):
            return Done(msgspec.to_builtins(signal))

    return ext, money


@pytest.mark.parametrize("unfit", [KNOWN, [*MORE[:1], ("currency", int)]], ids=["older", "wrong"])
@pytest.mark.parametrize("where", ["field", "result", "signal", "answer", "memo"])
async def test_a_value_that_the_code_cannot_read_whole_is_kept_and_blocks(
    opened, autojump_clock, where, unfit
):
    (new, money), (old, _) = version(MORE, where), version(unfit, where)
    async with opened(new) as h:
        await h.start(Call("Order"), id="o")
        await h.idle()
        if where == "signal":
            await h.send("o", money)
        elif where == "answer":
            await h.answer(h.questions()[0].id, money)
        await h.idle()
    async with opened(old) as h:
        await h.send("o", Go())
        await anyio.sleep(100)
        assert await status_of(h) == "blocked"
    async with opened(new) as h:
        assert await result_of(h) == {"cents": 5, "currency": "USD"}


async def test_a_rollback_in_a_running_harness_drops_no_field_of_a_result(opened, autojump_clock):
    (new, _), (old, _) = version(MORE, "result"), version(KNOWN, "result")
    reader = Extension("reader")

    @reader.tool(replay="safe")
    async def read(ctx: Context) -> object:
        await ctx.sleep(10)
        return msgspec.to_builtins(await (await ctx.harness.handle("q")).result())

    async with opened(new, reader) as h:
        await h.call(Call("quote"), id="q")
        await h.start(read(), id="o")
        h.registry.install(old)
        await anyio.sleep(100)
        assert await status_of(h) == "blocked"
        h.registry.install(new)
        assert await result_of(h) == {"cents": 5, "currency": "USD"}


async def test_a_signal_that_no_code_will_read_can_be_discarded(opened, autojump_clock):
    (_, money), (old, plain) = version(MORE, "signal"), version(KNOWN, "signal")
    async with opened(old) as h:
        await h.start(Call("Order"), id="o")
        assert not await h.discard("o")
        for signal in (money, plain, Go()):
            await h.send("o", signal)
        assert await status_of(h) == "blocked"
        assert await h.discard("o")
        assert await result_of(h) == {"cents": 5}


@pytest.mark.parametrize("reconciles", [False, True])
async def test_a_restored_backup_repeats_nothing_that_its_original_went_on_to_do(
    opened, ext, tmp_path, autojump_clock, reconciles
):
    charges = {}

    @ext.tool(on_doubt="hold")
    async def charge(ctx: Context, month: int) -> None:
        assert charges.setdefault(ctx.idempotency_key, []) == []
        charges[ctx.idempotency_key].append(month)

    async def find(ctx, call):
        if ctx.idempotency_key not in charges:
            raise NoEffect

    @ext.task
    class Subscription(Task[None]):
        month: int = 0

        @phase
        async def bill(self, ctx):
            await ctx.call(charge(self.month), key=f"month-{self.month}")
            self.month += 1
            return Sleep(100, then=self.bill) if self.month < 4 else Done()

    if reconciles:
        charge.reconcile(find)
    async with opened(ext) as h:
        await h.start(Subscription(), id="o")
        await anyio.sleep(50)
        await h.backup(backup := tmp_path / "backup.db")
        await anyio.sleep(100)
        assert not await h.restore()
    with pytest.raises(JournalError, match="is a backup"):
        async with open_harness(backup, ext):
            pass
    async with open_harness(backup, paused=True) as h:
        assert await h.restore()
    async with open_harness(backup, ext) as h:
        await h.call(charge(-1))  # New work is not the original's.
        if not reconciles:
            assert await status_of(h, "o/month-1") == "blocked"
            await h.settle("o/month-1", result=None)
        await anyio.sleep(150)
        assert h.record("o/month-2").blocked_by == "doubt"
        await h.retry("o", ignore_restore=True)
        await result_of(h)
    assert sorted(charges.values()) == [[-1], [0], [1], [2], [3]]


async def test_blocked_work_whose_sleep_is_over_rests_until_its_deadline(
    opened, ext, autojump_clock
):
    @ext.task
    class Nap(Task[None]):
        @phase
        async def start(self, ctx):
            return Sleep(10, then=self.start)

    async with opened(ext) as h:
        await h.start(Nap(), id="o", timeout=100)
        await h.idle()
    async with opened() as h:
        await anyio.sleep(50)
        assert h.next_due_ms() - h.now_ms() == 50_000


async def test_a_refused_drain_leaves_the_harness_as_it_was(opened, ext):
    @ext.tool
    async def charge() -> int:
        return 1

    async with opened(ext) as h:
        with pytest.raises(HarnessError):
            await h.drain("soon")
        assert await h.call(charge()) == 1


async def test_an_exception_that_cannot_be_described_fails_only_its_own_call(opened, ext):
    class Odd(Exception):
        def __str__(self):
            raise RuntimeError("no words")

    @ext.tool
    async def work(odd: bool) -> int:
        if odd:
            raise Odd
        return 1

    async with opened(ext) as h:
        outcome = await (await h.start(work(True))).outcome()
        assert (outcome.code, outcome.exception) == ("error", "Odd")
        assert await h.call(work(False)) == 1


@pytest.mark.only_on("asyncio")
@pytest.mark.parametrize("aborted", [False, True])
async def test_a_close_ends_the_wait_of_code_that_swallowed_its_cancellation(
    opened, ext, log, aborted
):
    @ext.tool(replay="safe")
    async def child() -> None:
        await log.stall("child")

    @ext.tool(replay="safe")
    async def stubborn(ctx: Context) -> None:
        handle = ctx.start(child(), background=True)
        with suppress(anyio.get_cancelled_exc_class()):
            await anyio.sleep_forever()
        log.append("swallowed")
        await handle.outcome()

    async with opened(ext) as h:
        await h.start(stubborn(), id="s")
        await log.reaches("child")
        if aborted:
            await h.abort("s")
            await log.reaches("swallowed")
    assert log == ["child", "swallowed"]
