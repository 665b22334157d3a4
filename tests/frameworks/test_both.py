"""What holds for an agent on either framework."""

import asyncio
import dataclasses
import json
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner
from pydantic import BaseModel, Field, TypeAdapter

from harness import Approval, Blocked, Call, Context, Done, Extension, Next, Retry, Task, phase
from harness.agent import (
    Answered,
    Asked,
    Budget,
    Delta,
    Ended,
    ModelMessage,
    ToolResult,
    list_conversations,
    open_questions,
)
from harness.aio import open_harness
from harness.cli import main
from harness.extend import current_context
from harness.testing import every_crash
from harness_ext.pydantic_ai import watch
from tests.frameworks.drivers import OpenAI, Pydantic
from tests.frameworks.stories import (
    CHARGE,
    UNKNOWN,
    Shop,
    chat,
    crash_when,
    never,
    repeat,
    run_with,
    story,
    twice,
)

pytestmark = pytest.mark.parametrize("Driver", [Pydantic, OpenAI])


async def test_outside_a_harness_the_agent_runs_as_before(Driver):
    shop = Shop()
    assert await Driver([CHARGE, repeat], [shop.charge]).run("Help.") == "charged 250"


def test_no_crash_repeats_an_effect_or_a_line_of_the_transcript(Driver):
    shop = Shop()
    tools = [shop.charge, (shop.look, {"replay": "safe"})]
    driver = Driver([[*CHARGE, ("look", {})], repeat], tools)

    @every_crash(driver.app(), event_loop="asyncio", modes=["crash"])
    async def sweep(trial):
        shop.charges.clear()
        charged, looked = (await trial.run(driver.support(), id="job")).unwrap().split(" | ")
        assert shop.charges == [250] if charged == "charged 250" else UNKNOWN in charged
        assert len(shop.charges) <= 1 and looked == "in stock" and driver.usage.requests == 2
        found = chat(trial.journal)
        whole = [each for each in found.messages if getattr(each, "stop", "") != "cut_off"]
        assert [each.text for each in whole] == ["Help.", "", charged, looked, whole[-1].text]
        assert found.spent.requests == 2 + len(found.messages) - len(whole)
        assert [item.entry for item in found.items if type(item.entry) is Ended] == [Ended("done")]

    sweep()


@story
async def test_a_call_that_was_cut_off_is_reported_after_a_deploy_too(Driver, sim):
    shop = Shop(stuck=True)
    old = Driver([CHARGE], [shop.charge])
    await crash_when(sim, lambda: shop.charges, old)

    async def charge(cents: int, currency: str = "EUR") -> str:
        shop.charges.append(cents)

    new, app = Driver([never, repeat], [shop.look, charge]), Extension("desk")

    @app.tool(replay="safe")
    async def support(prompt: str) -> str:
        return await new.run(f"Kindly: {prompt}")

    h = await sim.open(app)
    assert UNKNOWN in await h.call(support("Help."), id="job") and shop.charges == [250]
    result = chat(h.journal).messages[2]
    assert result.error == "interrupted" and h.record(result.task).name == "charge"


def with_a_new_parameter(shop):
    async def charge(cents: int, currency: str) -> str:
        return await shop.charge(cents)

    return charge


@story
async def test_a_call_keeps_its_result_when_its_tool_gains_a_required_parameter(Driver, sim):
    old = Driver([CHARGE, never], [(shop := Shop()).charge])
    await crash_when(sim, lambda: len(old.requests) == 2, old)
    new = Driver([CHARGE, repeat], [with_a_new_parameter(shop)])
    h = await sim.open(new.app())
    assert await h.call(new.support(), id="job") == "charged 250" and shop.charges == [250]


@story
async def test_an_unfinished_call_that_no_longer_fits_blocks_the_work(Driver, sim):
    old = Driver([CHARGE, repeat], [((shop := Shop(stuck=True)).charge, {"replay": "safe"})])
    await crash_when(sim, lambda: shop.charges, old)
    shop.stuck = False
    new = Driver([CHARGE, repeat], [(with_a_new_parameter(shop), {"replay": "safe"})])
    h = await sim.open(new.app())
    await sim.until(lambda: h.record("job").blocked or h.record("job").ended_ms)
    assert "no longer fit charge" in h.record("job").blocked and not new.requests
    await sim.stop("close")
    assert await (await sim.open(old.app())).call(old.support(), id="job") == "charged 250"


