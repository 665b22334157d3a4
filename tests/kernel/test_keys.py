"""Ids and keys find the same work again, and what can't be replayed is refused on the first run."""

import anyio
import pytest

from harness import (
    BadValue,
    Call,
    Context,
    Done,
    Extension,
    Failed,
    KeyConflict,
    Next,
    Signal,
    Task,
    phase,
)

AWKWARD = ["1", "=1", "a", "a/1", "a%2F1", "https://x.test/a?b#c", "@abort.1", "\0", "\ud800", " é"]


class Go(Signal):
    pass


@pytest.fixture
def echo(ext, log):
    @ext.tool
    async def echo(value: int | str) -> int | str:
        log.append(value)
        return value

    return echo


async def test_one_id_started_twenty_times_at_once_runs_once(opened, ext, log, echo):
    results = []

    async def call():
        results.append(await h.call(echo(7), id="once"))

    async with opened(ext) as h, anyio.create_task_group() as nursery:
        for _ in range(20):
            nursery.start_soon(call)
    assert (log, results) == ([7], [7] * 20)


async def test_an_id_used_for_other_work_conflicts_naming_both_calls(opened, ext, log, echo):
    @ext.tool
    async def shout(value: str) -> None: ...

    for _ in range(2):
        async with opened(ext) as h:
            assert await h.call(echo("tea"), id="order-1") == "tea"
            with pytest.raises(KeyConflict, match=r"order-1.*echo.*tea.*echo.*jam"):
                await h.call(echo("jam"), id="order-1")
            with pytest.raises(KeyConflict, match=r"order-1.*echo.*shout"):
                await h.start(shout("tea"), id="order-1")
            with pytest.raises(KeyConflict, match="order-1"):
                await h.start_all({"fresh": echo("new"), "order-1": echo("jam")})
            assert await h.handle("fresh") is None
    assert log == ["tea"]


async def test_the_same_arguments_spelled_another_way_do_not_conflict(opened, ext, log):
    @ext.tool
    async def tag(labels: dict[str, int], ids: set[int], loud: bool = False) -> None:
        log.append("ran")

    async with opened(ext) as h:
        await h.call(tag({"a": 1, "b": 2}, {0, 8}), id="t")
        await h.call(tag(ids={8, 0}, loud=False, labels={"b": 2, "a": 1}), id="t")
        await h.call(Call("tag", {"labels": {"a": 1, "b": 2}, "ids": [0, 8]}), id="t")
    assert log == ["ran"]


async def test_a_parameter_added_later_with_a_default_is_not_other_arguments(opened, ext, echo):
    newer = Extension("app")

    @newer.tool(name="echo")
    async def echo_v2(value: str, loud: bool = False) -> str:
        return "ran again"

    async with opened(ext) as h:
        await h.call(echo("tea"), id="e")
    async with opened(newer) as h:
        assert await h.call(echo_v2("tea"), id="e") == "tea"
        with pytest.raises(KeyConflict):
            await h.call(echo_v2("tea", loud=True), id="e")


async def test_default_keys_count_unkeyed_operations_across_phases(ending, opened, ext, log, echo):
    @ext.task
    class Counting(Task[None]):
        @phase
        async def first(self, ctx):
            await ctx.call(echo("a"))
            await ctx.call(echo("b"), key="named")
            await ctx.sleep(0)
            return Next(self.second)

        @phase
        async def second(self, ctx):
            await ctx.call(echo("c"))
            await log.stall_once("second")
            assert await (await ctx.child(1)).result() == "a"
            assert await (await ctx.child("named")).result() == "b"
            assert await ctx.child("never started") is None
            return Done()

    async with ending(ext) as h:
        await h.start(Counting(), id="t")
        await log.reaches("second")
    async with opened(ext) as h:
        await h.call(Counting(), id="t")
        assert [record.id for record in h.journal.below("t")] == ["t/1", "t/2", "t/3", "t/named"]
    assert log == ["a", "b", "c", "second", "second"]


async def test_any_text_is_an_id_or_key_and_none_collide(opened, ext, echo):
    @ext.tool(replay="safe")
    async def outer(ctx: Context, number: int) -> list[int]:
        keyed = [ctx.start(echo(n), key=key) for n, key in enumerate(AWKWARD)]
        assert [await ctx.child(key) for key in AWKWARD] == keyed
        return [number] + [await each.result() for each in [*keyed, ctx.start(echo(-1))]]

    for _ in range(2):
        async with opened(ext) as h:
            for number, id in enumerate(AWKWARD):
                assert await h.call(outer(number), id=id) == [number, *range(len(AWKWARD)), -1]
            assert (await (await h.handle("https://x.test/a?b#c")).result())[0] == 5


@pytest.mark.parametrize("id", ["", 7])
async def test_an_id_must_be_text(opened, ext, echo, id):
    async with opened(ext) as h:
        with pytest.raises(BadValue, match="id must be text"):
            await h.call(echo(1), id=id)


async def test_a_named_key_asked_for_again_in_one_visit_gives_the_same_work(opened, ext, log, echo):
    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> None:
        assert ctx.start(echo(1), key="k") == ctx.start(echo(1), key="k")
        assert await ctx.call(echo(1), key="k") == await ctx.call(echo(1), key="k") == 1
        with pytest.raises(KeyConflict, match="c1/k"):
            await ctx.call(echo(2), key="k")
        with pytest.raises(KeyConflict, match="c1/k"):
            await ctx.sleep(1, key="k")

    async with opened(ext) as h:
        await h.call(outer(), id="c1")
    assert log == [1]


