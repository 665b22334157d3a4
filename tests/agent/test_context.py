"""Instructions and tools for each user, state, handoffs, and messages without a turn."""

import functools
import itertools

import msgspec
import pydantic
import pytest
import trio

from harness import (
    BadValue,
    Call,
    Context,
    DefinitionError,
    Extension,
    Failed,
    KeyConflict,
    connect_async,
)
from harness.agent import (
    Budget,
    Handoff,
    ModelMessage,
    Offer,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
    around_request,
    change_state,
    conversation,
    list_conversations,
    read_state,
)
from harness.testing import every_crash
from tests.agent.cast import clerk_of, echo, last_seen, texts, watched


class Cart(msgspec.Struct):
    items: list[str] = []


class Customer(pydantic.BaseModel):
    name: str


shop = Extension("shop")


@shop.tool(replay="safe")
async def put(ctx: Context, item: str) -> int:
    async with change_state(ctx, Cart) as cart:
        await trio.sleep(1)
        cart.items.append(item)
    await trio.sleep(1)
    if item == "soap":
        raise ValueError("sold out")
    return len(read_state(ctx, Cart).items)


@shop.tool(replay="safe")
async def look() -> None: ...


@shop.tool(replay="safe")
async def pay() -> None: ...


def offers(agent):
    return [(r.instructions, [tool.name for tool in r.tools]) for r in agent.model.requests]


async def test_instructions_last_for_a_run_and_tools_keep_their_order(ending, opened, ext, log):
    clock = itertools.count()

    async def instructions(ctx):
        return f"For {ctx.metadata['user']} at {next(clock)}"

    def tools(ctx):
        listed = [pay, look] if ctx.metadata["user"] == "ann" else [look]
        return listed[:: -1 if len(clerk.model.requests) % 2 else 1]

    @around_request(ext)
    async def sign(ctx, exchange, send):
        exchange.request.instructions += "."
        return await send()

    async def think(request):
        await log.stall_once("thinking")
        return "ok"

    clerk = clerk_of(ext, look(), think, instructions=instructions, tools=tools)
    async with ending(ext, shop) as h:
        await (await conversation(h, "c", clerk)).submit("go", metadata={"user": "ann"})
        await log.reaches("thinking")
    async with opened(ext, shop) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("go", metadata={"user": "bo"})
        assert sum(isinstance(item.entry, Offer) for item in chat.read().items) == 2
        assert "For ann" not in str(await watched(chat))
    assert offers(clerk) == [("For ann at 0.", ["look", "pay"])] * 3 + [("For bo at 1.", ["look"])]


async def test_the_hooks_of_a_compaction_see_metadata(opened, ext, log):
    @around_request(ext)
    async def note(ctx, exchange, send):
        log.append((exchange.request.turn, ctx.metadata["user"]))
        return await send()

    clerk = clerk_of(ext, echo)
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("hi", metadata={"user": "ann"})
        await chat.compact(metadata={"user": "bo"})
    assert log == [(0, "ann"), (None, "bo")]


packer = clerk_of(
    shop,
    [put("tea"), put("soap"), put("jam")],
    lambda request: request.instructions,
    name="packer",
    instructions=lambda ctx: " ".join(sorted(read_state(ctx, Cart).items)),
    tools=lambda ctx: [put, pay] if read_state(ctx, Cart).items else [put],
)


@every_crash(shop)
async def test_parallel_calls_change_the_state_once_each_and_only_if_they_succeed(trial):
    async def main(h):
        chat = await conversation(h, "c", packer)
        return await chat.ask("pack", id="q"), chat.state(Cart), chat.transcript()

    answer, cart, transcript = await trial.drive(main)
    counts = [each.text for each in transcript if isinstance(each, ToolResult) and not each.error]
    assert (answer, sorted(cart.items), sorted(counts)) == ("jam tea", ["jam", "tea"], ["1", "2"])
    assert offers(packer)[-1] == ("jam tea", ["pay", "put"])