@story
async def test_a_call_that_was_made_blocks_the_work_if_its_tool_is_gone(Driver, sim):
    old = Driver([CHARGE, never], [(shop := Shop()).charge])
    await crash_when(sim, lambda: len(old.requests) == 2, old)
    config = {"tracing_disabled": True, "tool_not_found_behavior": "return_error_to_model"}
    new = Driver(
        [CHARGE, repeat], [shop.look], **{"run_config": config} if Driver is OpenAI else {}
    )
    h = await sim.open(new.app())
    await sim.until(lambda: h.record("job").blocked or h.record("job").ended_ms)
    assert "no longer offers charge" in h.record("job").blocked and not new.requests


@pytest.mark.parametrize("reconciles", [True, False])
@story
async def test_the_frameworks_own_timeout_leaves_a_call_in_doubt(Driver, reconciles, sim):
    shop = Shop(stuck=True)

    async def find(ctx, call):
        return "found"

    options = {"own_timeout": 5, "reconcile": find if reconciles else None}
    driver = Driver([CHARGE, repeat], [(shop.charge, options)])
    first, again = await twice(sim, lambda: driver.run("Help."))
    assert first == again and shop.charges == [250]
    assert first == "found" if reconciles else UNKNOWN in first


@story
async def test_reconcile_finds_the_result_of_a_call_that_was_cut_off(Driver, sim):
    async def find(ctx, call):
        return f"found {call.args['cents']}"

    shop = Shop(stuck=True)
    driver = Driver([CHARGE, repeat], [(shop.charge, {"reconcile": find})])
    await crash_when(sim, lambda: shop.charges, driver)
    h = await sim.open(driver.app())
    assert await h.call(driver.support(), id="job") == "found 250" and shop.charges == [250]


@story
async def test_approvals_wait_through_a_restart_and_may_be_edited_or_refused(Driver, sim):
    shop = Shop()
    calls = [*CHARGE, ("charge", {"cents": 9})]
    driver = Driver([calls, repeat], [(shop.charge, {"needs_approval": True})])
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(lambda: len(h.questions()) == 2)
    asked = {q.arguments["cents"]: q for q in h.questions()}
    await sim.stop("crash")
    h = await sim.open(driver.app())
    assert asked[250].tool == "charge" and shop.charges == []
    await h.answer(asked[250].id, Approval(True, arguments={"cents": 100}))
    await h.answer(asked[9].id, Approval(False, "too little"))
    granted, refused = (await h.call(driver.support(), id="job")).split(" | ")
    assert granted == "charged 100" and "too little" in refused and shop.charges == [100]
    assert len(driver.requests) == 2


@story
async def test_hooks_see_calls_and_can_change_or_block_them(Driver, sim):
    shop = Shop()
    driver = Driver([[*CHARGE, ("look", {})], repeat], [shop.charge, shop.look])
    app = driver.app()

    @app.before_tool
    async def guard(ctx, call):
        if call.name == "look":
            raise Blocked("no peeking")
        return call.replace(cents=100) if call.name == "charge" else None

    @app.after_tool
    async def shout(ctx, call, outcome):
        return outcome.replace(value=outcome.value.upper()) if call.name == "charge" else None

    charged, looked = (await (await sim.open(app)).call(driver.support())).split(" | ")
    assert charged == "CHARGED 100" and "no peeking" in looked and shop.looks == 0


@story
async def test_a_reader_who_reconnects_misses_nothing_and_learns_of_the_cut(Driver, sim):
    driver = Driver(["one\ntwo\nthree"], stream=True)
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    async for item in watch(h, "job"):
        if isinstance(item.entry, Delta):
            break
    await sim.stop("crash")
    h, shown = await sim.open(driver.app()), [item.entry.text]
    async for later in watch(h, "job", item.cursor):
        match later.entry:
            case Delta(text=piece):
                shown.append(piece)
            case ModelMessage(stop="cut_off") as fragment:
                assert fragment.text == "".join(shown) == "one\n"
                shown.clear()
            case Ended():
                break
    assert shown == ["one\n", "two\n", "three"]
    assert chat(h.journal).spent.requests == 2 and chat(h.journal).spent.estimated


@story
async def test_a_budget_counts_what_was_spent_before_a_restart(Driver, sim):
    shop = Shop(stuck=True)
    driver = Driver([CHARGE] * 9, [shop.charge], budget=Budget(tokens=300))
    await crash_when(sim, lambda: len(shop.charges) == 1, driver)
    shop.stuck = False
    outcome = await (await (await sim.open(driver.app())).handle("job")).outcome()
    assert outcome.exception == "BudgetReached" and len(driver.requests) == 3
    assert chat(sim.journal).items[-1].entry.reason == "error"