async def test_a_loop_cannot_get_a_stale_result_through_a_named_key(opened, ext, log, echo):
    @ext.task
    class Poll(Task[str]):
        @phase
        async def poll(self, ctx):
            try:
                await ctx.call(echo("status"), key="poll")
            except KeyConflict as conflict:
                return Done(str(conflict))
            return Next(self.poll)

    async with opened(ext) as h:
        assert "p/poll" in await h.call(Poll(), id="p")
    assert log == ["status"]


@pytest.mark.parametrize("way_out", ["mend", "abort"])
async def test_a_conflict_in_a_rerun_phase_blocks_the_task_uncompensated(
    ending, opened, ext, log, echo, way_out
):
    def release(word):
        app = Extension("tasks")

        @app.task
        class Order(Task[str]):
            @phase
            async def pay(self, ctx):
                said = await ctx.call(echo(word))
                await log.stall_once("paid")
                return Done(said)

            async def abort(self, ctx, reason):
                log.append(reason)

        return app

    async with ending(ext, release("tea")) as h:
        await h.start(Call("Order"), id="o")
        await log.reaches("paid")

    async with opened(ext, release("jam")) as h:
        await h.idle()
        assert h.record("o").status == "blocked"
        assert all(part in h.record("o").blocked for part in ("o/1", "tea", "jam"))
        assert log == ["tea", "paid"]
        if way_out == "mend":
            h.registry.install(release("tea"))
            assert await h.call(Call("Order"), id="o") == "tea"
        else:
            await h.abort("o")
            assert (await (await h.handle("o")).outcome()).status == "aborted"
            assert log[-1] == "requested"


async def test_keyed_calls_from_a_nursery_reach_their_callers_in_any_order(
    ending, opened, ext, log, echo
):
    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> dict[str, str]:
        order = "cba" if ctx.restarted else "abc"
        results = {}

        async def fetch(name):
            if position := order.index(name):
                await log.reaches((order, order[position - 1]))
            results[name] = await ctx.call(echo(name.upper()), key=name)
            log.append((order, name))

        async with anyio.create_task_group() as nursery:
            for name in "abc":
                nursery.start_soon(fetch, name)
        await log.stall_once("fetched")
        return results

    async with ending(ext) as h:
        await h.start(outer(), id="c1")
        await log.reaches("fetched")
    async with opened(ext) as h:
        assert await h.call(outer(), id="c1") == {"a": "A", "b": "B", "c": "C"}
    assert [log.count(name) for name in "ABC"] == [1, 1, 1]


OPERATIONS = {
    "call": lambda ctx, **key: ctx.call(Call("echo", {"value": 1}), **key),
    "start": lambda ctx, **key: ctx.start(Call("echo", {"value": 1}), **key).result(),
    "map": lambda ctx, **key: ctx.map([Call("echo", {"value": 1})], **key),
    "sleep": lambda ctx, **key: ctx.sleep(1, **key),
    "receive": lambda ctx, **key: ctx.receive(Go, **key),
    "ask": lambda ctx, **key: ctx.ask(bool, "Sure?", **key),
}


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_an_unkeyed_operation_from_a_nursery_is_refused_on_the_first_run(
    opened, ext, log, echo, operation
):
    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> None:
        async def helper():
            await OPERATIONS[operation](ctx)

        async with anyio.create_task_group() as nursery:
            nursery.start_soon(helper)

    async with opened(ext) as h:
        with pytest.raises(Failed, match="key="):
            await h.call(outer(), id="c1")
        assert (log, list(h.journal.below("c1"))) == ([], [])


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_a_durable_wait_under_the_authors_own_deadline_is_refused(
    opened, ext, echo, operation
):
    @ext.task
    class Hasty(Task[None]):
        @phase
        async def run(self, ctx):
            with anyio.move_on_after(60):
                await OPERATIONS[operation](ctx, key="k")
            return Done()

    async with opened(ext) as h:
        with pytest.raises(Failed, match="timeout="):
            await h.call(Hasty())


async def test_deadlines_that_are_not_the_bodys_own_refuse_nothing(opened, ext, echo):
    @ext.tool(replay="safe", timeout=60)
    async def outer(ctx: Context) -> int:
        with anyio.move_on_after(60):
            await anyio.lowlevel.checkpoint()
        return await ctx.call(echo(1), timeout=60)

    with anyio.fail_after(60):
        async with opened(ext) as h:
            assert await h.call(outer()) == 1


async def test_code_that_never_reruns_may_use_nurseries_and_deadlines(opened, ext, log, echo):
    @ext.tool
    async def outer(ctx: Context) -> None:
        with anyio.fail_after(60):
            async with anyio.create_task_group() as nursery:
                for number in range(3):
                    nursery.start_soon(ctx.call, echo(number))

    async with opened(ext) as h:
        await h.call(outer())
    assert sorted(log) == [0, 1, 2]


@pytest.mark.parametrize("operation", ["sleep", "receive"])
async def test_an_unsafe_tool_cannot_wait_durably(opened, ext, operation):
    @ext.tool
    async def impatient(ctx: Context) -> None:
        await OPERATIONS[operation](ctx)

    async with opened(ext) as h:
        with pytest.raises(Failed, match=r"unsafe.*replay="):
            await h.call(impatient())


async def test_the_first_value_given_to_a_memo_wins(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> list[int]:
        draws = [await ctx.memo("draw", len(log)), await ctx.memo("draw", 99)]
        await log.stall_once("drawn")
        return draws

    async with ending(ext) as h:
        await h.start(outer(), id="c1")
        await log.reaches("drawn")
    async with opened(ext) as h:
        assert await h.call(outer(), id="c1") == [0, 0]
