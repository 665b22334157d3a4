"""Code holds its slot until it returns: borrowing, sharing, changing, priorities and cycles."""

import threading

import anyio
import pytest

from harness import Call, Context, Done, Extension, Failed, Join, Limit, Retry, Sleep, Task, phase


def now():
    return round(anyio.current_time())


async def finish(h, works, **options):
    return [await handle.result() for handle in await h.start_all(works, **options)]


def timed(ext, name, limit, seconds=10):
    async def run(label: str = "") -> int:
        began = now()
        await anyio.sleep(seconds)
        return began

    return ext.tool(name=name, replay="safe", limit=limit)(run)


async def test_a_body_holds_its_slot_through_its_nested_calls(opened, ext, autojump_clock):
    step = timed(ext, "step", None)

    @ext.tool(replay="safe", limit=2)
    async def workflow(ctx: Context) -> int:
        return await ctx.call(step())

    async with opened(ext) as h:
        assert await finish(h, [workflow()] * 5) == [0, 0, 10, 10, 20]


@pytest.mark.parametrize("background", [False, True])
async def test_the_work_below_borrows_the_slot_one_at_a_time(
    opened, ext, autojump_clock, background
):
    one = Limit(1)
    leaf = timed(ext, "leaf", one)

    @ext.tool(replay="safe", limit=one)
    async def branch(ctx: Context) -> list[int]:
        handles = [ctx.start(leaf(), background=background) for _ in range(2)]
        return [await handle.result() for handle in handles]

    async with opened(ext) as h:
        assert await finish(h, [branch(), leaf(), branch()]) == [[0, 10], 20, [30, 40]]


async def test_one_limit_is_shared_and_equal_ones_are_not(opened, ext, autojump_clock):
    shared = Limit(1)
    tools = [
        timed(ext, name, limit) for name, limit in {"a": shared, "b": shared, "c": Limit(1)}.items()
    ]
    async with opened(ext) as h:
        assert await finish(h, [tool() for tool in tools]) == [0, 10, 0]


async def test_a_shared_rate_holds_through_a_restart_with_other_sharers(
    ending, opened, ext, autojump_clock
):
    rate, other = Limit(1, every=60), Extension("other")
    first, later = timed(ext, "z", rate, 0), timed(other, "a", rate, 0)
    async with ending(ext) as h:
        await h.call(first())
    async with opened(ext, other) as h:
        assert await h.call(later()) == 60


@pytest.mark.parametrize(("count", "beginnings"), [(3, [0, 0, 5, 10, 10]), (1, [0, 0, 10, 20, 30])])
async def test_a_changed_limit_applies_at_once_oldest_first(
    opened, ext, autojump_clock, count, beginnings
):
    fetch = timed(ext, "fetch", 2)
    timed(changed := Extension("app"), "fetch", count)
    async with opened(ext) as h:
        handles = await h.start_all([fetch()] * 5)
        await anyio.sleep(5)
        h.registry.install(changed)
        assert [await handle.result() for handle in handles] == beginnings


async def test_a_rate_recovers_from_a_clock_that_was_ahead(opened, ext, autojump_clock):
    fetch = timed(ext, "fetch", Limit(1, every=60), 0)
    async with opened(ext, clock=lambda: anyio.current_time() + 10**8) as h:
        await h.call(fetch())
    async with opened(ext, clock=anyio.current_time) as h:
        assert await finish(h, [fetch()] * 2) == [60, 120]


async def test_a_higher_priority_goes_first_and_is_inherited(ending, opened, ext, autojump_clock):
    row = timed(ext, "row", 1)

    @ext.tool(replay="safe")
    async def load(ctx: Context, rows: int) -> list[int]:
        return await ctx.map([row()] * rows)

    async with ending(ext) as h:
        await h.start(load(50), id="big")
        await anyio.sleep(5)
        await h.start(load(2), id="small", priority=1)
        await anyio.sleep(1)
    async with opened(ext) as h:
        assert await h.call(load(2), id="small") == [6, 16]


async def test_a_limit_on_unfinished_work_counts_parked_tasks_through_a_restart(
    ending, opened, ext, autojump_clock
):
    @ext.task(limit=Limit(2, unfinished=True))
    class Nap(Task[int]):
        depth: int = 0

        @phase
        async def start(self, ctx):
            if self.depth:
                return Join([ctx.start(Nap(self.depth - 1))], then=self.joined)
            return Sleep(100, then=self.wake)

        @phase
        async def joined(self, ctx, outcomes):
            return Done(outcomes[0].unwrap())

        @phase
        async def wake(self, ctx):
            return Done(now())

    works = {"a": Nap(2), "b": Nap(), "c": Nap()}
    async with ending(ext) as h:
        await h.start_all(works)
        await anyio.sleep(50)
    async with opened(ext) as h:
        assert await finish(h, works) == [100, 100, 200]