@story
async def test_a_budget_in_dollars_needs_a_price(Driver, sim):
    driver = Driver(["Hello."], budget=Budget(usd=1))
    outcome = await (await (await sim.open(driver.app())).start(driver.support())).outcome()
    assert "needs the price of m" in outcome.message and not driver.requests


@story
async def test_a_subagent_in_a_safe_tool_goes_on_and_its_caller_pays(Driver, sim):
    shop = Shop(stuck=True)
    helper = Driver([CHARGE, repeat], [shop.charge], name="helper")

    async def delegate() -> str:
        return await helper.run("Charge it.")

    driver = Driver([[("delegate", {})], repeat], [(delegate, {"replay": "safe"})])
    await crash_when(sim, lambda: shop.charges, driver)
    h = await sim.open(driver.app())
    assert UNKNOWN in await h.call(driver.support(), id="job") and shop.charges == [250]
    assert len(helper.requests) == len(driver.requests) == 2
    assert (chat(h.journal).spent.tokens, chat(h.journal).by_tool["delegate"].tokens) == (480, 240)


class Outage(Exception):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status, self.api_key = status, "hunter2"


@story
async def test_a_rerun_catches_the_error_that_the_first_run_caught(Driver, sim):
    driver = Driver([Outage(status=503)])

    async def careful():
        try:
            await driver.run("Help.")
        except Outage as error:
            return error.status, str(error)

    assert await twice(sim, careful) == [(503, "status 503")] * 2 and len(driver.requests) == 1
    assert "hunter2" not in repr(list(sim.journal.below("job")))
    assert sum(type(item.entry) is Ended for item in chat(sim.journal).items) == 1


@story
async def test_a_retry_after_an_outage_goes_on_from_the_request_that_failed(Driver, sim):
    shop = Shop()
    driver = Driver([CHARGE, Outage(status=503)], [shop.charge], requests={"retry": Retry(2)})
    h = await sim.open(driver.app())
    assert (await (await h.start(driver.support(), id="job")).outcome()).exception == "Outage"
    assert len(driver.requests) == 3
    driver.script[1] = repeat
    assert await (await h.retry("job")).result() == "charged 250" and shop.charges == [250]
    assert sum(isinstance(each, ToolResult) for each in chat(h.journal).messages) == 1


def concurrent_app(driver, delays, ending="."):
    app = Extension("desk")

    async def one(name):
        await asyncio.sleep(delays[name])
        return await driver.run(name + ending)

    @app.tool(replay="safe")
    async def support(ctx: Context) -> list[str]:
        answers = await asyncio.gather(*map(one, "abc"))
        await ctx.sleep(60)
        return answers

    driver.support = support
    return app


@story
async def test_concurrent_runs_keep_their_results_when_they_begin_in_another_order(Driver, sim):
    async def count(told):
        return str(len(driver.requests))

    driver = Driver([count])
    app = concurrent_app(driver, {"a": 1, "b": 2, "c": 99})
    await crash_when(sim, lambda: sim.journal.record("job/concurrent0.2.end.1"), driver, app)
    h = await sim.open(concurrent_app(driver, {"a": 3, "b": 2, "c": 1}, "!"))
    await sim.until(lambda: h.record("job").status == "blocked")
    assert len(driver.requests) == 2
    await sim.stop("close")
    h = await sim.open(concurrent_app(driver, {"a": 3, "b": 2, "c": 1}))
    assert await h.call(driver.support(), id="job") == ["1", "2", "3"]


@story
async def test_each_visit_to_a_phase_has_runs_of_its_own(Driver, sim):
    shop, app = Shop(), Extension("desk")
    driver = Driver([CHARGE, repeat], [shop.charge])

    @app.task
    class Rounds(Task[None]):
        left: int = 2

        @phase
        async def go(self, ctx: Context):
            await driver.run("Again.")
            await driver.run("Again.")
            self.left -= 1
            return Next(self.go) if self.left else Done(None)

    await (await sim.open(app)).call(Rounds())
    assert shop.charges == [250] * 4


@story
async def test_a_tool_has_its_own_context_and_may_be_plain_code(Driver, sim):
    def whoami() -> str:
        return current_context().name

    driver = Driver([[("whoami", {})], repeat], [whoami])
    assert await (await sim.open(driver.app())).call(driver.support()) == "whoami"