async def test_state_forks_with_its_conversation(opened, autojump_clock):
    async with opened(shop) as h:
        chat = await conversation(h, "c", packer)
        with pytest.raises(DefinitionError, match="call `set_state` first"):
            chat.state(Customer)
        await chat.set_state(Customer(name="Ann"))
        before = chat.read().cursor
        await chat.ask("pack")
        early, late = await chat.fork("early", at=before), await chat.fork("late")
        await chat.set_state(Cart(["milk"]))
        await chat.reset()
        assert [len(each.state(Cart).items) for each in (early, late, chat)] == [0, 2, 1]
        assert early.state(Customer) == Customer(name="Ann")


async def test_the_host_waits_for_a_call_that_is_changing_the_state(opened, autojump_clock, ext):
    clerk = clerk_of(ext, put("tea"), "ok", tools=[put])
    async with opened(ext, shop) as h:
        chat = await conversation(h, "c", clerk)
        await chat.submit("go")
        await trio.sleep(0.5)
        await chat.set_state(Cart(["milk"]))
        await h.idle()
        assert chat.state(Cart) == Cart(["milk"])


async def test_a_hook_can_change_the_state_and_misuse_is_explained(opened, autojump_clock, ext):
    @around_request(ext)
    async def count(ctx, exchange, send):
        async with change_state(ctx, Cart) as cart:
            cart.items.append("request")
        return await send()

    @ext.tool
    async def nesting(ctx: Context) -> None:
        async with change_state(ctx, Cart):
            await ctx.call(put("tea"))

    @ext.tool
    def threaded(ctx: Context) -> None:
        read_state(ctx, Cart)

    clerk = clerk_of(ext, nesting(), threaded(), "ok", tools=[nesting, threaded])
    async with opened(ext, shop) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("go")
        assert chat.state(Cart) == Cart(["request"] * 3)
        with pytest.raises(Failed, match="call it inside one"):
            await h.call(put("tea"))
    _, _, nested, _, on_thread = last_seen(clerk)
    assert "which started it" in nested and "async def" in on_thread


def triage_script(request):
    return [Call("transfer_to_billing"), look(), Call("transfer_to_packer")]


billing = clerk_of(
    shop,
    lambda r: Call("transfer_to_triage") if r.messages[-1].text == "back" else "billed",
    name="billing",
    instructions="Billing",
    tools=[pay, Handoff("triage")],
)
triage = clerk_of(
    shop,
    triage_script,
    lambda _: "triaged",
    name="triage",
    instructions="Triage",
    tools=[look, Handoff(billing), Handoff(packer)],
)


@every_crash(shop)
async def test_a_model_hands_off_once_and_the_new_agent_stays(trial):
    async def main(h):
        chat = await conversation(h, "c", triage)
        return [await chat.ask(text, id=text) for text in ("bill", "more", "back")], chat.read()

    answers, read = await trial.drive(main)
    results = [each.error for each in read.messages if isinstance(each, ToolResult)]
    assert (answers, results) == (["billed", "billed", "triaged"], [None, None, "blocked", None])
    assert offers(billing)[-1] == ("Billing", ["pay", "transfer_to_triage"])


async def test_a_handoff_by_the_host_drops_overrides_and_each_can_be_cleared(opened, ext):
    clerk = clerk_of(ext, echo, instructions="Clerk", tools=[look], budget=Budget(tokens=9999))
    boss = clerk_of(ext, echo, name="boss", instructions="Boss", tools=[pay])
    changes = [
        {"instructions": "Own", "tools": []},
        {"tools": None},
        {"agent": boss},
        {"agent": boss, "instructions": "Own"},
        {"instructions": None},
        {"agent": None},
    ]
    for change in changes:
        async with opened(ext, shop) as h:
            chat = await conversation(h, "c", clerk)
            await chat.configure(**change)
            await chat.ask("go")
    assert offers(clerk) == [("Own", []), ("Own", ["look"]), ("Clerk", ["look"])]
    assert offers(boss) == [("Boss", ["pay"]), ("Own", ["pay"]), ("Boss", ["pay"])]
    async with opened(ext, shop) as h:
        chat = await conversation(h, "c", clerk)
        await chat.set_budget(None)
        await chat.configure(budget=None)
        assert chat.read().budget == Budget(tokens=9999)