@pytest.mark.parametrize("gate", ["exclusive", "limit"])
async def test_a_cycle_through_gates_fails_one_call_and_lets_the_rest_finish(opened, ext, gate):
    def account(args):
        return args.account

    options = {gate: account if gate == "exclusive" else Limit(1, per=account)}

    @ext.tool(replay="safe", **options)
    async def credit(account: str) -> None: ...

    @ext.tool(replay="safe", **options)
    async def transfer(ctx: Context, account: str, to: str) -> None:
        await ctx.call(credit(to))

    async with opened(ext) as h:
        handles = await h.start_all([transfer("A", "B"), transfer("B", "A")])
        messages = sorted([(await handle.outcome()).message for handle in handles])
    assert messages[0] == ""
    assert "(blocked): this wait would never end" in messages[1]


async def test_a_wait_with_another_way_out_is_no_cycle(opened, ext, autojump_clock):
    pool = Limit(2)
    slow = timed(ext, "slow", pool)

    @ext.tool(replay="safe", exclusive=lambda args: "key")
    async def locked(ctx: Context) -> int:
        await anyio.sleep(1)
        return await ctx.call(slow())

    @ext.tool(replay="safe", exclusive=lambda args: "key")
    async def needs_key() -> int:
        return now()

    @ext.tool(replay="safe", limit=pool)
    async def pooled(ctx: Context) -> int:
        return await ctx.call(needs_key())

    async with opened(ext) as h:
        assert await finish(h, [locked(), pooled(), slow()]) == [10, 20, 0]


async def test_threads_that_wait_for_threads_are_bounded(opened, ext):
    counts = []

    @ext.tool
    def inner() -> None:
        counts.append(len(waiting))

    @ext.tool
    def outer(ctx: Context) -> None:
        waiting.add(threading.get_ident())
        ctx.call_blocking(inner())
        waiting.remove(threading.get_ident())

    waiting = set()
    async with opened(ext, sync="normal") as h:
        await finish(h, [outer()] * 300)
    assert len(counts) == 300
    assert max(counts) <= 160


async def test_a_limit_can_apply_to_a_block_of_the_code(opened, ext, autojump_clock):
    @ext.tool(replay="safe", limit=Limit(1, every=60))
    async def poll(ctx: Context) -> list[int]:
        times = []
        for _ in range(2):
            async with ctx.limited(None):
                times.append(now())
        return times

    poll.limits_itself = True
    async with opened(ext) as h:
        assert await h.call(poll()) == [0, 60]


async def test_a_drain_begins_no_unsafe_body_but_what_a_running_one_needs(
    opened, ext, log, autojump_clock
):
    @ext.tool(limit=2)
    async def charge(number: int) -> None:
        log.append(number)
        await anyio.sleep(10)

    @ext.tool(replay="safe")
    async def batch(ctx: Context) -> None:
        await ctx.map(charge(number) for number in range(50))

    @ext.tool
    async def close_books(ctx: Context) -> None:
        await anyio.sleep(20)
        await ctx.call(charge(-1))

    async with opened(ext) as h:
        await h.start_all({"batch": batch(), "books": close_books()})
        await anyio.sleep(5)
        assert await h.drain(60)
    assert sorted(log) == [-1, 0, 1]
    async with opened(ext) as h:
        assert h.recovery.interrupted == 0
        await h.call(batch(), id="batch")
    assert len(log) == 51


async def test_a_delayed_start_keeps_its_time_and_counts_its_timeout_from_there(
    ending, opened, ext, autojump_clock
):
    fetch = timed(ext, "fetch", None)
    async with ending(ext) as h:
        await h.start_all({"a": fetch()}, at=100, timeout=20)
        await h.start(fetch(), id="b", at=100, timeout=5)
    async with opened(ext) as h:
        assert await h.call(fetch(), id="a") == 100
        with pytest.raises(Failed, match="timeout"):
            await h.call(fetch(), id="b")


async def test_code_that_is_uninstalled_as_it_runs_keeps_its_place_in_a_shared_limit(
    opened, ext, autojump_clock
):
    one, other = Limit(1), Extension("other")
    leaving, staying = timed(other, "a", one), timed(ext, "b", one)
    async with opened(ext, other) as h:
        await h.start(leaving())
        await anyio.sleep(1)
        h.registry.uninstall(other)
        assert await h.call(staying()) == 10


async def test_work_that_a_handler_left_running_borrows_from_above(opened, ext, autojump_clock):
    one = Limit(1)
    undo = timed(ext, "undo", one)

    @ext.tool(replay="safe")
    async def book() -> None:
        raise ValueError("full")

    @book.on_abort
    async def cancel(ctx: Context, call, reason) -> None:
        ctx.start(undo("room"))
        ctx.start(undo("flight"))

    @ext.tool(replay="safe", limit=one)
    async def trip(ctx: Context) -> str:
        return (await ctx.start(book()).outcome()).status

    async with opened(ext) as h:
        assert await h.call(trip(), id="t") == "failed"
        assert [each.status for each in h.journal.below("t")] == ["failed", *["completed"] * 2]


