"""`retry` reopens failed work under its id. A guess may block it, and never repeats or skips."""

import random
from collections import Counter

import anyio
import pytest

from harness import (
    BadValue,
    Call,
    Context,
    Done,
    Extension,
    Failed,
    Handle,
    HarnessError,
    Join,
    Next,
    NoEffect,
    Receive,
    Signal,
    Sleep,
    Task,
    phase,
)


class Go(Signal):
    word: str = ""


class Shop:
    """Tools, and tasks whose code a test swaps, as a deploy would."""

    def __init__(self, ext, log, refunds=False):
        self.keys, self.hang, self.refuse, self.lose = [], set(), set(), set()
        self.ext, self.order, self.part, shop = ext, None, None, self

        @ext.tool
        async def charge(ctx: Context, what: str) -> str:
            shop.keys.append(ctx.idempotency_key)
            if what in shop.refuse:
                raise NoEffect("declined")
            await log.stall(what) if what in shop.hang else log.append(what)
            if what in shop.lose:
                raise TimeoutError("no reply")
            return f"paid {what}"

        @ext.tool(replay="safe")
        async def part(ctx: Context, label: str) -> object:
            return await shop.part(ctx, label)

        class Order(Task[object]):
            @phase
            async def run(self, ctx):
                return Done(await shop.order(ctx))

            if refunds:

                async def abort(self, ctx, reason):
                    await ctx.call(charge("refund"))

        self.charge, self.Part, self.Order = charge, part, ext.task(Order)

    def calls(self, *works, then_fails=False):
        """Make the order's code call these in turn. A pair has a key too."""

        async def order(ctx):
            pairs = (work if isinstance(work, tuple) else (work, None) for work in works)
            results = [await ctx.call(work, key=key) for work, key in pairs]
            if then_fails:
                raise RuntimeError("a bug")
            return results

        self.order = order

    async def fail(self, h, *works):
        self.calls(*works, then_fails=True)
        with pytest.raises(Failed):
            await h.call(self.Order(), id="o")


@pytest.fixture
def shop(ext, log):
    return Shop(ext, log)


async def retried(h, id="o", **options):
    return await (await h.retry(id, **options)).outcome()


async def blocked(h, **options):
    await h.retry("o", **options)
    await h.idle()
    return h.record("o").blocked


async def test_mended_code_goes_on_under_the_same_id_with_its_history(opened, shop, log):
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.charge("tea"))
    async with opened(shop.ext) as h:
        old = await h.handle("o")
        shop.calls(shop.charge("tea"), shop.charge("tip"))
        assert (await h.retry("o")).id == "o"
        assert await old.result() == ["paid tea", "paid tip"]
        kinds = [event.kind for event in h.journal.history(h.record("o"))]
        assert (kinds[0], kinds.count("ended"), "reopened" in kinds) == ("started", 2, True)
        assert not h.list(status="failed")
    assert log == ["tea", "tip"]


async def test_a_call_with_no_effect_is_made_again_with_its_key_or_replaced(opened, shop, log):
    async with opened(shop.ext) as h:
        shop.refuse = {"tea"}
        await shop.fail(h, shop.charge("tea"))
        await retried(h)
        shop.part = lambda ctx, label: ctx.call(shop.charge(label))
        shop.calls(shop.Part("coffee"))
        assert (await retried(h)).value == ["paid coffee"]
        assert [record.id for record in h.list(name="part")] == ["o/1"]
    assert log == ["coffee"]
    assert shop.keys[0] == shop.keys[1] != shop.keys[2]


async def test_a_call_that_is_replaced_gets_another_idempotency_key(opened, shop):
    async with opened(shop.ext) as h:
        shop.refuse = {"tea"}
        await shop.fail(h, shop.charge("tea"))
        shop.calls(shop.charge("coffee"))
        await retried(h)
    assert len(set(shop.keys)) == 2


@pytest.mark.parametrize(
    ("way", "result", "charges"),
    [("result", "found", 1), ("no effect", "paid tea", 2), ("order", "paid tea", 2)],
)
async def test_a_call_in_doubt_must_be_settled_or_ordered_again(
    opened, shop, log, way, result, charges
):
    async with opened(shop.ext) as h:
        shop.lose = {"tea"}
        await shop.fail(h, shop.charge("tea"))
        shop.lose = set()
        shop.calls(shop.charge("tea"))
        before = h.list()
        with pytest.raises(HarnessError, match="o/1 is in doubt"):
            await h.retry("o")
        assert h.list() == before
        if way != "order":
            await h.settle(
                "o/1", **({"result": "found"} if way == "result" else {"no_effect": True})
            )
        assert (await retried(h, repeat_interrupted=way == "order")).value == [result]
    assert (len(log), len(set(shop.keys))) == (charges, 1)