IMPORTED = (
    ModelMessage((Text("Welcome."), ToolCall("1", "old"))),
    ToolResult((Text("old result"),), "1", "old"),
    UserMessage((Text("Thanks."),)),
    ModelMessage((Text("Bye."),)),
)
greeter = clerk_of(shop, look(), echo, name="greeter", tools=[look])


@every_crash(shop)
async def test_history_and_notes_are_added_once_without_a_turn(trial):
    async def main(h):
        chat = await conversation(h, "c", greeter)
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(functools.partial(chat.add, *IMPORTED, id="import"))
        await chat.add("She is a member.", id="note")
        assert list_conversations(h.journal) == ["c"]
        await chat.ask("Hi.", id="q")
        return texts(chat.transcript())

    said = [*texts(IMPORTED), "She is a member.", "Hi."]
    assert (await trial.drive(main))[:6] == said
    assert last_seen(greeter)[:7] == ["[The conversation begins.]", *said]


async def test_what_is_added_during_a_call_follows_its_result(opened, autojump_clock, ext):
    clerk = clerk_of(ext, put("tea"), echo, tools=[put])
    async with opened(ext, shop) as h:
        chat = await conversation(h, "c", clerk)
        submission = await chat.submit("go")
        await trio.sleep(0.5)
        await chat.add("A note.", IMPORTED[-1])
        await submission.result()
    assert last_seen(clerk) == ["go", "", "1", "A note.", "Bye.", "[Go on.]"]


@pytest.mark.parametrize(
    ("messages", "why"),
    [
        ((), "give a message"),
        ((" ",), "blank"),
        (({"role": "user"},), "add text, or a UserMessage"),
        ((UserMessage("hi"),), "a tuple of parts"),
        (IMPORTED[:1], "needs a result"),
        ((IMPORTED[0], "hi"), "needs a result before message 2"),
        (IMPORTED[1:], "the result of the next call"),
        ((ModelMessage((ToolCall("1", "old", "[]"),)),), "not a JSON object"),
    ],
)
async def test_history_that_no_provider_would_take_is_refused(opened, messages, why):
    async with opened(shop) as h:
        chat = await conversation(h, "c", greeter)
        with pytest.raises(BadValue, match=why):
            await chat.add(*messages)
        assert chat.transcript() == []


@pytest.mark.only_on("trio")
@pytest.mark.parametrize("other", [{"user": "bob"}, {"user": "ann", "admin": True}, None])
async def test_an_id_gives_its_result_only_to_the_same_caller(opened, location, ext, other):
    clerk = clerk_of(ext, echo)
    ann = {"user": "ann", "shop": 1}
    again = {"shop": 1, "user": "ann", "trace": 2, "traceparent": "b", "tracestate": "c"}
    async with opened(ext) as h, connect_async(location) as client:
        chat = await conversation(h, "c", clerk)

        async def submitted(prompt, metadata):
            return await (
                await client.submit("c", clerk, prompt, id="1", metadata=metadata)
            ).result()

        async def among_all(prompt, metadata):
            return await (await h.start_all({"all": clerk(prompt)}, metadata=metadata))[0].result()

        for ask in (
            lambda prompt, metadata: chat.ask(prompt, id="2", metadata=metadata),
            lambda prompt, metadata: h.call(clerk(prompt), id="host", metadata=metadata),
            lambda prompt, metadata: client.call(clerk(prompt), id="client", metadata=metadata),
            submitted,
            among_all,
        ):
            assert await ask("secret", ann | {"trace": 1}) == "heard secret"
            assert await ask("secret", again) == "heard secret"
            for prompt in ("secret", "another"):
                with pytest.raises(KeyConflict, match="other `metadata`") as refusal:
                    await ask(prompt, other)
                assert "secret" not in str(refusal.value)
                assert "ann" not in str(refusal.value)
        refused = await client.start(clerk("secret"), id="client", metadata=other)
        for method in (refused.state, refused.abort):
            with pytest.raises(KeyConflict, match="other `metadata`"):
                await method()
    assert len(clerk.model.requests) == 5


