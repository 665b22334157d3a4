"""Entries that running code publishes, their readers, and the progress of `ctx.map`."""

import json

import anyio
import pytest

from harness import Context, Done, Failed, HarnessError, Next, Retry, Task, phase


def entries(h, stream="news"):
    return [json.loads(event.detail) for event in h.journal.entries(stream)]


async def read(h, until):
    return [json.loads(event.detail) async for event in h.watch(0, stream="news", until=until)]


async def test_an_entry_is_seen_at_once_and_a_restart_repeats_none(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def talk(ctx: Context) -> None:
        for word in ("a", "a", "b"):
            ctx.append("news", word, live=True)
        await log.stall_once("halfway")
        ctx.append("news", "a", live=True)

    async with ending(ext) as h:
        await h.start(talk(), id="t")
        watcher = h.watch(0, stream="news", until="t")
        assert [(await anext(watcher)).detail for _ in range(3)] == ['"a"', '"a"', '"b"']
        await h.append("news", "a")  # Another writer's, which is no repeat of anything.
    with pytest.raises(HarnessError, match="closed while watching t"):
        await anext(watcher)
    async with opened(ext) as h:
        assert await read(h, "t") == ["a", "a", "b", "a", "a"]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [(["ab", "abc", "abcd"], "abcd"), (["abc", "cab", "bacc"], "abcc"), (["a", "b", "ac"], "abc")],
)
async def test_a_retry_may_go_in_any_order_or_leave_entries_out(opened, ext, runs, expected):
    @ext.tool(replay="safe", retry=Retry(3, delay=0))
    def talk(ctx: Context) -> None:
        for word in runs[ctx.attempt - 1]:
            ctx.append("news", word, live=True)
        raise OSError

    async with opened(ext) as h:
        handle = await h.start(talk())
        assert await read(h, handle) == [*expected]
        assert h.record(handle).status == "failed"


async def test_a_retry_in_place_repeats_none_and_each_visit_has_its_own(opened, ext, log):
    @ext.task
    class Talk(Task[None]):
        turns: int = 0

        @phase
        async def turn(self, ctx):
            for stream in ("news", *map(str, range(20))):
                ctx.append(stream, "tick", live=True)
            self.turns += 1
            if self.turns == 2 and not log:
                log.append("failed")
                raise OSError
            return Next(self.turn) if self.turns < 3 else Done()

        async def abort(self, ctx, reason):
            ctx.append("news", "tick", live=True)

    async with opened(ext) as h:
        with pytest.raises(Failed):
            await h.call(Talk(), id="t")
        assert (entries(h), entries(h, "19")) == (["tick"] * 3, ["tick"] * 2)
        await h.retry("t", repeat_compensated=False)
        assert (await read(h, "t"), entries(h, "19")) == (["tick"] * 4, ["tick"] * 3)


async def test_a_reader_stops_with_the_writer_even_if_that_says_nothing(opened, ext, log):
    @ext.tool
    async def silent() -> None:
        await log.stall("running")

    async def abort_it():
        await log.reaches("running")
        await h.abort("s")
        await (await h.handle("s")).outcome()
        await h.append("news", "after its end")

    async with opened(ext) as h, anyio.create_task_group() as group:
        await h.start(silent(), id="s")
        group.start_soon(abort_it)
        assert await read(h, "s") == []
        assert [event.kind async for event in h.watch(0, until="s")][-1] == "ended"
        with pytest.raises(HarnessError, match="no work 'z'"):
            await anext(h.watch(until="z"))


async def test_a_late_reader_gets_every_page(opened, ext):
    @ext.tool
    async def count(ctx: Context) -> None:
        for number in range(1200):
            ctx.append("news", number, live=True)
        ctx.append("news", "with its result")

    async with opened(ext) as h:
        await h.call(count(), id="c")
        assert await read(h, "c") == [*range(1200), "with its result"]


async def test_a_map_counts_beside_the_authors_details(opened, ext, autojump_clock):
    @ext.tool
    async def nap(seconds: int) -> None:
        await anyio.sleep(seconds)

    @ext.tool(replay="safe")
    async def naps(ctx: Context) -> None:
        await ctx.details("napping")
        await ctx.map(map(nap, [1, 2, 9]))

    async with opened(ext) as h:
        handle = await h.start(naps())
        await anyio.sleep(5)
        assert h.record(handle).mapped == 2
        assert (await handle.outcome()).details == "napping"


async def test_a_def_tool_reports_details_without_await(opened, ext):
    @ext.tool
    def load(ctx: Context) -> None:
        ctx.details({"rows": 5})

    async with opened(ext) as h:
        assert (await (await h.start(load())).outcome()).details == {"rows": 5}
