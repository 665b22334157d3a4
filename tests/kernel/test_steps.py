"""`ctx.step`: a call of a closure, whose code comes from its owner's rerun."""

import threading

import anyio
import msgspec
import pytest

from harness import Approval, Context, Failed, HarnessError, Limit, NoEffect


class Receipt(msgspec.Struct):
    cents: int


def workflow(ext, body):
    @ext.tool(replay="safe")
    async def order(ctx: Context) -> object:
        return await body(ctx)

    return order()


async def test_a_finished_step_is_not_run_again_and_keeps_its_type(ending, opened, ext, log):
    async def body(ctx):
        async def charge() -> Receipt:
            log.append("charged")
            return Receipt(5)

        receipt = await ctx.step("charge", charge, args={"to": Receipt(1)})
        await log.stall_once("paid")
        return receipt.cents

    work = workflow(ext, body)
    async with ending(ext) as h:
        await h.start(work, id="o")
        await log.reaches("paid")
    async with opened(ext) as h:
        assert await h.call(work, id="o") == 5
        assert (h.record("o/1").name, bytes(h.record("o/1").input)) == (
            "charge",
            b'{"to":{"cents":1}}',
        )
    assert log.count("charged") == 1


@pytest.mark.parametrize(
    ("options", "runs", "result"),
    [({}, 1, "interrupted"), ({"replay": "safe"}, 2, "ran"), ({"reconcile": True}, 1, "found")],
)
async def test_a_step_that_is_cut_off_follows_its_options(
    ending, opened, ext, log, options, runs, result
):
    @ext.tool(replay="safe")
    async def charge() -> str:
        raise AssertionError("a tool of the same name has nothing to do with the step")

    async def find(ctx, call):
        return "found"

    async def run():
        await log.stall_once("step")
        return "ran"

    async def body(ctx):
        try:
            return await ctx.step(
                "charge", run, **({"reconcile": find} if result == "found" else options)
            )
        except Failed as failed:
            assert failed.in_doubt
            return failed.code

    work = workflow(ext, body)
    async with ending(ext) as h:
        await h.start(work, id="o")
        await log.reaches("step")
    async with opened(ext) as h:
        assert h.recovery.blocked == 0
        assert await h.call(work, id="o") == result
    assert log.count("step") == runs


async def test_a_step_that_its_owner_no_longer_makes_ends_with_it(ending, opened, ext, log):
    async def body(ctx):
        if not ctx.restarted:
            await ctx.step("charge", lambda: log.stall("step"), on_doubt="hold")

    work = workflow(ext, body)
    async with ending(ext) as h:
        await h.start(work, id="o")
        await log.reaches("step")
    async with opened(ext) as h:
        await h.call(work, id="o")
        assert (h.record("o/1").status, h.record("o/1").in_doubt) == ("aborted", True)


async def test_a_plain_function_runs_in_a_thread_and_a_lambda_may_give_a_coroutine(opened, ext):
    async def here():
        return threading.get_ident()

    async def body(ctx):
        plain = await ctx.step("a", lambda: threading.get_ident())
        return [plain, await ctx.step("b", lambda: here())]

    work = workflow(ext, body)
    async with opened(ext) as h:
        plain, awaited = await h.call(work)
    assert plain != awaited == threading.get_ident()


@pytest.mark.parametrize("takes_it", [True, False])
async def test_a_changed_argument_is_passed_or_else_the_step_is_refused(opened, ext, log, takes_it):
    @ext.before_tool
    async def cap(ctx, call):
        return call.replace(cents=100) if call.name == "pay" else None

    async def pay(cents: int):
        log.append(cents)

    async def body(ctx):
        await ctx.step("pay", pay if takes_it else lambda: pay(9999), args={"cents": 9999})

    work = workflow(ext, body)
    async with opened(ext) as h:
        outcome = await (await h.start(work)).outcome()
    assert log == ([100] if takes_it else [])
    assert takes_it or ("changed `cents`" in outcome.message and not outcome.in_doubt)


async def test_an_approval_of_a_step_outlives_a_restart(ending, opened, ext):
    async def body(ctx):
        return await ctx.step("pay", lambda cents: cents, args={"cents": 9}, approval=True)

    work = workflow(ext, body)
    async with ending(ext) as h:
        await h.start(work, id="o")
        await h.idle()
    async with opened(ext) as h:
        (question,) = h.questions()
        assert (question.tool, question.arguments) == ("pay", {"cents": 9})
        await h.answer(question.id, Approval(True, arguments={"cents": 3}))
        assert await h.call(work, id="o") == 3


async def test_steps_share_a_limit_with_a_tool(opened, ext, log, autojump_clock):
    one = Limit(1)

    async def occupy():
        log.append("in")
        await anyio.sleep(1)
        log.append("out")

    tool = ext.tool(limit=one, name="tool")(occupy)
    work = workflow(ext, lambda ctx: ctx.step("step", occupy, limit=one))
    async with opened(ext) as h:
        for handle in await h.start_all([work, tool(), work]):
            await handle.result()
    assert log == ["in", "out"] * 3


async def test_a_retry_makes_a_failed_step_again_with_the_mended_closure(opened, ext, log):
    async def ship():
        log.append("ship")
        if log.count("ship") == 1:
            raise NoEffect("no van")

    async def body(ctx):
        await ctx.step("charge", lambda: log.append("charge"))
        await ctx.step("ship", ship)

    work = workflow(ext, body)
    async with opened(ext) as h:
        await (await h.start(work, id="o")).outcome()
        await (await h.retry("o")).result()
    assert log == ["charge", "ship", "ship"]


@pytest.mark.parametrize(
    ("step", "why"),
    [
        (lambda ctx: ctx.step("s", anyio.sleep(0)), "write `lambda"),
        (lambda ctx: ctx.step("s", lambda cents: 0), "takes `cents`"),
        (lambda ctx: ctx.step("s", lambda: 0, retries=3), "unknown option 'retries'"),
    ],
)
async def test_a_misuse_is_named(opened, ext, step, why):
    work = workflow(ext, step)
    async with opened(ext) as h:
        with pytest.raises(Failed, match=why):
            await h.call(work)


async def test_a_context_can_name_the_type_of_its_deps(opened, ext):
    @ext.tool(replay="safe")
    async def stock(context: Context[dict[str, int]], item: str) -> int:
        return context.deps[item]

    async with opened(ext, deps={"tea": 3}) as h:
        assert await h.call(stock("tea")) == 3


@pytest.mark.parametrize("on_doubt", ["fail", "hold"])
async def test_a_step_that_was_settled_with_the_wrong_type_can_be_settled_again(
    opened, ext, log, on_doubt
):
    async def body(ctx):
        async def pay() -> Receipt:
            log.append("paid")
            raise TimeoutError

        return (await ctx.step("pay", pay, key="pay", on_doubt=on_doubt)).cents

    work = workflow(ext, body)
    async with opened(ext) as h:
        await h.start(work, id="o")
        await h.idle()
    async with opened() as h:
        await h.settle("o/pay", result="450")
    async with opened(ext) as h:
        if on_doubt == "fail":
            await h.retry("o")
        await h.idle()
        await h.settle("o/pay", result={"cents": "many"})
        await h.idle()
        assert "`settle` it with a result that fits" in h.record("o").blocked
        await h.settle("o/pay", result={"cents": 450})
        assert await h.call(work, id="o") == 450
        with pytest.raises(HarnessError, match="o/pay"):
            await h.settle("o/pay", result={"cents": 1})
    assert log == ["paid"]
