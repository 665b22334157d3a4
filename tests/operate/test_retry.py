"""A retry takes over what earlier runs did, and repeats no unsafe call unless it is told to."""

import itertools
import os
import random
from collections import Counter

import pytest
import trio

from harness import (
    Context,
    Done,
    Extension,
    Failed,
    HarnessError,
    KeyConflict,
    Receive,
    Signal,
    Task,
    phase,
)
from harness.agent import Agent, ModelError
from harness.extend import InDoubt
from harness.testing import ScriptedModel


class Go(Signal):
    word: str


class Shop:
    """Tools, and tasks whose code a test swaps, as a deploy would."""

    def __init__(self, log, handler=None):
        self.ext = ext = Extension("shop")
        self.keys, self.hang, self.refuse = [], set(), set()
        self.order = self.part = None
        shop = self

        @ext.tool
        async def charge(ctx: Context, what: str) -> str:
            shop.keys.append(ctx.idempotency_key)
            if what in shop.refuse:
                raise ConnectionError("declined")
            await log.stall(what) if what in shop.hang else log.append(what)
            return f"paid {what}"

        @ext.tool(replay="safe")
        async def price(what: str) -> int:
            log.append(f"price {what}")
            return 7

        @ext.task
        class Part(Task[object]):
            label: str = ""

            @phase
            async def run(self, ctx):
                return Done(await shop.part(ctx, self.label))

        class Order(Task[object]):
            @phase
            async def run(self, ctx):
                return Done(await shop.order(ctx))

            if handler:

                async def abort(self, ctx, reason):
                    await handler(ctx)

        self.charge, self.price, self.Part, self.Order = charge, price, Part, ext.task(Order)

    def calls(self, *works, then_fails=False):
        """Make the order's code call these in turn."""

        async def order(ctx):
            results = [await ctx.call(work) for work in works]
            if then_fails:
                raise RuntimeError("a bug")
            return results

        self.order = order

    async def fail(self, h, *works):
        self.calls(*works, then_fails=True)
        with pytest.raises(Failed):
            await h.call(self.Order(), id="o")

    async def interrupt(self, crashing, log, what, *before):
        self.calls(*before, self.charge(what))
        self.hang = {what}
        async with crashing(self.ext) as h:
            await h.start(self.Order(), id="o")
            await log.reaches(what)
        self.hang = set()


@pytest.fixture
def shop(log):
    return Shop(log)


@pytest.fixture
def refunding(log):
    async def refund(ctx):
        await ctx.call(shop.charge("refund"))

    shop = Shop(log, refund)
    return shop


async def retried(h, id="o", **options):
    return await (await h.retry(id, **options)).outcome()


async def test_mended_code_goes_on_from_what_was_completed(opened, shop, log):
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.price("tea"), shop.charge("tea"))
    async with opened(shop.ext) as h:
        shop.calls(shop.price("tea"), shop.charge("tea"), shop.charge("tip"))
        outcome = await retried(h)
        assert (outcome.id, outcome.value) == ("o+retry", [7, "paid tea", "paid tip"])
        assert (h.record("o").status, h.record("o").retried_as) == ("failed", "o+retry")
        assert h.record("o+retry").retry_of == "o"
    assert log == ["price tea", "tea", "tip"]


async def test_a_call_that_raised_is_made_again_with_its_idempotency_key(opened, shop, log):
    async with opened(shop.ext) as h:
        shop.refuse = {"tea"}
        await shop.fail(h, shop.charge("tea"))
        shop.refuse = set()
        shop.calls(shop.charge("new"), shop.charge("tea"))
        await retried(h)
    assert log == ["new", "tea"]
    assert shop.keys[0] == shop.keys[2] != shop.keys[1]


async def test_an_interrupted_call_is_repeated_only_when_told(crashing, opened, shop, log):
    await shop.interrupt(crashing, log, "tea", shop.charge("cake"))
    async with opened(shop.ext) as h:
        await h.idle()
        for id in ("o", "o+retry"):
            assert "repeat_interrupted" in (await retried(h, id)).message
        assert log == ["cake", "tea"]
        outcome = await retried(h, "o+retry+retry", repeat_interrupted=True)
    assert outcome.value == ["paid cake", "paid tea"]
    assert log == ["cake", "tea", "tea"]
    assert shop.keys[1] == shop.keys[2]


async def test_leave_to_repeat_does_not_pass_to_the_next_retry(crashing, opened, shop, log):
    await shop.interrupt(crashing, log, "tea")

    async def never_lets_it_begin(ctx):
        await ctx.start(shop.charge("tea")).abort()
        raise RuntimeError("a bug")

    async with opened(shop.ext) as h:
        await h.idle()
        shop.order = never_lets_it_begin
        shop.ext.before_tool(wait_for_ever)
        h.registry.install(shop.ext)
        await retried(h, repeat_interrupted=True)
        shop.ext.before_hooks.clear()
        h.registry.install(shop.ext)
        shop.calls(shop.charge("tea"))
        assert "repeat_interrupted" in (await retried(h, "o+retry")).message
    assert log == ["tea"]


