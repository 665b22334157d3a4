"""Limits on what runs at once: for a definition, for each key, for a period, and exclusively."""

import time

import anyio
import pytest

from harness import Context, Done, Failed, Limit, NoWait, Retry, Sleep, Task, phase


async def finish(h, works):
    return [await handle.result() for handle in await h.start_all(works)]


def now():
    return round(anyio.current_time())


def timed(ext, limit, seconds=10):
    """A tool that takes some time, and returns when it began."""

    @ext.tool(replay="safe", limit=limit)
    async def fetch(host: str) -> int:
        began = now()
        await anyio.sleep(seconds)
        return began

    return fetch


@pytest.mark.parametrize(
    ("limit", "hosts", "beginnings"),
    [
        (2, "aaaaa", [0, 0, 10, 10, 20]),
        (Limit(2, per=lambda args: args.host), "aaabab", [0, 0, 10, 0, 10, 0]),
        ([2, Limit(1, per=lambda args: args.host)], "aabcd", [0, 10, 0, 10, 20]),
        (Limit(2, every=60), "aaaaa", [0, 0, 60, 60, 120]),
        (Limit(1, every=60, per=lambda args: args.host), "aaba", [0, 60, 0, 120]),
        ([1, Limit(2, every=60)], "aaaa", [0, 10, 60, 70]),
    ],
    ids=["count", "per key", "both", "rate", "rate per key", "count and rate"],
)
async def test_bodies_begin_oldest_first_as_their_limits_allow(
    opened, ext, autojump_clock, limit, hosts, beginnings
):
    fetch = timed(ext, limit)
    async with opened(ext) as h:
        assert await finish(h, [fetch(host) for host in hosts]) == beginnings


async def test_a_restart_does_not_refill_a_rate_limit(ending, opened, ext, autojump_clock):
    fetch = timed(ext, Limit(2, every=60), seconds=1)
    async with ending(ext) as h:
        assert await finish(h, [fetch("a"), fetch("a")]) == [0, 0]
    async with opened(ext) as h:
        assert await h.call(fetch("a")) == 60


async def test_a_key_function_that_raises_fails_only_its_call(opened, ext):
    fetch = timed(ext, Limit(1, per=lambda args: args.host[0]), seconds=0)
    async with opened(ext) as h:
        with pytest.raises(Failed, match="IndexError"):
            await h.call(fetch(""))
        assert (await (await h.start(fetch("a"))).outcome()).status == "completed"


async def test_a_parent_that_waits_for_its_own_kind_holds_no_slot(opened, ext, log):
    @ext.task(limit=1)
    class Tree(Task[int]):
        depth: int

        async def occupy(self):
            log.append("in")
            await anyio.lowlevel.checkpoint()
            log.append("out")

        @phase
        async def count(self, ctx):
            await self.occupy()
            branches = [ctx.start(Tree(self.depth - 1)) for _ in range(2 if self.depth else 0)]
            below = sum([await each.result() for each in branches])
            await self.occupy()
            return Done(below + 1)

    async with opened(ext) as h:
        assert await h.call(Tree(3)) == 15
    assert log == ["in", "out"] * 30


async def test_a_slot_comes_back_however_its_holder_or_a_waiter_ends(opened, ext, autojump_clock):
    @ext.tool(replay="safe", limit=1, timeout=10, retry=Retry(2, delay=1000, on=OSError))
    async def use(how: str) -> int:
        if how == "hang":
            await anyio.sleep_forever()
        if how != "work":
            raise OSError if how == "back off" else RuntimeError
        return now()

    async with opened(ext) as h:
        ways = ["hang", "hang", "fail", "back off", "hang", "work"]
        holder, waiter, *_, last = await h.start_all([use(how) for how in ways])
        await anyio.sleep(5)
        await waiter.abort()
        await holder.abort()
        assert await last.result() == 15
        assert not (await waiter.outcome()).began


async def test_unsafe_calls_queued_for_a_slot_have_not_begun(ending, opened, ext, log):
    @ext.tool(limit=1)
    async def send(number: int) -> None:
        log.append(number)
        await log.stall_once("sending")

    async with ending(ext) as h:
        await h.start_all({str(number): send(number) for number in range(4)})
        await log.reaches("sending")
    async with opened(ext) as h:
        codes = [(await (await h.handle(id)).outcome()).code for id in "0123"]
    assert codes == ["interrupted", None, None, None]
    assert [entry for entry in log if entry != "sending"] == [0, 1, 2, 3]


@pytest.fixture
def deploy(ext, log):
    @ext.task(exclusive=lambda task: NoWait(task.env) if task.hurried else task.env)
    class Deploy(Task[None]):
        env: str
        hurried: bool = False

        @phase
        async def roll_out(self, ctx):
            log.append((ctx.id, now()))
            return Sleep(100, then=self.verify)

        @phase
        async def verify(self, ctx):
            return Done()

        async def abort(self, ctx, reason):
            await ctx.sleep(30)

    return Deploy


