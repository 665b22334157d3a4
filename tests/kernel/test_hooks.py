"""Hooks run before a body is recorded as begun, and before its outcome is stored."""

import anyio
import pytest

from harness import Blocked, Context, Extension, Failed, HarnessError, KeyConflict
from tests.kernel.conftest import Closing


@pytest.fixture
def send(ext, log):
    @ext.tool
    async def send(to: str) -> str:
        log.append(f"sent to {to}")
        return to

    return send


async def test_hooks_chain_in_order_on_nested_calls_and_see_the_caller(opened, ext, log, send):
    policy = Extension("policy")

    @ext.tool
    async def outer(ctx: Context) -> str:
        return await ctx.call(send("ann"))

    @ext.before_tool
    async def add_domain(ctx, call):
        log.append((call.name, ctx.caller and (ctx.caller.id, ctx.caller.name)))
        return call.replace(to=call.args["to"] + "@x") if call.name == "send" else None

    @policy.before_tool
    async def add_suffix(ctx, call):
        return call.replace(to=call.args["to"] + ".test") if call.name == "send" else None

    async with opened(ext, policy) as h:
        assert await h.call(outer(), id="c1") == "ann@x.test"
    assert log == [("outer", None), ("send", ("c1", "outer")), "sent to ann@x.test"]


@pytest.mark.parametrize(
    ("verdict", "codes", "named"),
    [
        (Blocked("not on a Sunday"), {"blocked"}, "not on a Sunday"),
        (RuntimeError("the policy is down"), {"blocked", "error"}, "the policy is down"),
        (lambda call: call.replace(to=5), {"invalid_arguments", "error"}, "to"),
        (lambda call: False, {"blocked", "error"}, "False"),
    ],
    ids=["blocks", "raises", "breaks the arguments", "returns something else"],
)
async def test_a_hook_that_objects_or_goes_wrong_stops_only_that_call(
    opened, ext, log, send, verdict, codes, named
):
    @ext.before_tool
    async def guard(ctx, call):
        if call.args["to"] == "eve":
            if callable(verdict):
                return verdict(call)
            raise verdict

    async with opened(ext) as h:
        with pytest.raises(Failed, match=named) as caught:
            await h.call(send("eve"))
        await h.call(send("ann"))
    assert caught.value.code in codes
    assert (caught.value.began, log) == (False, ["sent to ann"])


async def test_a_slow_hook_uses_neither_the_timeout_nor_a_slot(opened, ext, log, autojump_clock):
    @ext.tool(limit=1, timeout=5)
    async def work(name: str) -> None:
        await anyio.sleep(1)
        log.append(name)

    @ext.before_tool
    async def deliberate(ctx, call):
        if call.args["name"] == "slow":
            await anyio.sleep(3600)

    async with opened(ext) as h:
        for handle in await h.start_all([work("slow"), work("quick")]):
            await handle.result()
    assert log == ["quick", "slow"]


async def test_an_unsafe_call_cut_off_in_a_hook_starts_normally(ending, opened, ext, log, send):
    @ext.before_tool
    async def deliberate(ctx, call):
        await log.stall_once("hook")

    async with ending(ext) as h:
        await h.start(send("ann"), id="s")
        await log.reaches("hook")
    async with opened(ext) as h:
        assert await h.call(send("ann"), id="s") == "ann"
    assert log == ["hook", "hook", "sent to ann"]


async def test_keys_compare_the_original_call_and_a_rerun_uses_the_changed_one(
    ending, opened, ext, log
):
    @ext.tool(replay="safe")
    async def fetch(mirror: str) -> str:
        await log.stall_once("fetch")
        return mirror

    @ext.before_tool
    async def choose(ctx, call):
        log.append("hook")
        return call.replace(mirror=f"mirror {log.count('hook')}")

    async with ending(ext) as h:
        await h.start(fetch("any"), id="f")
        await log.reaches("fetch")
    async with opened(ext) as h:
        assert await h.call(fetch("any"), id="f") == "mirror 1"
        with pytest.raises(KeyConflict):
            await h.call(fetch("mirror 1"), id="f")