async def test_a_reconcile_that_was_added_since_is_asked_first(opened, shop, log):
    async with opened(shop.ext) as h:
        shop.lose = {"tea"}
        await shop.fail(h, shop.charge("tea"))

        @shop.charge.reconcile
        async def find(ctx, call):
            return "found"

        shop.calls(shop.charge("tea"))
        assert (await retried(h)).value == ["found"]
    assert log == ["tea"]


async def test_an_order_to_repeat_is_for_one_beginning(opened, shop, log):
    async with opened(shop.ext) as h:
        shop.lose = {"tea"}
        await (await h.start(shop.charge("tea"), id="o")).outcome()
        assert (await retried(h, repeat_interrupted=True)).in_doubt
        with pytest.raises(HarnessError, match="in doubt"):
            await h.retry("o")
    assert log == ["tea", "tea"]


@pytest.mark.parametrize("depth", [0, 1])
async def test_other_arguments_at_the_key_of_an_effect_block(opened, shop, log, depth):
    work = shop.Part if depth else shop.charge

    async def part(ctx, label):
        await ctx.call(shop.charge(label))
        assert mended

    shop.part, mended = part, False
    async with opened(shop.ext) as h:
        await shop.fail(h, work("100"))
        shop.calls(work("90"))
        assert "KeyConflict" in await blocked(h)
    shop.calls(work("100"))
    mended = True
    async with opened(shop.ext) as h:
        await h.call(shop.Order(), id="o")
    assert log == ["100"]


@pytest.mark.parametrize("way_out", ["mend", "ignore"])
async def test_an_effect_that_is_not_asked_for_blocks_new_unsafe_calls(
    ending, opened, shop, log, way_out
):
    shop.part = lambda ctx, label: ctx.call(shop.charge("tea"))
    async with ending(shop.ext) as h:
        await shop.fail(h, (shop.Part(""), "old"))
        shop.calls((shop.charge("tea"), "moved"))
        assert "o/old had an effect" in await blocked(h)
    if way_out == "mend":
        shop.calls((shop.Part(""), "old"))
    async with opened(shop.ext) as h:
        await h.idle()
        if way_out == "ignore":
            assert (h.record("o").status, log) == ("blocked", ["tea"])
            await h.retry("o", ignore_unaccounted=True)
        assert await h.call(shop.Order(), id="o") == ["paid tea"]
    assert log == ["tea"] * (1 if way_out == "mend" else 2)


async def test_a_restart_lifts_a_block_by_an_effect_whose_cause_is_gone(ending, opened, shop):
    def code(replay):
        class Parcel(Task[None]):
            @phase
            async def pack(self, ctx):
                return Receive(Go, then=self.send)

            @phase
            async def send(self, ctx, go: Go):
                return Done(None)

        (extension := Extension("parcels")).task(replay=replay)(Parcel)
        return extension

    async def order(ctx):
        ctx.start(Call("Parcel", {}), key="new", background=True)
        await ctx.receive(Go, key="go")

    async with ending(shop.ext, code("unsafe")) as h:
        await shop.fail(h, shop.charge("tea"))
        shop.order = order
        assert "o/1 had an effect" in await blocked(h)
        assert h.record("o/new").status == "blocked"
    async with opened(shop.ext, code("safe")) as h:
        await h.idle()
        assert (h.record("o/new").status, h.record("o").blocked) == ("waiting", None)


async def test_a_new_call_waits_only_until_the_earlier_ones_are_asked_for(opened, shop, log):
    async def order(ctx):
        handles = [ctx.start(shop.charge(what)) for what in "abc"]
        outcomes = [await handle.outcome() for handle in handles]
        return [outcome.unwrap() for outcome in outcomes]

    shop.order, shop.refuse = order, {"a"}
    async with opened(shop.ext) as h:
        await (await h.start(shop.Order(), id="o")).outcome()
        shop.refuse = set()
        assert (await retried(h)).status == "completed"
    assert sorted(log) == ["a", "b", "c"]


