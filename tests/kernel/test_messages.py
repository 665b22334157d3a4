"""The first of several things, and messages between hosts and tasks."""

import asyncio
from datetime import UTC, datetime

import anyio
import msgspec
import pytest

from harness import (
    BadValue,
    Context,
    Done,
    Failed,
    First,
    HarnessError,
    KeyConflict,
    Outcome,
    Query,
    Receive,
    Signal,
    Task,
    phase,
)


class Billing(Signal):
    pass


class Paid(Billing):
    cents: int = 0


class Cancel(Signal):
    pass


class Stray(Signal):
    pass


class Total(msgspec.Struct):
    cents: int


class Add(Query[Total]):
    cents: int


def name_of(winner):
    return winner.value if isinstance(winner, Outcome) else type(winner).__name__


@pytest.fixture(params=["parked", "in the body"])
def race(request, ext):
    """A task that races a call of so many seconds against signals and a time, and then again."""

    @ext.tool(replay="safe")
    async def slow(ctx: Context, seconds: int) -> str:
        await ctx.sleep(seconds)
        return "call"

    @ext.task
    class Race(Task[list[str]]):
        seconds: int
        winners: list[str] = []

        @phase
        async def start(self, ctx):
            if len(self.winners) == 2:
                return Done(self.winners)
            rivals = [ctx.start(slow(self.seconds)), Billing | Cancel]
            until = datetime.fromtimestamp(ctx.harness.now_ms() / 1000 + 100, UTC)
            if request.param == "parked":
                return First(rivals, then=self.won, timeout=until, on_timeout=self.late)
            try:
                return await self.won(ctx, await ctx.first(rivals, timeout=until))
            except Failed as failed:
                assert failed.code == "timeout"
                return await self.late(ctx)

        @phase
        async def won(self, ctx, winner: Outcome[str] | Billing | Cancel):
            self.winners.append(name_of(winner))
            return Receive(Stray, then=self.never, timeout=0, on_timeout=self.start)

        @phase
        async def late(self, ctx):
            return await self.won(ctx, Outcome("completed", "time"))

        @phase
        async def never(self, ctx, stray: Stray):
            raise AssertionError

    return Race


@pytest.mark.parametrize(
    ("seconds", "signals", "winners"),
    [
        (50, [], ["call", "call"]),
        (500, [], ["time", "time"]),
        (50, [Paid()], ["Paid", "call"]),
        (500, [Cancel(), Paid()], ["Cancel", "Paid"]),
    ],
)
async def test_the_first_wins_through_a_restart_and_other_signals_stay_queued(
    ending, opened, ext, race, autojump_clock, seconds, signals, winners
):
    async with ending(ext) as h:
        await h.start(race(seconds), id="r")
        await anyio.sleep(10)
    async with opened(ext) as h:
        assert [await h.send("r", signal) for signal in signals] == ["delivered"] * len(signals)
        assert await h.call(race(seconds), id="r") == winners