def release(version, where, replay="safe"):
    """Code whose state has a coupon from version 2 on."""
    app = Extension("app")
    fields = [("items", int, 0), ("coupon", str, "")][:version]
    cart = msgspec.defstruct("Basket", fields)

    @app.tool(replay=replay)
    async def put(ctx: Context) -> None:
        async with change_state(ctx, cart) as value:
            value.items += 1

    def instructions(ctx):
        return str(read_state(ctx, cart)) if where == "instructions" else ""

    return app, clerk_of(app, put(), echo, tools=[put], instructions=instructions), cart


@pytest.mark.parametrize("where", ["tool", "instructions"])
async def test_a_rollback_blocks_work_that_would_drop_a_field_of_the_state(opened, where):
    app, clerk, cart = release(2, where)
    async with opened(app) as h:
        await (await conversation(h, "c", clerk)).set_state(cart(coupon="GIFT"))
    app, clerk, cart = release(1, where)
    async with opened(app) as h:
        chat = await conversation(h, "c", clerk)
        await chat.submit("one more", id="1")
        await h.idle()
        (why,) = [record.blocked for record in h.live() if record.blocked]
        assert "coupon` is stored" in why
        with pytest.raises(BadValue, match="coupon` is stored"):
            chat.state(cart)
    app, clerk, cart = release(2, where)
    async with opened(app) as h:
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("one more", id="1") == "heard Done, with no output."
        assert chat.state(cart) == cart(1, "GIFT")


@pytest.mark.parametrize("replay", ["safe", "unsafe"])
async def test_the_host_can_replace_a_state_that_no_longer_fits(opened, replay):
    app, clerk, cart = release(1, "tool", replay)
    newer = release(2, "tool")[2]
    async with opened(app) as h:
        chat = await conversation(h, "c", clerk)
        await chat.set_state(newer(coupon="GIFT"))
        await chat.submit("one more")
        await h.idle()
        assert chat.state(newer) == newer(0, "GIFT")
        assert ("no longer fits" in chat.transcript()[-1].text) == (replay == "unsafe")
        await chat.set_state(cart(5))
    async with opened(app) as h:
        await h.idle()
        assert (await conversation(h, "c", clerk)).state(cart).items == 5 + (replay == "safe")


class Paid(msgspec.Struct):
    steps: list[str] = []


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("by", ["body", "reconcile"])
async def test_the_change_of_whatever_completes_a_call_is_stored(opened, ext, by, hooked):
    async def note(ctx, step):
        async with change_state(ctx, Paid) as paid:
            paid.steps.append(step)
        ctx.append("audit", step)

    @ext.tool
    async def pay(ctx: Context) -> None:
        await note(ctx, "body")
        if by == "reconcile":
            raise TimeoutError

    @pay.reconcile
    async def find(ctx, call):
        await note(ctx, "reconcile")

    async def hook(ctx, call, outcome):
        await note(ctx, "hook")

    if hooked:
        ext.after_tool(hook)
    clerk = clerk_of(ext, pay(), "Paid.", tools=[pay])
    async with opened(ext) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("pay")
        steps = [by, "hook"] if hooked else [by]
        assert chat.state(Paid).steps == steps
        assert [entry.detail.strip('"') for entry in h.journal.entries("audit")] == steps


class Verdict(pydantic.BaseModel):
    text: str = ""
    score: int = 0


@pytest.mark.parametrize(
    ("answer", "given", "value"),
    [
        (Verdict, {"text": "hi", "score": "3"}, Verdict(text="hi", score=3)),
        (Verdict, {"answer": {"text": "hi"}}, Verdict(text="hi")),
        (Paid, {"steps": ["a"]}, Paid(["a"])),
        (Verdict, {}, None),
        (Verdict, {"result": {"text": "hi"}}, None),
        (dict[str, int], {"result": 1}, None),
        (int, {"result": 1}, None),
    ],
)
async def test_an_answers_own_fields_need_no_wrapper(opened, ext, answer, given, value):
    clerk = clerk_of(ext, lambda request: Call("final_answer", given), answer=answer)
    async with opened(ext) as h:
        ended = await (await (await conversation(h, "c", clerk)).submit("Well?")).wait()
    assert (ended.value, ended.reason) == (value, None if value else "no_answer")