async def test_a_failure_that_the_code_went_on_from_stands(opened, shop, log):
    async def order(ctx):
        try:
            await ctx.call(shop.charge("first card"))
        except Failed:
            await ctx.call(shop.charge("second card"))
        return await ctx.call(shop.charge("postage"))

    shop.order, shop.refuse = order, {"first card", "postage"}
    async with opened(shop.ext) as h:
        await (await h.start(shop.Order(), id="o")).outcome()
        shop.refuse = set()
        assert (await retried(h)).value == "paid postage"
    assert log == ["second card", "postage"]


@pytest.mark.parametrize("undid", [True, False])
async def test_after_a_handler_a_person_says_whether_it_undid_the_calls(opened, ext, log, undid):
    shop = Shop(ext, log, refunds=True)
    async with opened(ext) as h:
        await shop.fail(h, shop.charge("tea"))
        with pytest.raises(HarnessError, match="after o/1: say whether it undid"):
            await h.retry("o")
        await retried(h, repeat_compensated=undid)
    assert log == ["tea", "refund", *["tea"] * undid, "refund"]
    assert len(set(shop.keys)) == len(log)


async def test_a_task_goes_on_in_the_phase_that_failed_and_keeps_its_signals(opened, ext, log):
    @ext.task
    class Subscription(Task[str]):
        month: int = 0

        @phase
        async def bill(self, ctx):
            if self.month == 2 and "mended" not in log:
                await log.reaches("sent")
                raise KeyError("a bug")
            log.append(self.month)
            self.month += 1
            return Next(self.bill) if self.month < 3 else Receive(Go, then=self.stop)

        @phase
        async def stop(self, ctx, go: Go):
            return Done(go.word)

    async with opened(ext) as h:
        handle = await h.start(Subscription(), id="o")
        await h.send("o", Go("cancelled"))
        log.append("sent")
        await handle.outcome()
    log.append("mended")
    async with opened(ext) as h:
        assert (await retried(h)).value == "cancelled"
    assert [entry for entry in log if isinstance(entry, int)] == [0, 1, 2]


async def test_a_task_that_was_aborted_while_parked_goes_on_waiting_with_its_key(
    opened, ext, log, autojump_clock
):
    @ext.task(exclusive=lambda task: "one")
    class Nap(Task[int]):
        seconds: int

        @phase
        async def lie_down(self, ctx):
            return Sleep(self.seconds, then=self.wake)

        @phase
        async def wake(self, ctx):
            return Done(round(anyio.current_time()))

    async with opened(ext) as h:
        await h.start(Nap(100), id="o")
        await anyio.sleep(10)
        await h.abort("o")
        again = await h.retry("o")
        assert await h.call(Nap(1)) == 101
        assert await again.result() == 100


@pytest.mark.parametrize("parked", [True, False])
async def test_a_wait_that_ran_out_gets_its_time_again(opened, ext, autojump_clock, parked):
    @ext.task
    class Waits(Task[str]):
        @phase
        async def start(self, ctx):
            if parked:
                return Receive(Go, then=self.got, timeout=60)
            return Done((await ctx.receive(Go, timeout=60)).word)

        @phase
        async def got(self, ctx, go: Go):
            return Done(go.word)

    async with opened(ext) as h:
        await (await h.start(Waits(), id="o")).outcome()
        handle = await h.retry("o")
        await anyio.sleep(50)
        await h.send("o", Go("in time"))
        assert await handle.result() == "in time"


@pytest.mark.parametrize("policy", ["all", "fail_fast"])
async def test_the_failed_work_of_a_join_is_run_again(ending, opened, shop, log, policy):
    @shop.ext.task
    class Batch(Task[list[str]]):
        @phase
        async def start(self, ctx):
            handles = [ctx.start(shop.charge(what)) for what in "abc"]
            return Join(handles, then=self.sum_up, policy=policy)

        @phase
        async def sum_up(self, ctx, outcomes):
            return Done([outcome.unwrap() for outcome in outcomes])

    shop.refuse = {"b"}
    async with ending(shop.ext) as h:
        await (await h.start(Batch(), id="o")).outcome()
    shop.refuse = set()
    async with opened(shop.ext) as h:
        assert (await retried(h)).value == ["paid a", "paid b", "paid c"]
    assert sorted(log) == ["a", "b", "c"]