async def test_a_rerun_sees_the_same_winner(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def order(ctx: Context) -> list[str]:
        first = await ctx.receive(Paid | Cancel)
        await log.stall_once("won")
        return [name_of(first), name_of(await ctx.receive(Paid | Cancel))]

    async with ending(ext) as h:
        await h.send(await h.start(order(), id="o"), Cancel())
        await log.reaches("won")
        await h.send("o", Paid())
    async with opened(ext) as h:
        assert await h.call(order(), id="o") == ["Cancel", "Paid"]


@pytest.mark.only_on("asyncio")
async def test_the_loser_of_the_authors_own_race_loses_in_a_rerun_too(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def order(ctx: Context) -> list[str]:
        waits = [asyncio.create_task(ctx.receive(cls, key=cls.__name__)) for cls in (Cancel, Paid)]
        done, rest = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for loser in rest:
            loser.cancel()
        await ctx.memo("went on", True)
        await log.stall_once("won")
        return [name_of(each.result()) for each in done] + [name_of(await ctx.receive(Cancel))]

    async with ending(ext) as h:
        await h.send(await h.start(order(), id="o"), Paid())
        await log.reaches("won")
        await h.send("o", Cancel())
    async with opened(ext) as h:
        assert await h.call(order(), id="o") == ["Paid", "Cancel"]


@pytest.fixture
def tally(ext, log):
    @ext.task
    class Tally(Task[int]):
        cents: int = 0

        @phase
        async def listen(self, ctx):
            return Receive(Add | Paid | Cancel, then=self.take)

        @phase
        async def take(self, ctx, signal: Add | Paid | Cancel):
            if isinstance(signal, Cancel):
                return Done(self.cents)
            self.cents += signal.cents
            if signal.cents:
                ctx.reply(Total(self.cents) if signal.cents > 0 else "no")
            if signal.cents == 13:
                await log.stall_once("replied")
            return await self.listen(ctx)

    return Tally


async def test_a_signal_that_nothing_takes_is_kept_and_called_unexpected(opened, ext, tally):
    @ext.tool
    async def plain() -> None:
        await anyio.sleep_forever()

    async with opened(ext) as h:
        await h.start_all({"t": tally(), "p": plain()})
        assert [await h.send(id, Stray()) for id in "tp"] == ["unexpected"] * 2
        assert len(h.journal.signals()) == 2
        with pytest.raises(BadValue, match="never receives Stray"):
            await h.request("t", Stray())


async def test_a_send_can_start_its_task_in_the_same_commit(opened, ext, tally):
    async with opened(ext) as h:
        stored = []
        h.on_commit.append(lambda _: stored.append((h.record("t").name, h.journal.signals())))
        assert await h.send("t", Paid(2), key="a", start=tally(10)) == "delivered"
        name, signals = stored[0]
        assert (name, [each.name for each in signals]) == ("Tally", ["Paid"])
        assert await h.send("t", Paid(2), key="a", start=tally(99)) == "duplicate"
        with pytest.raises(BadValue):
            await h.send("u", Paid("x"), start=tally())
        assert h.record("u") is None
        await h.send("t", Cancel())
        assert await (await h.handle("t")).result() == 12


async def test_running_code_sends_exactly_once(ending, opened, ext, log, tally):
    @ext.tool(replay="safe")
    async def pay(ctx: Context) -> list[str]:
        said = [await ctx.send("t", Paid(5), start=tally()), await ctx.send("nobody", Paid())]
        await log.stall_once("sent")
        return [*said, await ctx.send("t", Cancel())]

    async with ending(ext) as h:
        await h.start(pay(), id="p")
        await log.reaches("sent")
    async with opened(ext) as h:
        assert await h.call(pay(), id="p") == ["delivered", "not_found", "delivered"]
        assert await (await h.handle("t")).result() == 5


async def test_a_reply_is_stored_with_the_checkpoint_and_a_key_gives_it_again(
    ending, opened, ext, log, tally
):
    async with ending(ext) as h, anyio.create_task_group() as group:
        assert await h.request("t", Add(2), key="a", start=tally()) == Total(2)
        group.start_soon(lambda: h.request("t", Add(13), key="b"))
        await log.reaches("replied")
        await h.append("test", "time for a reply that doesn't wait to be stored")
        assert h.record("t/@request.b").ended_ms is None
        group.cancel_scope.cancel()
    async with opened(ext) as h:
        assert await h.request("t", Add(13), key="b") == Total(15)
        assert await (await h.handle("t")).state() == tally(15)
        with pytest.raises(KeyConflict):
            await h.request("t", Add(3), key="a")
        await h.send("t", Cancel())
        await h.idle()
        assert await h.request("t", Add(2), key="a") == Total(2)
        with pytest.raises(HarnessError, match="has ended"):
            await h.request("t", Add(1))


@pytest.mark.parametrize(("cents", "why"), [(0, "without a `ctx.reply` to it"), (-1, "aborted")])
async def test_a_request_with_no_fitting_reply_fails(opened, ext, tally, cents, why):
    async with opened(ext) as h:
        with pytest.raises(Failed, match=why):
            await h.request("t", Add(cents), start=tally())
        if cents:
            assert "the reply to Add" in (await (await h.handle("t")).outcome()).message


@pytest.mark.parametrize("names", [True, False])
@pytest.mark.parametrize("between", [Paid(5), Add(5)], ids=["signal", "request"])
async def test_a_reply_never_goes_to_a_later_sender_by_mistake(opened, ext, between, names):
    @ext.task
    class Relay(Task[None]):
        @phase
        async def wait(self, ctx):
            return Receive(Add, then=self.add)

        @phase
        async def add(self, ctx, first: Add):
            second = await ctx.receive(Paid | Add)
            ctx.reply(Total(first.cents + second.cents), to=first if names else None)
            if isinstance(second, Add):
                ctx.reply(Total(0))
            return Done(None)

    replies = {}

    async def ask(signal):
        try:
            replies[signal.cents] = await h.request("r", signal)
        except Failed as failed:
            replies[signal.cents] = failed.message

    async with opened(ext) as h:
        relay = await h.start(Relay(), id="r")
        async with anyio.create_task_group() as group:
            group.start_soon(ask, Add(1))
            while not h.list(name="Add"):
                await h.idle()
            await (ask(between) if isinstance(between, Add) else h.send("r", between))
        if names:
            assert (replies[1], replies.get(5, Total(0))) == (Total(6), Total(0))
        else:
            assert "with `to=`" in (await relay.outcome()).message
            assert all("only with the same key" in reply for reply in replies.values())


async def test_a_tool_replies_at_once(opened, ext):
    @ext.tool(replay="safe")
    async def serve(ctx: Context) -> None:
        while True:
            ctx.reply(Total((await ctx.receive(Add)).cents * 2))

    async with opened(ext) as h:
        assert [await h.request("s", Add(n), start=serve()) for n in (1, 2)] == [Total(2), Total(4)]


async def test_many_receives_in_one_body_are_served_in_order(opened, ext):
    @ext.tool(replay="safe")
    async def collect(ctx: Context) -> dict[int, int]:
        got = {}

        async def receive(n):
            got[n] = (await ctx.receive(Paid, key=f"k{n}")).cents

        async with anyio.create_task_group() as group:
            for n in range(50):
                group.start_soon(receive, n)
        return got

    async with opened(ext, sync="normal") as h:
        handle = await h.start(collect())
        async with anyio.create_task_group() as group:
            for n in range(50):
                group.start_soon(h.send, handle, Paid(n))
        assert sorted((await handle.result()).values()) == list(range(50))


@pytest.mark.parametrize("id", ["half\ud83d", "", 7], ids=["surrogate", "empty", "number"])
async def test_running_code_is_refused_a_send_to_what_is_no_id(opened, ext, id):
    @ext.tool(replay="safe")
    async def tell(ctx: Context) -> None:
        await ctx.send(id, Cancel())

    async with opened(ext) as h:
        outcome = await (await h.start(tell())).outcome()
    assert outcome.exception == "BadValue"