async def test_an_exclusive_key_is_held_while_parked_and_through_a_restart(
    ending, opened, ext, log, deploy, autojump_clock
):
    works = {"a": deploy("prod"), "b": deploy("prod"), "c": deploy("test"), "d": deploy("prod")}
    async with ending(ext) as h:
        await h.start_all(works)
        await anyio.sleep(150)
    async with opened(ext) as h:
        await finish(h, works)
    assert sorted(log) == [("a", 0), ("b", 100), ("c", 0), ("d", 200)]


async def test_an_exclusive_key_is_held_until_the_handler_has_ended(
    ending, opened, ext, log, deploy, autojump_clock
):
    async with ending(ext) as h:
        await h.start_all({"a": deploy("prod"), "b": deploy("prod"), "c": deploy("prod")})
        await anyio.sleep(10)
        await h.abort("a")
        await h.abort("b")
        await anyio.sleep(10)
    async with opened(ext) as h:
        await h.call(deploy("prod"), id="c")
    assert log == [("a", 0), ("c", 40)]


async def test_an_exclusive_key_is_shared_between_definitions(opened, ext, deploy, autojump_clock):
    @ext.tool(exclusive=lambda args: args.env)
    async def migrate(env: str | None) -> int:
        return now()

    async with opened(ext) as h:
        assert await finish(h, [deploy("prod"), migrate("prod"), migrate(None)]) == [None, 100, 0]


async def test_work_that_will_not_wait_for_a_held_key_fails_as_blocked(
    opened, ext, deploy, autojump_clock
):
    async with opened(ext) as h:
        holder = await h.start(deploy("prod"), id="release-7")
        with pytest.raises(Failed, match="release-7") as caught:
            await h.call(deploy("prod", hurried=True))
        assert (caught.value.code, caught.value.began, now()) == ("blocked", False, 0)
        await holder.result()
        await h.call(deploy("prod", hurried=True))


async def test_a_child_that_needs_its_owners_exclusive_key_does_not_hang(opened, ext, deploy):
    @ext.tool(exclusive=lambda args: "prod")
    async def release(ctx: Context) -> None:
        await ctx.call(deploy("prod"))

    async with opened(ext) as h:
        with pytest.raises(Failed, match="prod"):
            await h.call(release())


async def test_held_work_begins_only_when_released(ending, opened, ext, autojump_clock):
    fetch = timed(ext, 1)
    async with ending(ext) as h:
        await h.start_all({"first": fetch("a"), "second": fetch("a")})
        await anyio.sleep(1)
        assert (await h.hold("first"), await h.hold("second")) == (False, True)
    async with opened(ext) as h:
        await anyio.sleep(99)
        assert h.record("second").status == "held"
        assert await h.release("second")
        assert await h.call(fetch("a"), id="second") == 100


async def test_calls_that_wait_for_a_thread_have_not_begun(ending, opened, ext, log):
    @ext.tool
    def send(ctx: Context) -> None:
        log.append("began")
        while ctx.deps and not ctx.cancelled:
            time.sleep(0.005)
        if ctx.deps:
            raise InterruptedError

    async with ending(ext, deps="hang") as h:
        await h.start_all({str(n): send() for n in range(50)})
        await log.reaches("began", 40)
    async with opened(ext) as h:
        await h.idle()
        assert (h.recovery.interrupted, len(h.list(status="completed"))) == (40, 10)


async def test_threads_that_wait_for_other_threads_do_not_use_them_all_up(opened, ext):
    @ext.tool
    def inner() -> int:
        return 1

    @ext.tool
    def outer(ctx: Context) -> int:
        return ctx.call_blocking(inner())

    async with opened(ext) as h:
        assert await finish(h, [outer() for _ in range(100)]) == [1] * 100


async def test_a_call_that_could_queue_never_runs_ahead_of_its_record(opened, ext, log):
    @ext.tool(replay="safe", limit=1)
    async def peek() -> bool:
        return log[0].record("p") is not None

    async with opened(ext) as h:
        log.append(h)
        assert await h.call(peek(), id="p")


@pytest.mark.parametrize("first", ["install", "release"])
async def test_held_work_whose_code_was_missing_can_still_be_released(
    opened, ext, first, autojump_clock
):
    fetch = timed(ext, 1)
    async with opened(ext) as h:
        await h.start_all({"first": fetch("a"), "second": fetch("a")})
        assert await h.hold("second")
    async with opened() as h:
        if first == "install":
            h.registry.install(ext)
            await h.idle()
            assert h.record("second").status == "held"
        assert await h.release("second")
        h.registry.install(ext)
        assert (await (await h.handle("second")).outcome()).status == "completed"