async def test_work_from_an_earlier_phase_that_the_failure_cut_short_goes_on(opened, shop, log):
    @shop.ext.task
    class Pipeline(Task[object]):
        side: Handle[object] | None = None

        @phase
        async def start(self, ctx):
            self.side = ctx.start(shop.Part("side"))
            return Next(self.finish)

        @phase
        async def finish(self, ctx):
            await log.reaches("side")
            assert ctx.restarted
            return Done(await self.side.result())

    shop.part = lambda ctx, label: log.stall_once(label)
    async with opened(shop.ext) as h:
        await (await h.start(Pipeline(), id="o")).outcome()
        assert (await retried(h)).status == "completed"
    assert log == ["side", "side"]


async def test_answers_and_memos_stay_and_an_approval_is_asked_again(opened, shop):
    @shop.ext.tool(approval=True)
    async def wipe() -> str:
        return "wiped"

    async def order(ctx):
        return [
            await ctx.memo("n", random.random()),
            await ctx.ask(str, "Who?"),
            await ctx.call(wipe()),
        ]

    shop.order = order
    async with opened(shop.ext) as h:
        handle = await h.start(shop.Order(), id="o")
        for answer in ("Ann", False):
            await h.idle()
            await h.answer(h.questions()[0].id, answer)
        await handle.outcome()
        memo = await (await h.handle("o/n")).result()
        await h.retry("o")
        await h.idle()
        (question,) = h.questions()
        await h.answer(question.id, True)
        assert await handle.result() == [memo, "Ann", "wiped"]


async def test_what_cannot_be_retried_is_refused(opened, shop):
    async with opened(shop.ext) as h:
        await shop.fail(h, shop.charge("tea"))
        await h.call(shop.charge("tea"), id="fine")
        for id, why in {"o/1": "retry o,", "fine": "is completed", "nil": "no work"}.items():
            with pytest.raises(HarnessError, match=why):
                await h.retry(id)
        with pytest.raises(BadValue):
            await h.retry("")
        h.registry.uninstall(shop.ext)
        with pytest.raises(HarnessError, match="Order is not installed"):
            await h.retry("o")


async def test_asking_twice_reopens_once(opened, shop, log):
    async with opened(shop.ext) as h:
        await shop.fail(h)
        shop.order = lambda ctx: log.stall("rerun")
        async with anyio.create_task_group() as group:
            group.start_soon(h.retry, "o")
            group.start_soon(h.retry, "o")
        await log.reaches("rerun")
        assert h.record("o").round == 1


@pytest.mark.parametrize("seed", range(8))
async def test_no_series_of_edits_crashes_and_retries_repeats_a_call(
    crashing, opened, shop, log, seed
):
    """Each deploy shuffles the same charges among tools, and each run fails, blocks or crashes."""
    dice, plan = random.Random(seed), {}

    async def part(ctx, label):
        for step in plan[label]:
            assert step != "bug"
            work = shop.Part(step) if step in plan else shop.charge(step)
            await ctx.start(work, key=step if seed % 2 else None).outcome()
        raise RuntimeError("nothing completes, so each runs again")

    shop.part, shop.order = part, lambda ctx: part(ctx, "")
    for run in range(6):
        plan.clear()
        plan[""] = []
        for label in dice.sample("ABCD", 3):
            dice.choice([*plan.values()]).append(label)
            plan[label] = []
        for step in [*"uvwxyz", "bug"]:
            steps = dice.choice([*plan.values()])
            steps.insert(dice.randint(0, len(steps)), step)
        shop.lose, shop.refuse = {dice.choice("uvwxyz")}, {dice.choice("uvwxyz")}
        async with crashing(shop.ext) as h:
            for record in h.list():
                if record.in_doubt:
                    await h.settle(record.id, result="found")
            await (h.retry("o") if run else h.start(shop.Order(), id="o"))
        async with opened(shop.ext) as h:
            await h.idle()
            await h.abort("o")
            await h.idle()
    assert set(Counter(log).values()) == {1}