async def test_a_hooks_arguments_hold_on_every_attempt_under_an_exclusive_key(
    opened, ext, log, autojump_clock
):
    @ext.tool(replay="safe", retry=Retry(4), exclusive=lambda call: "till")
    async def pay(cents: int) -> None:
        log.append(cents)
        assert len(log) == 4

    @ext.before_tool
    async def cap(ctx, call):
        return call.replace(cents=100)

    async with opened(ext) as h:
        await h.call(pay(99_999))
    assert log == [100] * 4


async def test_a_borrower_that_must_still_wait_for_a_rate_is_in_no_cycle(
    opened, ext, autojump_clock
):
    one = Limit(1)
    leaf = timed(ext, "leaf", [one, Limit(1, every=60)])

    @ext.tool(replay="safe", limit=one)
    async def branch(ctx: Context) -> int:
        return await ctx.start(leaf(), background=True).result()

    async with opened(ext) as h:
        assert [await h.call(leaf()), await h.call(branch())] == [0, 60]


@pytest.mark.parametrize("order", [1, -1])
async def test_the_oldest_goes_first_when_two_rates_open_at_once(
    opened, ext, autojump_clock, order
):
    fast, slow = Limit(1, every=10), Limit(1, every=20)
    both, plain = timed(ext, "both", [fast, slow][::order]), timed(ext, "plain", fast)

    async with opened(ext) as h:
        await h.start(both())
        await anyio.sleep(10)
        older = await h.start(both())
        await h.start(plain())
        newer = await h.start(both())
        assert [await older.result(), await newer.result()] == [20, 40]


async def test_a_cycle_is_found_when_a_holder_above_a_lowered_limit_leaves(opened, autojump_clock):
    def release(count):
        ext, left, right = Extension("app"), Limit(count), Limit(1)
        on_left, on_right = timed(ext, "on_left", left), timed(ext, "on_right", right)
        timed(ext, "slow", left, seconds=100)

        @ext.tool(replay="safe", limit=left)
        async def east(ctx: Context) -> str:
            await anyio.sleep(5)
            return (await ctx.start(on_right()).outcome()).status

        @ext.tool(replay="safe", limit=right)
        async def west(ctx: Context) -> str:
            await anyio.sleep(6)
            return (await ctx.start(on_left()).outcome()).status

        return ext

    async with opened(release(2)) as h:
        _, *pair = await h.start_all([Call("slow"), Call("east"), Call("west")])
        await anyio.sleep(1)
        h.registry.install(release(1))
        with anyio.fail_after(1000):
            assert sorted([await each.result() for each in pair]) == ["completed", "failed"]


async def test_a_place_that_was_lent_is_still_lent_after_a_restart(ending, opened, ext, log):
    one = Limit(1, unfinished=True)

    @ext.tool(replay="safe", limit=one)
    async def leaf(name: str) -> None:
        await log.stall(name)

    @ext.tool(replay="safe", limit=one)
    async def branch(ctx: Context) -> None:
        for handle in [ctx.start(leaf("first")), ctx.start(leaf("second"))]:
            await handle.result()

    async with ending(ext) as h:
        await h.start(branch())
        await log.reaches("first")
    async with opened(ext) as h:
        await log.reaches("first", 2)
        await h.append("test", "a commit later")
        await h.append("test", "and another")
    assert log == ["first", "first"]


async def test_a_shared_limit_holds_when_all_its_sharers_go_and_another_comes(
    opened, ext, autojump_clock
):
    one, other = Limit(1), Extension("other")
    old, new = timed(ext, "old", one), timed(other, "new", one)
    async with opened(ext) as h:
        await h.start(old())
        await anyio.sleep(1)
        h.registry.uninstall(ext)
        h.registry.install(other)
        assert await h.call(new()) == 10


async def test_a_shared_rate_holds_when_all_its_sharers_go_and_another_comes(
    opened, autojump_clock
):
    rate, old, new = Limit(1, every=60), Extension("old"), Extension("new")
    first, second = timed(old, "first", rate, 0), timed(new, "second", rate, 0)
    async with opened(old) as h:
        await h.call(first())
        h.registry.uninstall(old)
        h.registry.install(new)
        assert await h.call(second()) == 60


async def test_in_a_drain_queued_work_keeps_no_key_from_running_code(
    opened, ext, log, autojump_clock
):
    @ext.tool(replay="safe", exclusive=lambda args: "key", limit=Limit(1, every=10))
    async def rated(name: str) -> None:
        log.append(name)

    @ext.tool(replay="safe", exclusive=lambda args: "key")
    async def inner() -> None:
        log.append("inner")

    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> None:
        await anyio.sleep(2)
        await ctx.call(inner())

    async with opened(ext) as h:
        await h.call(rated("first"))
        await h.start(rated("queued"))
        await h.start(outer())
        await anyio.sleep(1)
        assert await h.drain(60)
    assert log == ["first", "inner"]