async def test_storage_grows_linearly_and_inspect_shows_the_run_until_it_is_pruned(
    Driver, tmp_path
):
    async def stored_bytes(turns):
        driver = Driver([CHARGE] * turns + ["All done."], [Shop().charge])
        async with open_harness(tmp_path / f"{turns}.db", driver.app(), sync="normal") as h:
            await h.call(driver.support(), id="job")
            shown = CliRunner().invoke(main, ["inspect", h.journal.name, "job", "--json"]).stdout
            view = json.loads(shown)["conversation"]
            assert view["cost"]["input_tokens"] == 100 * (turns + 1)
            assert [said["text"] for said in view["transcript"][-2:]] == [
                "charged 250",
                "All done.",
            ]
            size = len(repr([*h.journal.below("job"), *h.journal.events(0, 10_000)]))
            await h.prune(older_than=0)
            assert chat(h.journal) is None
            return size

    assert await stored_bytes(30) < 10 * await stored_bytes(3)


def error_class():
    class Declined(Exception):
        __slots__ = ("code",)

    return Declined


Declined, Expired = error_class(), error_class()


def failing(kind):
    match kind:
        case "file":
            Path("/no/such/file").read_text()
        case "text":
            b"\xff".decode()
        case "invalid":
            TypeAdapter(int).validate_python("x")
        case "made":
            (error := Declined(Decimal("1.5"), (1, 2))).code = 7
            raise error from KeyError("funds")
        case "inner":
            raise type("Inner", (LookupError,), {})(object())


@pytest.mark.parametrize(
    ("kind", "facts", "expected"),
    [
        ("file", lambda e: (type(e), e.errno, e.filename), (FileNotFoundError, 2, "/no/such/file")),
        ("text", lambda e: (type(e), e.object, e.end), (UnicodeDecodeError, b"\xff", 1)),
        ("invalid", lambda e: e.errors()[0]["type"], "int_parsing"),
        (
            "made",
            lambda e: (type(e), e.args, e.code, repr(e.__cause__)),
            (Declined, (Decimal("1.5"), (1, 2)), 7, "KeyError('funds')"),
        ),
        ("inner", lambda e: (type(e).__name__, isinstance(e, LookupError)), ("Inner", True)),
    ],
)
@story
async def test_a_rerun_gets_an_error_of_any_class_with_its_fields(
    Driver, kind, facts, expected, sim
):
    async def fail(told):
        failing(kind)

    driver = Driver([fail])

    async def code():
        with pytest.raises(Exception) as caught:
            await driver.run("Help.")
        return caught.value

    first, again = await twice(sim, code)
    assert facts(first) == facts(again) == expected and len(driver.requests) == 1
    assert str(first) == str(again)


class Order(BaseModel):
    id: str = Field(alias="orderId")
    note: str = Field("", serialization_alias="remark")


@pytest.mark.parametrize(
    "result",
    [Order(orderId="A", note="n"), [(1, Order(orderId="B"))], {1: b"\xff", 2: float("inf")}],
)
@story
async def test_the_model_reads_a_result_as_it_does_outside_a_harness(Driver, result, sim):
    async def find():
        return result

    driver = Driver([[("find", {})], "Done."], [find])

    async def code():
        await driver.run("Help.")
        if Driver is OpenAI:
            return driver.result.to_input_list()[2]["output"]
        return driver.result.all_messages()[2].parts[0].model_response_str()

    assert await twice(sim, code) == [await code()] * 2


@story
async def test_a_rerun_has_the_same_history_to_save(Driver, sim):
    driver = Driver([CHARGE, repeat], [Shop().charge])

    async def code():
        await driver.run("Help.")
        if Driver is OpenAI:
            return driver.result.to_input_list()
        return driver.result.all_messages_json()

    first, again = await twice(sim, code)
    assert first == again


@story
async def test_a_run_in_a_thread_is_refused(Driver, sim):
    driver, app = Driver(["Hello."]), Extension("desk")

    @app.tool(replay="safe")
    def support() -> str:
        return asyncio.run(driver.run("Help."))

    outcome = await (await (await sim.open(app)).start(support())).outcome()
    assert "make it `async def`" in outcome.message and not driver.requests