async def wait_for_ever(ctx, call):
    await trio.sleep_forever()


async def test_a_call_that_was_aborted_after_it_began_is_not_repeated(opened, shop, log):
    shop.hang = {"tea"}
    shop.calls(shop.charge("tea"))
    async with opened(shop.ext) as h:
        handle = await h.start(shop.Order(), id="o")
        await log.reaches("tea")
        await handle.abort()
        await handle.outcome()
        assert "repeat_interrupted" in (await retried(h)).message
    assert log == ["tea"]


@pytest.mark.parametrize("kind", ["tool", "task"])
async def test_interrupted_unsafe_root_work_needs_leave(crashing, opened, ext, log, kind):
    @ext.tool
    async def deploy() -> None:
        await log.stall_once("deploy")

    @ext.task(replay="unsafe")
    class Deploy(Task[None]):
        @phase
        async def run(self, ctx):
            return Done(await log.stall_once("deploy"))

    async with crashing(ext) as h:
        await h.start(deploy() if kind == "tool" else Deploy(), id="o")
        await log.reaches("deploy")
    async with opened(ext) as h:
        await h.idle()
        with pytest.raises(HarnessError, match="may have had its effect"):
            await h.retry("o")
        assert (await retried(h, repeat_interrupted=True)).status == "completed"
    assert log == ["deploy", "deploy"]


@pytest.mark.parametrize("cause", ["result", "hook raises", "hook fails it"])
async def test_a_call_that_failed_after_its_body_returned_is_not_repeated(opened, shop, log, cause):
    @shop.ext.tool
    async def mail() -> int:
        log.append("mail")
        return object() if cause == "result" else 1

    async def check(ctx, call, outcome):
        if cause == "hook raises":
            raise RuntimeError("a bug in the hook")
        return outcome.replace(status="failed", code="error")

    if cause != "result":
        shop.ext.after_tool(check)
    async with opened(shop.ext) as h:
        await shop.fail(h, mail())
        for id in ("o", "o+retry"):
            assert "repeat_interrupted" in (await retried(h, id)).message
    assert log == ["mail"]


async def test_calls_are_found_after_the_code_has_reordered_them(opened, shop, log):
    a, b = shop.charge("a"), shop.charge("b")
    async with opened(shop.ext) as h:
        await shop.fail(h, a, b, a)
        shop.calls(shop.price("x"), b, a, a, a)
        await retried(h)
    assert log == ["a", "b", "a", "price x", "a"]


@pytest.mark.parametrize(("before", "after"), [*itertools.permutations(["top", "old", "new"], 2)])
async def test_a_call_is_found_after_the_code_has_moved_it(opened, shop, log, before, after):
    shop.part = lambda ctx, label: ctx.call(shop.charge("tea"))
    places = {"top": shop.charge("tea"), "old": shop.Part("old"), "new": shop.Part("new")}
    async with opened(shop.ext) as h:
        await shop.fail(h, places[before])
        shop.calls(places[after])
        assert (await retried(h)).value == ["paid tea"]
    assert log == ["tea"]


async def test_a_call_can_move_out_of_a_completed_task_of_a_new_version(opened, shop, log):
    shop.part = lambda ctx, label: ctx.call(shop.charge("tea"))
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.Part())
    del shop.ext.definitions["Part"]

    @shop.ext.task(version=2, migrate=lambda state, version: {})
    class Part(Task[None]):
        @phase
        async def run(self, ctx):
            return Done(None)

    async with opened(shop.ext) as h:
        shop.calls(Part(), shop.charge("tea"))
        assert (await retried(h)).value == [None, "paid tea"]
    assert log == ["tea"]


async def test_many_calls_are_found_in_any_order_after_a_parameter_is_added(opened, shop, log):
    @shop.ext.tool(name="mail")
    async def old_mail(to: dict[str, int]) -> None:
        log.append(to["n"])

    async with opened(shop.ext) as h:
        await shop.fail(h, *(old_mail({"n": n, "m": 0}) for n in range(100)))
    del shop.ext.definitions["mail"]

    @shop.ext.tool
    async def mail(to: dict[str, int], urgent: bool = False) -> None:
        log.append(to["n"])

    async with opened(shop.ext) as h:
        shop.calls(*(mail({"m": 0, "n": n}) for n in [*range(99, -1, -1), 100]))
        assert (await retried(h)).status == "completed"
    assert log == list(range(101))