@pytest.mark.parametrize("mended", ["moved out", "another amount", "another part"])
async def test_a_call_that_was_moved_out_of_completed_work_is_not_repeated(
    opened, ext, log, mended
):
    @ext.tool
    async def charge(cents: int) -> None:
        log.append(cents)

    @ext.tool(replay="safe")
    async def prepare(ctx: Context) -> None:
        await ctx.call(charge(450))

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> None:
        await ctx.call(prepare())
        assert "mended" in log
        await ctx.call(
            {"moved out": charge(450), "another amount": charge(9)}.get(mended, prepare())
        )

    async with opened(ext) as h:
        await (await h.start(order(), id="o")).outcome()
        log.append("mended")
        await h.retry("o")
        await h.idle()
    async with opened(ext) as h:
        await h.idle()
        if mended == "moved out":
            assert "o/1/1 had an effect" in h.record("o").blocked and log == [450, "mended"]
            await h.retry("o", ignore_unaccounted=True)
        await h.call(order(), id="o")
    assert log == [450, "mended", 9 if mended == "another amount" else 450]


async def test_a_call_that_was_aborted_after_it_began_is_not_repeated(opened, shop, log):
    shop.hang = {"tea"}
    shop.calls(shop.charge("tea"))
    async with opened(shop.ext) as h:
        handle = await h.start(shop.Order(), id="o")
        await log.reaches("tea")
        await handle.abort()
        await handle.outcome()
        with pytest.raises(HarnessError, match="o/1 is in doubt"):
            await h.retry("o")
    assert log == ["tea"]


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
        with pytest.raises(HarnessError, match="o/1 is in doubt"):
            await h.retry("o")
    assert log == ["mail"]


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
        with pytest.raises(HarnessError, match="o is in doubt"):
            await h.retry("o")
        assert (await retried(h, repeat_interrupted=True)).status == "completed"
    assert log == ["deploy", "deploy"]


async def test_an_answer_never_passes_for_another_question_and_metadata_stays(opened, shop):
    async def order(ctx):
        assert not await ctx.ask(bool, prompt)
        return ctx.metadata["user"]

    shop.order, prompt = order, "Delete one file?"
    async with opened(shop.ext) as h:
        handle = await h.start(shop.Order(), id="o", metadata={"user": "ann"})
        await h.idle()
        await h.answer("o/1", True)
        await handle.outcome()
        prompt = "Delete all files?"
        await h.retry("o")
        await h.idle()
        (question,) = h.questions()
        assert question.prompt == prompt
        await h.answer(question.id, False)
        assert await handle.result() == "ann"


async def test_two_branches_that_each_make_the_same_call_still_make_two(opened, shop, log):
    broken = {"first"}

    async def part(ctx, label):
        assert label not in broken
        return await ctx.call(shop.charge("tea"))

    async def order(ctx):
        handles = [ctx.start(shop.Part(each)) for each in ("first", "second")]
        return [outcome.unwrap() for outcome in [await each.outcome() for each in handles]]

    shop.part, shop.order = part, order
    async with opened(shop.ext) as h:
        await (await h.start(shop.Order(), id="o")).outcome()
        broken.clear()
        assert (await retried(h)).value == ["paid tea"] * 2
    assert log == ["tea", "tea"]


async def test_repeating_what_a_handler_undid_leaves_a_call_in_doubt_alone(opened, ext, log):
    shop = Shop(ext, log, refunds=True)
    shop.lose = {"tea"}
    async with opened(ext) as h:
        await shop.fail(h, shop.charge("cake"), shop.charge("tea"))
        with pytest.raises(HarnessError, match="o/2 is in doubt"):
            await h.retry("o", repeat_compensated=True)
    assert log == ["cake", "tea", "refund"]


async def test_safe_calls_that_a_handler_may_have_undone_run_again(opened, ext, log):
    shop = Shop(ext, log, refunds=True)

    async def reserve(ctx, label):
        log.append(label)

    shop.part = reserve
    async with opened(ext) as h:
        await shop.fail(h, shop.Part("reserve"))
        shop.calls(shop.Part("reserve"))
        assert (await retried(h, repeat_compensated=True)).status == "completed"
    assert log == ["reserve", "refund", "reserve"]


class Rows:
    """Every third row fails until the code is mended."""

    def __init__(self, ext):
        self.mended, self.ran = False, []

        @ext.tool
        async def row(number: int) -> int:
            self.ran.append(number)
            if number % 3 == 2 and not self.mended:
                raise NoEffect(f"a bug at {number}")
            return number

        self.works = [row(number) for number in range(12)]