async def waiting_for_approval(Driver, sim, shop):
    driver = Driver([CHARGE, repeat], [(shop.charge, {"needs_approval": True})])
    h = await sim.open(driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(h.questions)
    return h


@pytest.mark.parametrize("granted", [False, True])
@story
async def test_an_approval_stands_when_its_tool_no_longer_wants_it(Driver, granted, sim):
    await waiting_for_approval(Driver, sim, shop := Shop())
    await sim.stop("crash")
    h = await sim.open((new := Driver([CHARGE, repeat], [shop.charge])).app())
    await asyncio.sleep(5)
    (question,) = open_questions(h)
    assert question.conversation == "@job" and not shop.charges
    await h.answer(question.id, granted)
    await h.call(new.support(), id="job")
    assert shop.charges == [250] * granted
    asked, answered = [i.entry async for i in watch(h, "job") if type(i.entry) in (Asked, Answered)]
    assert (asked.question, asked.arguments) == (question.id, {"cents": 250})
    assert answered == Answered(question.id, "granted" if granted else "refused")


@story
async def test_a_call_that_was_made_is_not_asked_about_after_a_deploy(Driver, sim):
    shop = Shop()
    old = Driver([CHARGE, never], [shop.charge])
    await crash_when(sim, lambda: len(old.requests) == 2, old)
    new = Driver([CHARGE, repeat], [(shop.charge, {"needs_approval": True})])
    h = await sim.open(new.app())
    assert await h.call(new.support(), id="job") == "charged 250" and shop.charges == [250]


@story
async def test_a_watch_ends_with_work_that_is_aborted(Driver, sim):
    h = await waiting_for_approval(Driver, sim, Shop())

    async def follow(id, after=0):
        return [item async for item in watch(h, id, after)]

    early, unborn = asyncio.create_task(follow("job")), asyncio.create_task(follow("next"))
    await asyncio.sleep(1)
    await (await h.handle("job")).abort()
    await (await h.start(Call("support", {}), id="next")).abort()
    *_, closed, last = items = await early
    assert (closed.entry.status, last.entry.reason) == ("closed", "aborted")
    assert await follow("job") == items and await follow("job", last.cursor) == []
    assert (await unborn)[-1].entry.reason == "aborted"


@dataclasses.dataclass(slots=True)
class Basket:
    items: list
    prices: dict
    shop: object = None
    _cache: object = None


@story
async def test_what_tools_did_to_the_deps_is_done_again_in_place(Driver, sim):
    baskets = []

    async def add(item: str, delay: int) -> str:
        await asyncio.sleep(delay)
        (basket := baskets[-1]).items.append((item, delay))
        basket.prices.pop("old", None)
        basket.prices[item], basket._cache = Decimal(delay), object()
        if item == "bad":
            raise LookupError(item)
        return "added"

    calls = ("b", 1), ("a", 2), ("bad", 0)
    driver = Driver([[("add", {"item": item, "delay": delay})] for item, delay in calls], [add])

    async def code():
        baskets.append(Basket(items := [], prices := {"old": 1}, Shop()))
        with pytest.raises(Exception, match="bad"):
            await run_with(driver, baskets[-1])
        return items, prices

    after = [("b", 1), ("a", 2), ("bad", 0)], {"a": 2, "b": 1, "bad": 0}
    assert await twice(sim, code) == [after] * 2 and baskets[-1]._cache is None


@story
async def test_a_change_to_the_deps_that_a_restart_would_lose_is_refused(Driver, sim):
    baskets = []

    async def connect() -> str:
        baskets[-1].shop = Shop()
        return "connected"

    driver = Driver([[("connect", {})], repeat], [connect])

    async def code():
        baskets.append(Basket([], {}))  # A restart builds it anew.
        with pytest.raises(Exception, match=r"`deps\.shop` .* during connect"):
            await run_with(driver, baskets[-1])
        return len(driver.requests)

    assert await twice(sim, code) == [1, 1]


class Notes:
    user = None


@story
async def test_changes_to_a_plain_object_or_inside_a_tuple_are_made_again(Driver, sim):
    states = []

    async def log_in() -> str:
        if isinstance(state := states[-1], Notes):
            state.user = "ada"
        else:
            state[0].add("ada")
        return "in"

    driver = Driver([[("log_in", {})], repeat], [log_in])

    async def code():
        for state in (notes := Notes(), (users := set(),)):
            states.append(state)
            await run_with(driver, state)
        return notes.user, users

    assert await twice(sim, code) == [("ada", {"ada"})] * 2 and len(driver.requests) == 4


@story
async def test_a_run_that_timed_out_in_another_task_does_so_in_a_rerun(Driver, sim):
    async def slow() -> str:
        return await asyncio.sleep(3, "found")

    driver = Driver([[("slow", {})], repeat], [slow])

    async def code():
        try:
            return await asyncio.wait_for(asyncio.ensure_future(driver.run("Go.")), 2)
        except TimeoutError:
            return await asyncio.sleep(5, "late")  # By then the call has its result.

    assert await twice(sim, code) == ["late"] * 2 and len(driver.requests) == 1


@story
async def test_deleted_work_is_not_listed_as_a_conversation(Driver, sim):
    h = await sim.open((driver := Driver(["Hello."])).app())
    await h.call(driver.support(), id="job")
    assert list_conversations(h.journal) == ["@job"]
    await h.delete("job")
    assert list_conversations(h.journal) == []
