"""A deploy overrules no person, and one on the wrong event loop fails nothing."""

import asyncio
import uuid

import anyio
import pytest
import trio
from pydantic import BaseModel, Field

import harness
from harness import (
    Blocked,
    Call,
    Context,
    Done,
    Extension,
    KeyConflict,
    NoEffect,
    Retry,
    Task,
    aio,
    phase,
)


def payments(log, approval):
    ext = Extension("app")

    @ext.tool(approval=approval)
    async def pay(cents: int) -> None:
        log.append(cents)

    return ext


@pytest.mark.parametrize("rule", [False, lambda call: False])
@pytest.mark.parametrize("granted", [False, True])
async def test_an_approval_that_was_asked_for_outlasts_its_rule(ending, opened, log, rule, granted):
    async with ending(payments(log, True)) as h:
        await h.start(Call("pay", {"cents": 500}), id="p")
        await h.idle()
    async with opened(payments(log, rule)) as h:
        await h.idle()
        (question,) = h.questions()
        assert not log
        await h.answer(question.id, granted)
        outcome = await (await h.handle("p")).outcome()
    assert (outcome.code, log) == ((None, [500]) if granted else ("blocked", []))


async def test_a_call_waits_for_the_hook_that_asked_about_it(opened, log):
    ext, guard = payments(log, False), Extension("guard")

    @guard.before_tool
    async def check(ctx, call):
        if not await ctx.ask(bool, "Pay?"):
            raise Blocked("no")

    async with opened(ext, guard) as h:
        await h.start(Call("pay", {"cents": 500}), id="p")
        await h.idle()
        (question,) = h.questions()
    async with opened(ext) as h:
        await h.answer(question.id, False)
        await h.idle()
        assert "restore the hook" in h.record("p").blocked
    async with opened(ext, guard) as h:
        assert (await (await h.handle("p")).outcome()).code == "blocked"
    assert not log


async def test_an_approval_shows_a_models_defaults_and_holds_only_for_those(opened, log):
    def release(price):
        ext = Extension("app")

        class Payment(BaseModel):
            cents: int = price

        @ext.tool(approval=True)
        async def pay(payment: Payment) -> None:
            log.append((payment.cents, payment.model_fields_set))

        return ext

    async with opened(release(500)) as h:
        await h.start(Call("pay", {"payment": {}}), id="p")
        await h.idle()
        (old,) = h.questions()
        assert old.arguments == {"payment": {"cents": 500}}
    async with opened(release(1000)) as h:
        await h.answer(old.id, True)
        await h.idle()
        (new,) = h.questions()
        assert (new.arguments, log) == ({"payment": {"cents": 1000}}, [])
        await h.answer(new.id, True)
        await h.idle()
    assert log == [(1000, set())]


async def test_a_deploy_in_the_pause_before_an_attempt_blocks(opened, log, autojump_clock):
    def release(calls):
        ext = payments(log, False)

        @ext.task
        class Order(Task[None]):
            @phase(retry=Retry(3, delay=10))
            async def pay(self, ctx):
                for cents in calls:
                    await ctx.call(Call("pay", {"cents": cents}))
                if ctx.attempt == 1:
                    raise ConnectionError
                return Done()

            async def abort(self, ctx, reason):
                log.append("refund")

        return ext

    async with opened(release([500])) as h:
        await h.start(Call("Order"), id="o")
        await h.idle()
    async with opened(release([1, 500])) as h:
        await anyio.sleep(100)
        assert h.record("o").blocked_by == "rerun"
    async with opened(release([500])) as h:
        await (await h.handle("o")).result()
    assert log == [500]


@pytest.mark.parametrize("where", ["phase", "body"])
def test_work_on_the_wrong_event_loop_waits_for_the_right_one(location, ext, log, where):
    @ext.tool
    async def charge() -> None:
        await asyncio.sleep(0.001)
        log.append("charge")

    @charge.reconcile(after=0)
    async def find(ctx, call):
        raise NoEffect

    @ext.task
    class Order(Task[None]):
        @phase
        async def pay(self, ctx: Context):
            if where == "phase":
                await asyncio.sleep(0.001)
            return Done(await ctx.call(charge()))

        async def abort(self, ctx, reason):
            log.append("refund")

    async def run(opener, *, starts=False):
        async with opener(location, ext) as h:
            if starts:
                await h.drain(0)
                await h.start(Order(), id="o")
            await h.idle()
            return [each.blocked for each in h.live() if each.blocked]

    asyncio.run(run(aio.open_harness, starts=True))
    for _ in range(2):
        (why,) = trio.run(run, harness.open_harness)
        assert "`--asyncio`" in why
    assert (asyncio.run(run(aio.open_harness)), log) == ([], ["charge"])


class Payment(BaseModel):
    cents: int
    tags: list[str] = Field(default_factory=lambda: ["web"])
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


@pytest.mark.parametrize("typed", [False, True])
async def test_a_request_is_the_same_whatever_defaults_were_made_for_it(opened, ext, typed):
    @ext.tool
    async def pay(payment: Payment) -> uuid.UUID:
        return payment.id

    def request(**fields):
        return pay(Payment(**fields)) if typed else Call("pay", {"payment": fields})

    async with opened(ext) as h:
        first = await h.call(request(cents=1, tags=[]), id="p")
        assert await h.call(request(cents=1, tags=[]), id="p") == first
        for other in (
            {"cents": 2, "tags": []},
            {"cents": 1},
            {"cents": 1, "tags": [], "id": uuid.uuid4()},
        ):
            with pytest.raises(KeyConflict):
                await h.call(request(**other), id="p")