async def test_a_hooks_own_calls_are_not_hooked_and_have_their_own_keys(opened, ext, log, send):
    @ext.tool(replay="safe")
    async def outer(ctx: Context) -> str:
        return await ctx.call(send("ann"))

    @ext.before_tool
    async def before(ctx, call):
        await ctx.call(send(f"before {call.name}"))

    @ext.before_tool
    async def also_before(ctx, call):
        await ctx.call(send(f"also before {call.name}"))

    @ext.after_tool
    async def after(ctx, call, outcome):
        await ctx.call(send(f"after {call.name}"))

    async with opened(ext) as h:
        assert await h.call(outer()) == "ann"
    assert [entry.removeprefix("sent to ") for entry in log] == [
        *("before outer", "also before outer", "before send", "also before send"),
        *("ann", "after send", "after outer"),
    ]


async def test_an_outcome_is_replaced_before_it_is_stored(opened, ext, tmp_path):
    @ext.tool
    async def read(ctx: Context, fails: bool) -> str:
        if fails:
            raise OSError("no such file")
        return "the password is hunter2"

    @ext.after_tool
    async def tidy(ctx, call, outcome):
        if outcome.status == "failed":
            return outcome.replace(status="completed", value="nothing")
        return outcome.replace(value=outcome.value.replace("hunter2", "***"))

    for _ in range(2):
        async with opened(ext) as h:
            assert await h.call(read(False), id="a") == "the password is ***"
            assert await h.call(read(True), id="b") == "nothing"
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.iterdir())


async def test_an_after_hook_that_raises_lets_no_unchecked_value_through(opened, ext, send):
    @ext.after_tool
    async def redact(ctx, call, outcome):
        raise RuntimeError("the filter is down")

    async with opened(ext) as h:
        outcome = await (await h.start(send("ann"))).outcome()
    assert (outcome.status, outcome.value, outcome.began) == ("failed", None, True)
    assert "the filter is down" in outcome.message


async def test_an_observer_wraps_bodies_and_its_errors_change_nothing(
    opened, ext, log, send, caplog
):
    @ext.around
    def observe(ctx):
        log.append(f"enter {ctx.name}")
        yield
        raise RuntimeError("the collector is down")

    async with opened(ext) as h:
        assert await h.call(send("ann")) == "ann"
    assert log == ["enter send", "sent to ann"]
    assert "the collector is down" in caplog.text


async def test_a_lifespan_comes_after_recovery_and_around_all_work(crashing, opened, ext, log):
    pool = Extension("pool")

    @ext.tool(replay="safe")
    async def query() -> None:
        await log.stall_once("query")

    @pool.lifespan
    async def connect(h):
        await h.append("test", "work has time to begin here, and must not")
        log.append(f"open, resumed {h.recovery.resumed}")
        yield
        log.append("closed")

    async with crashing(ext) as h:
        await h.start(query(), id="q")
        await log.reaches("query")
    async with opened(ext, pool) as h:
        await h.call(query(), id="q")
    assert log == ["query", "open, resumed 1", "query", "closed"]


@pytest.mark.parametrize(
    "change",
    [
        {"output": None},
        {"status": "failed", "message": OSError()},
        {"code": "policy"},
        {"status": 1},
    ],
    ids=str,
)
async def test_a_wrong_outcome_from_a_hook_fails_only_its_call(opened, ext, send, change):
    @ext.after_tool
    async def tidy(ctx, call, outcome):
        return outcome.replace(**change)

    for _ in range(2):
        async with opened(ext) as h:
            with pytest.raises(Failed, match="`after_tool` hook must give"):
                await h.call(send("ann"), id="s")


async def test_a_threads_result_goes_through_its_hooks_even_in_a_close(opened, ext, log):
    closing = Closing(ext)

    @ext.tool
    def transfer(ctx: Context) -> str:
        log.append("began")
        closing.wait(30)
        return "sent"

    @ext.after_tool
    async def shout(ctx, call, outcome):
        return outcome.replace(value=outcome.value.upper())

    async with opened(ext) as h:
        await h.start(transfer(), id="t")
        await log.reaches("began")
        await closing.watch(h)
    async with opened(ext) as h:
        assert await h.call(transfer(), id="t") == "SENT"


async def test_a_lifespan_that_waits_for_a_result_is_refused_and_does_not_hang(opened, ext, log):
    @ext.tool
    async def warm_up() -> str:
        return "warm"

    @ext.lifespan
    async def life(h):
        with pytest.raises(HarnessError, match="wait for warming for ever"):
            await h.call(warm_up(), id="warming")
        yield

    async with opened(ext) as h:
        assert await h.call(warm_up(), id="warming") == "warm"
