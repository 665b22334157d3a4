"""Signals are typed, queued for each task, and consumed once."""

import math

import anyio
import pytest

from harness import BadValue, Context, Done, Failed, Receive, Retry, Signal, Task, phase


class Vote(Signal):
    choice: str | None


class Weighed(Signal):
    kilos: float


@pytest.fixture(params=["parked", "in a body"])
def ballot(request, ext):
    """Work that collects `count` votes, by either way of receiving."""

    @ext.task
    class Ballot(Task[list[str]]):
        count: int
        votes: list[str] = []

        @phase
        async def open(self, ctx):
            if request.param == "in a body":
                self.votes = [(await ctx.receive(Vote)).choice for _ in range(self.count)]
            if len(self.votes) == self.count:
                return Done(self.votes)
            return Receive(Vote, then=self.record)

        @phase
        async def record(self, ctx, vote: Vote):
            self.votes.append(vote.choice)
            return await self.open(ctx)

    return Ballot


async def test_signals_are_consumed_once_and_in_order_across_restarts(ending, opened, ext, ballot):
    async with ending(ext) as h:
        handle = await h.start(ballot(4), id="b")
        assert await h.send(handle, Weighed(1.5)) == "delivered"
        assert await h.send("b", Vote("a")) == "delivered"
        await h.idle()
    async with ending() as h:
        assert [await h.send("b", Vote(choice)) for choice in "bc"] == ["delivered"] * 2
    async with opened(ext) as h:
        await h.send("b", Vote("d"))
        assert await h.call(ballot(4), id="b") == ["a", "b", "c", "d"]
        assert [each.name for each in h.journal.signals()] == ["Weighed"]


async def test_send_says_what_became_of_the_signal(ending, opened, ext, ballot):
    async with ending(ext) as h:
        assert await h.send("b", Vote("a")) == "not_found"
        await h.start_all({"b": ballot(2), "other": ballot(1)})
        assert await h.send("b", Vote("a"), key="ann") == "delivered"
        assert await h.send("b", Vote("x"), key="ann") == "duplicate"
        assert await h.send("other", Vote("a"), key="ann") == "delivered"
    async with opened(ext) as h:
        assert await h.send("b", Vote("y"), key="ann") == "duplicate"
        assert await h.send("b", Vote("b"), key="bob") == "delivered"
        assert await h.call(ballot(2), id="b") == ["a", "b"]
        assert await h.send("b", Vote("c")) == "closed"


async def test_one_key_sent_many_times_at_once_is_delivered_once(opened, ext, ballot):
    answers = []

    async def send():
        answers.append(await h.send("b", Vote("a"), key="ann"))

    async with opened(ext) as h:
        await h.start(ballot(2), id="b")
        async with anyio.create_task_group() as nursery:
            for _ in range(5):
                nursery.start_soon(send)
    assert sorted(answers) == ["delivered", *["duplicate"] * 4]


async def test_a_signal_that_cannot_be_stored_is_refused_at_the_sender(opened, ext, ballot):
    async with opened(ext) as h:
        await h.start(ballot(1), id="b")
        with pytest.raises(BadValue, match="kilos"):
            await h.send("b", Weighed(math.nan))
        with pytest.raises(BadValue, match="choice"):
            await h.send("b", Vote(5))
        with pytest.raises(BadValue, match="Signal"):
            await h.send("b", {"choice": "a"})
        await h.send("b", Vote("a"))
        assert await h.call(ballot(1), id="b") == ["a"]


async def test_a_phase_gets_the_same_signal_on_a_retry_and_a_rerun(ending, opened, ext, log):
    @ext.task
    class Count(Task[str]):
        @phase
        async def open(self, ctx):
            return Receive(Vote, then=self.record)

        @phase(retry=Retry(2, delay=0))
        async def record(self, ctx, vote: Vote):
            if ctx.attempt == 1:
                raise OSError("flaky")
            await log.stall_once("recording")
            return Done(vote.choice)

    async with ending(ext) as h:
        await h.start(Count(), id="c")
        await h.send("c", Vote("first"))
        await h.send("c", Vote("second"))
        await log.reaches("recording")
    async with opened(ext) as h:
        assert await h.call(Count(), id="c") == "first"


async def test_timeouts_replay_as_timeouts_and_a_later_wait_gets_the_value(
    ending, opened, ext, autojump_clock
):
    @ext.tool(replay="safe")
    async def patient(ctx: Context) -> list[str | None]:
        seen = []
        for _ in range(3):
            try:
                seen.append((await ctx.receive(Vote, timeout=10)).choice)
            except Failed as failed:
                seen.append(failed.code)
        return seen

    async with ending(ext) as h:
        await h.start(patient(), id="p")
        await anyio.sleep(25)
    async with opened(ext) as h:
        await h.send("p", Vote(None))
        assert await h.call(patient(), id="p") == ["timeout", "timeout", None]


async def test_a_parked_wait_times_out_to_its_phase_or_fails(ending, opened, ext, autojump_clock):
    @ext.task
    class Wait(Task[str]):
        forgiving: bool

        @phase
        async def open(self, ctx):
            late = self.give_up if self.forgiving else None
            return Receive(Vote, then=self.record, timeout=60, on_timeout=late)

        @phase
        async def record(self, ctx, vote: Vote):
            await ctx.sleep(120)
            return Done(vote.choice)

        @phase
        async def give_up(self, ctx):
            return Done("nobody came")

    async with ending(ext) as h:
        await h.start_all({"forgiving": Wait(True), "strict": Wait(False), "met": Wait(True)})
        await anyio.sleep(30)
    async with opened(ext) as h:
        await h.send("met", Vote("in time"))
        assert await h.call(Wait(True), id="forgiving") == "nobody came"
        assert anyio.current_time() == pytest.approx(60, abs=1)
        with pytest.raises(Failed, match="Vote") as caught:
            await h.call(Wait(False), id="strict")
        assert caught.value.code == "timeout"
        assert await h.call(Wait(True), id="met") == "in time"
