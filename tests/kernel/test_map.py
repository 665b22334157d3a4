"""`ctx.map` runs many works through a window."""

import itertools

import anyio
import pytest

from harness import Context, Failed, NoEffect


@pytest.fixture
def square(ext, log):
    @ext.tool(replay="safe")
    async def square(number: int) -> int:
        log.append(number)
        await anyio.sleep(10 - number % 3)
        if number < 0:
            raise ValueError("negative")
        return number**2

    return square


async def test_results_come_in_order_and_only_a_window_is_in_flight(
    opened, ext, log, square, autojump_clock
):
    @ext.tool(replay="safe")
    async def squares(ctx: Context) -> list[int]:
        assert await ctx.map([]) == []
        return await ctx.map(map(square, range(10)), window=3)

    async with opened(ext) as h:
        handle = await h.start(squares())
        await anyio.sleep(5)
        assert sorted(log) == [0, 1, 2]
        assert await handle.result() == [number**2 for number in range(10)]
        assert h.record(handle).mapped == 10


async def test_a_restart_repeats_only_what_was_in_flight(
    ending, opened, ext, log, square, autojump_clock
):
    @ext.tool(replay="safe")
    async def squares(ctx: Context) -> list[int]:
        return await ctx.map(map(square, range(6)), window=3, key="all")

    async with ending(ext) as h:
        await h.start(squares(), id="s")
        await anyio.sleep(15)
    async with opened(ext) as h:
        assert await h.call(squares(), id="s") == [0, 1, 4, 9, 16, 25]
    assert sorted(log) == [0, 1, 2, 3, 3, 4, 4, 5, 5]


async def test_the_first_failure_stops_an_endless_map(opened, ext, square, autojump_clock):
    @ext.tool(replay="safe")
    async def squares(ctx: Context) -> list[int]:
        return await ctx.map(map(square, itertools.count(3, -1)), window=2)

    async with opened(ext) as h:
        with pytest.raises(Failed, match="negative"):
            await h.call(squares())
        assert h.live() == []


async def test_each_is_given_every_outcome_in_order(opened, ext, square, autojump_clock):
    seen = []

    @ext.tool(replay="safe")
    async def squares(ctx: Context) -> list[int]:
        return await ctx.map(map(square, [3, -1, 2]), each=seen.append)

    async with opened(ext) as h:
        assert await h.call(squares()) == []
    assert [outcome.code or outcome.value for outcome in seen] == [9, "error", 4]


async def test_a_window_of_nothing_is_refused(opened, ext, square):
    @ext.tool(replay="safe")
    async def squares(ctx: Context) -> list[int]:
        return await ctx.map([square(1)], window=0)

    async with opened(ext) as h:
        with pytest.raises(Failed, match="window"):
            await h.call(squares())


async def test_each_can_be_async(opened, ext, square, autojump_clock):
    @ext.tool(replay="safe")
    async def squares(ctx: Context) -> None:
        await ctx.map(map(square, [1, 2]), each=lambda outcome: ctx.call(square(-outcome.value)))

    async with opened(ext) as h:
        with pytest.raises(Failed, match="negative"):
            await h.call(squares())


async def test_a_failure_leaves_no_call_beside_it_in_doubt(opened, ext, autojump_clock):
    @ext.tool(limit=3)
    async def write(row: int) -> None:
        await anyio.sleep(10 if row else 1)
        if not row:
            raise NoEffect("a bad row")

    @ext.tool(replay="safe")
    async def job(ctx: Context) -> None:
        await ctx.map(map(write, range(20)), window=5)

    async with opened(ext) as h:
        outcome = await (await h.start(job())).outcome()
        assert (outcome.status, outcome.in_doubt) == ("failed", False)
        assert [each.status for each in h.list(name="write")] == ["completed"] * 4 + ["failed"]


@pytest.mark.parametrize("culprit", ["a row", "the first window", "the source", "each"])
async def test_no_error_leaves_a_nested_call_in_doubt(opened, ext, log, autojump_clock, culprit):
    @ext.tool
    async def write(number: int) -> None:
        await anyio.sleep(10)
        log.append(number)

    @ext.tool(replay="safe")
    async def row(ctx: Context, number: int) -> None:
        if number:
            await ctx.call(write(number))
            await ctx.call(write(-number))
            await ctx.sleep(1e6)
            log.append("slept")
        await anyio.sleep(1)
        if culprit == "a row":
            raise ValueError(culprit)

    def rows():
        yield from map(row, range(3))
        raise ValueError(culprit)

    def each(outcome):
        raise ValueError(culprit)

    @ext.tool(replay="safe")
    async def job(ctx: Context) -> None:
        window = 4 if culprit == "the first window" else 3
        await ctx.map(rows(), window=window, each=each if culprit == "each" else None)

    async with opened(ext) as h:
        with pytest.raises(Failed, match=culprit):
            await h.call(job())
        assert [record.id for record in h.list() if record.in_doubt] == []
    assert sorted(log) == ([] if culprit == "the first window" else [-2, -1, 1, 2])


async def test_a_function_names_each_work_so_a_rerun_may_take_another_order(
    ending, opened, ext, log, square, autojump_clock
):
    @ext.tool(replay="safe")
    async def squares(ctx: Context) -> list[int]:
        works = map(square, [3, 2, 1] if ctx.restarted else [1, 2, 3])
        return await ctx.map(works, window=1, key=lambda call: str(call.args["number"]))

    async with ending(ext) as h:
        await h.start(squares(), id="s")
        await log.reaches(3)
    async with opened(ext) as h:
        assert await h.call(squares(), id="s") == [9, 4, 1]
        assert h.record("s/=2").status == "completed"
    assert log == [1, 2, 3, 3]