async def by_map(ctx, shop, works):
    return await ctx.map(works, window=7)


async def by_hand(ctx, shop, works):
    results = []
    for handle in [ctx.start(work) for work in works]:
        results.append(await handle.result())
        await ctx.call(shop.charge(f"row {results[-1]}"))
    return results


@pytest.mark.parametrize("fan_out", [by_map, by_hand])
async def test_one_retry_reopens_the_failures_that_the_code_had_not_come_to(
    opened, ext, shop, fan_out
):
    rows = Rows(ext)
    shop.order = lambda ctx: fan_out(ctx, shop, rows.works)
    async with opened(ext) as h:
        assert "a bug at 2" in (await (await h.start(shop.Order(), id="o")).outcome()).message
    rows.mended = True
    async with opened(ext) as h:
        assert (await retried(h)).value == [*range(12)]
    assert all(rows.ran.count(number) == 1 for number in range(12) if number % 3 != 2)


@pytest.mark.parametrize("reader", ["itself", "a step", "a race"])
async def test_unread_failures_stand_once_the_code_has_gone_on_from_one(
    ending, opened, ext, shop, log, reader
):
    rows = Rows(ext)

    async def order(ctx):
        handles = [ctx.start(work) for work in rows.works]

        async def look() -> str:
            return (await handles[2].outcome()).status

        if reader == "a race":
            await ctx.first(handles)
        else:
            await (look() if reader == "itself" else ctx.step("look", look, replay="safe"))
        await ctx.call(shop.charge("another way"))
        await log.stall_once("went on")
        assert rows.mended

    shop.order = order
    async with ending(ext) as h:
        await h.start(shop.Order(), id="o")
        await log.reaches("went on")
    async with opened(ext) as h:
        await h.idle()
        rows.mended = True
        assert (await retried(h)).status == "completed"
    assert sorted(rows.ran) == [*range(12)]


class Books:
    """A safe tool that writes once for each idempotency key."""

    def __init__(self, ext, in_thread=False, **options):
        self.rows, self.error = {}, None

        def write(ctx: Context, row: str) -> None:
            key = ctx.idempotency_key
            if not isinstance(self.error, NoEffect):
                self.rows.setdefault(key, row)
            if self.error:
                raise self.error

        async def write_async(ctx: Context, row: str) -> None:
            write(ctx, row)

        tool = ext.tool(name="write", replay="safe", **options)
        self.write = tool(write if in_thread else write_async)


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("change", ["its arguments", "its owner's arguments", "its key"])
async def test_a_safe_write_gets_no_new_idempotency_key_unasked(
    opened, ext, shop, change, in_thread
):
    books = Books(ext, in_thread)
    shop.part = lambda ctx, label: ctx.call(books.write("a"))
    old, new = {
        "its arguments": (books.write("a"), books.write("b")),
        "its owner's arguments": (shop.Part("x"), shop.Part("y")),
        "its key": ((books.write("a"), "old"), (books.write("a"), "new")),
    }[change]
    async with opened(ext) as h:
        books.error = TimeoutError("the commit's reply was lost")
        await shop.fail(h, old)
        books.error = None
        shop.calls(new)
        assert await blocked(h)
    shop.calls(old)
    async with opened(ext) as h:
        await (await h.handle("o")).result()
    assert [*books.rows.values()] == ["a"]


async def test_a_safe_write_moves_to_a_new_key_on_an_operators_word(opened, ext, shop):
    books = Books(ext)
    async with opened(ext) as h:
        await shop.fail(h, (books.write("a"), "old"))
        shop.calls((books.write("b"), "new"))
        assert "ignore_unaccounted" in await blocked(h)
        assert (await retried(h, ignore_unaccounted=True)).status == "completed"
    assert [*books.rows.values()] == ["a", "b"]


@pytest.mark.parametrize("read_only", [False, True])
async def test_other_work_takes_the_place_of_a_safe_call_that_wrote_nothing(
    opened, ext, shop, read_only
):
    books = Books(ext, read_only=read_only)
    async with opened(ext) as h:
        books.error = ValueError("a bug") if read_only else NoEffect("no such account")
        await shop.fail(h, books.write("a"))
        books.error = None
        shop.calls(books.write("b"))
        assert (await retried(h)).status == "completed"