async def test_a_completed_task_is_reused_with_its_calls(opened, shop, log):
    async def part(ctx, label):
        log.append(label)
        return await ctx.call(shop.charge("tea"))

    shop.part = part
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.Part("first"))
        shop.calls(shop.Part("first"), shop.Part("second"))
        await retried(h)
    assert log == ["first", "tea", "second", "tea"]


async def test_two_branches_that_each_make_the_same_call_still_make_two(opened, shop, log):
    broken = {"first"}

    async def part(ctx, label):
        assert label not in broken
        return await ctx.call(shop.charge("tea"))

    async def order(ctx):
        outcomes = [await ctx.start(shop.Part(each)).outcome() for each in ("first", "second")]
        return [outcome.unwrap() for outcome in outcomes]

    shop.part, shop.order = part, order
    async with opened(shop.ext) as h:
        await (await h.start(shop.Order(), id="o")).outcome()
        broken.clear()
        assert (await retried(h)).value == ["paid tea"] * 2
    assert log == ["tea", "tea"]


async def test_an_unsafe_call_whose_arguments_changed_needs_a_new_key(opened, shop, log):
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.charge("100"))
        shop.calls(shop.charge("90"))
        for id in ("o", "o+retry"):
            assert "o/1 was this unsafe call with other" in (await retried(h, id)).message
        shop.order = lambda ctx: ctx.call(shop.charge("90"), key="difference")
        await retried(h, "o+retry+retry")
    assert log == ["100", "90"]


async def test_a_run_that_fails_early_does_not_hide_the_one_before(opened, shop, log):
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.charge("tea"))
        shop.calls(then_fails=True)
        await retried(h)
        shop.calls(shop.charge("tea"))
        assert (await retried(h, "o+retry")).value == ["paid tea"]
    assert log == ["tea"]


async def test_a_run_has_one_retry(opened, shop):
    async with opened(shop.ext) as h:
        await shop.fail(h)
        await h.call(shop.price("x"), id="taken")
        with pytest.raises(KeyConflict):
            await h.retry("o", new_id="taken")
        ids = []

        async def ask(new_id):
            try:
                ids.append((await h.retry("o", new_id=new_id)).id)
            except HarnessError as error:
                assert "only the latest run" in str(error)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, "a")
            nursery.start_soon(ask, "b")
        assert [(await h.retry("o")).id] == ids


async def test_after_a_handler_a_person_says_whether_it_undid_the_calls(opened, refunding, log):
    shop = refunding
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.price("tea"), shop.charge("tea"))
        with pytest.raises(HarnessError, match=r"o/2: say whether it undid"):
            await h.retry("o")
        await retried(h, repeat_compensated=True)
    assert log == ["price tea", "tea", "refund"] * 2
    assert len(set(shop.keys)) == 4


async def test_calls_that_a_handler_did_not_undo_are_reused(opened, refunding, log):
    shop = refunding
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.price("tea"), shop.charge("tea"))
        shop.calls(shop.price("tea"), shop.charge("tea"))
        assert (await retried(h, repeat_compensated=False)).value == [7, "paid tea"]
    assert log == ["price tea", "tea", "refund"]


async def test_safe_calls_that_a_handler_may_have_undone_just_run_again(opened, refunding, log):
    shop = refunding
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.price("tea"))
        shop.calls(shop.price("tea"))
        await retried(h)
    assert log == ["price tea", "refund", "price tea"]


async def test_repeating_what_was_undone_leaves_an_interrupted_call(
    crashing, opened, refunding, log
):
    shop = refunding
    await shop.interrupt(crashing, log, "tea", shop.charge("cake"))
    async with opened(shop.ext) as h:
        await h.idle()
        assert "repeat_interrupted" in (await retried(h, repeat_compensated=True)).message
    assert log == ["cake", "tea", "refund", "cake", "refund"]


async def test_background_work_must_end_before_a_retry(opened, shop, log):
    async def order(ctx):
        ctx.start(shop.charge("mail"), background=True)
        raise RuntimeError("a bug")

    shop.order, shop.hang = order, {"mail"}
    async with opened(shop.ext) as h:
        await (await h.start(shop.Order(), id="o")).outcome()
        with pytest.raises(HarnessError, match="o/1 is still"):
            await h.retry("o")


async def test_a_retry_that_is_cut_off_goes_on_where_it_was(crashing, opened, shop, log):
    tea = shop.charge("tea")

    async def order(ctx):
        await ctx.call(tea)
        await log.stall_once("half-way")
        await ctx.call(tea)
        await ctx.call(tea)

    async with crashing(shop.ext) as h:
        await shop.fail(h, tea, tea)
        shop.order = order
        await h.retry("o")
        await log.reaches("half-way")
    async with opened(shop.ext) as h:
        assert (await retried(h)).status == "completed"
    assert log.count("tea") == 3


async def test_answers_memos_signals_and_metadata_carry_over(opened, shop):
    bug = [RuntimeError("a bug")]

    @shop.ext.task
    class Waits(Task[list]):
        @phase
        async def start(self, ctx):
            return Receive(Go, then=self.end)

        @phase
        async def end(self, ctx, go: Go):
            found = [go.word, await ctx.memo("n", len(bug)), await ctx.ask(bool, "Sure?")]
            if bug:
                raise bug.pop()
            return Done([*found, ctx.metadata["user"]])

    shop.order = lambda ctx: ctx.call(Waits(), key="w")
    async with opened(shop.ext) as h:
        await h.start(shop.Order(), id="o", metadata={"user": "ann"})
        await h.idle()
        await h.send("o/w", Go("now"))
        await h.idle()
        await h.answer(h.questions()[0].id, True)
        await h.idle()
        assert (await retried(h)).value == ["now", 1, True, "ann"]


async def test_an_answer_never_passes_for_another_question(opened, shop):
    async def order(ctx):
        assert not await ctx.ask(bool, prompt)

    shop.order, prompt = order, "Delete one file?"
    async with opened(shop.ext) as h:
        await h.start(shop.Order(), id="o")
        await h.idle()
        await h.answer("o/1", True)
        await h.idle()
        prompt = "Delete all files?"
        await h.retry("o")
        await h.idle()
        assert [question.prompt for question in h.questions()] == [prompt]


async def test_an_agent_that_is_retried_does_not_charge_again(opened, shop, log):
    model = ScriptedModel(shop.charge("tea"), ModelError("the key has expired"))
    clerk = shop.ext.add(Agent("clerk", model=model, tools=[shop.charge]))
    async with opened(shop.ext) as h:
        await (await h.start(clerk("Buy tea"), id="o")).outcome()
        model.lines = (shop.charge("tea"), "Bought.")
        with pytest.raises(HarnessError, match="say whether"):
            await h.retry("o")
        assert (await retried(h, repeat_compensated=False)).value == "Bought."
    assert log == ["tea"]


async def test_only_failed_roots_can_be_retried(opened, shop):
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.price("tea"))
        await h.call(shop.price("tea"), id="fine")
        for id, why in {"o/1": "retry o,", "fine": "is completed", "nil": "no work"}.items():
            with pytest.raises(HarnessError, match=why):
                await h.retry(id)
        h.registry.uninstall("shop")
        with pytest.raises(HarnessError, match="Order is not installed"):
            await h.retry("o")


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 10))))
async def test_no_series_of_edits_crashes_and_retries_repeats_a_call(
    crashing, opened, shop, log, seed
):
    """Each deploy shuffles the same charges among tasks, and each run fails or crashes."""
    dice, plan = random.Random(seed), {}

    async def part(ctx, label):
        for step in plan[label]:
            if step == "bug":
                raise RuntimeError("a bug")
            work = shop.Part(step) if step in plan else shop.charge(step)
            await ctx.start(work, key=step if keyed else None).outcome()
        raise RuntimeError("no task completes, so each runs again")

    shop.part, shop.order = part, lambda ctx: part(ctx, "")
    keyed, id = seed % 2, None
    for _ in range(6):
        plan.clear()
        plan[""] = []
        for label in dice.sample("ABCD", 3):
            dice.choice([*plan.values()]).append(label)
            plan[label] = []
        for step in [*"uvwxyz", "bug", "bug"]:
            steps = dice.choice([*plan.values()])
            steps.insert(dice.randint(0, len(steps)), step)
        shop.hang, shop.refuse = {dice.choice("uvwxyz")}, {dice.choice("uvwxyz")}
        async with crashing(shop.ext) as h, trio.open_nursery() as nursery:

            async def stop_after(wait, *args):
                await wait(*args)
                nursery.cancel_scope.cancel()

            handle = await (h.retry(id) if id else h.start(shop.Order(), id="o"))
            nursery.start_soon(stop_after, handle.outcome)
            nursery.start_soon(stop_after, log.reaches, *shop.hang)
        id, shop.hang = handle.id, set()
        async with opened(shop.ext) as h:
            await h.idle()
    assert set(Counter(log).values()) == {1}


async def test_a_call_that_says_it_is_in_doubt_is_not_repeated(opened, ext, log):
    @ext.tool
    async def pay() -> None:
        log.append("paid")
        raise InDoubt("the line went dead")

    async with opened(ext) as h:
        await (await h.start(pay(), id="p")).outcome()
        with pytest.raises(HarnessError, match="repeat_interrupted"):
            await h.retry("p")
    assert log == ["paid"]
