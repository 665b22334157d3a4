"""A question is answered once, and lives as long as its asker can resume."""

import anyio
import msgspec
import pytest

from harness import BadValue, Context, Failed


class Seat(msgspec.Struct):
    row: int


async def asked(h):
    """The one open question, once nothing else is going on."""
    await h.idle()
    (question,) = h.questions()
    return question


@pytest.fixture
def pay(ext, log):
    @ext.tool(approval=lambda call: call.args["cents"] > 100)
    async def pay(cents: int) -> None:
        log.append(cents)

    return pay


async def test_an_answer_is_typed_checked_and_taken_once(opened, ext):
    @ext.tool
    async def book(ctx: Context) -> Seat:
        return await ctx.ask(Seat, "Which seat?")

    async with opened(ext) as h:
        handle = await h.start(book(), id="b")
        question = await asked(h)
        assert (question.asker, question.prompt, question.secret) == ("b", "Which seat?", False)
        assert question.schema["required"] == ["row"]
        with pytest.raises(BadValue, match="row"):
            await h.answer(question.id, {"row": "front"})
        assert await h.answer("b", Seat(1)) == await h.answer("nobody", Seat(1)) == "not_found"
        assert await h.answer(question.id, {"row": 7}) == "answered"
        assert await h.answer(question.id, Seat(8)) == "duplicate"
        assert await handle.result() == Seat(7)
        assert h.questions() == []


@pytest.mark.parametrize("secret", [False, True])
@pytest.mark.parametrize(
    ("run", "fate", "why"),
    [("crashing", "expired", "restart"), ("opened", "cancelled", "shut down")],
)
async def test_a_question_whose_asker_cannot_resume_is_closed(
    opened, crashing, ext, run, fate, why, secret
):
    @ext.tool
    async def once(ctx: Context) -> str:
        return await ctx.ask(str, "Name?", secret=secret)

    async with {"crashing": crashing, "opened": opened}[run](ext) as h:
        await h.start(once())
        question = await asked(h)
    async with opened(ext) as h:
        assert h.questions() == []
        assert await h.answer(question.id, "too late") == fate
        assert why in h.record(question.id).ending.message
        assert h.recovery.requests_closed == (fate == "expired")


async def test_a_question_whose_asker_can_resume_stays_open_with_no_write(ending, opened, ext, log):
    @ext.tool(replay="safe")
    async def patient(ctx: Context) -> Seat:
        log.append(await ctx.ask(Seat, "Which seat?"))
        return log[-1]

    async with ending(ext) as h:
        await h.start(patient(), id="p")
        question = await asked(h)
        stored = [h.journal.record(id) for id in ("p", question.id)]
    for _ in range(7):
        async with ending(ext) as h:
            assert await asked(h) == question
            assert h.journal.record(question.id) == stored[1]
    async with opened(ext) as h:
        assert await h.answer(question.id, Seat(3)) == "answered"
        assert await h.call(patient(), id="p") == Seat(3)
    assert log == [Seat(3)]


async def test_a_wrong_answer_is_refused_even_before_the_asker_has_resumed(ending, opened, ext):
    @ext.tool(replay="safe")
    async def patient(ctx: Context) -> Seat:
        return await ctx.ask(Seat, "Which seat?")

    async with ending(ext) as h:
        await h.start(patient(), id="p")
        question = await asked(h)
    async with opened(ext) as h:
        with pytest.raises(BadValue, match="row"):
            await h.answer(question.id, {"row": "front"})
        assert await h.answer(question.id, {"row": 1}) == "answered"
        assert await h.call(patient(), id="p") == Seat(1)


async def test_a_secret_is_never_stored_so_a_restart_asks_again(ending, opened, ext, log, tmp_path):
    @ext.tool(replay="safe")
    async def sign_in(ctx: Context) -> int:
        password = await ctx.ask(str, "Password?", secret=True)
        await log.stall_once("signed in")
        return len(password)

    async with ending(ext) as h:
        await h.start(sign_in(), id="s")
        await h.answer((await asked(h)).id, "hunter2")
        await log.reaches("signed in")
    async with opened(ext) as h:
        question = await asked(h)
        assert question.secret
        await h.answer(question.id, "hunter2 again")
        assert await h.call(sign_in(), id="s") == 13
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.iterdir())


async def test_a_question_closes_at_its_timeout_or_with_its_asker(opened, ext, autojump_clock):
    @ext.tool
    async def hurried(ctx: Context) -> bool:
        return await ctx.ask(bool, "Sure?", timeout=60)

    async with opened(ext) as h:
        handle = await h.start(hurried())
        question = await asked(h)
        assert question.until_ms == pytest.approx(question.asked_ms + 60_000, abs=10)
        with pytest.raises(Failed, match="timeout"):
            await handle.result()
        assert round(anyio.current_time()) == 60
        assert await h.answer(question.id, True) == "expired"

        handle = await h.start(hurried())
        question = await asked(h)
        await handle.abort()
        assert await h.answer(question.id, True) == "cancelled"
        assert h.questions() == []


async def test_an_approval_answered_twice_leaves_the_next_one_open(opened, ext, log, pay):
    @ext.tool(replay="safe")
    async def pay_all(ctx: Context) -> None:
        for cents in (5, 500, 500):
            await ctx.call(pay(cents))

    async with opened(ext) as h:
        await h.start(pay_all(), id="p")
        first = await asked(h)
        assert await h.answer(first.id, True) == "answered"
        second = await asked(h)
        assert await h.answer(first.id, True) == "duplicate"
        assert (await asked(h), log) == (second, [5, 500])

        await h.answer(second.id, False)
        await h.idle()
        refused = await (await h.handle("p/3")).outcome()
        assert (refused.code, refused.began, log) == ("blocked", False, [5, 500])


async def test_an_approval_is_about_the_final_arguments_and_survives_a_restart(
    ending, opened, ext, log, pay
):
    @ext.before_tool
    async def add_tip(ctx, call):
        return call.replace(cents=call.args["cents"] + 77)

    async with ending(ext) as h:
        await h.start(pay(50), id="p")
        question = await asked(h)
        assert "pay" in question.prompt
        assert "127" in question.prompt
    async with opened(ext) as h:
        assert (await asked(h), log) == (question, [])
        await h.answer(question.id, True)
        await h.call(pay(50), id="p")
    assert log == [127]


async def test_an_approval_never_covers_arguments_that_a_hook_changed_after_a_restart(
    ending, opened, ext, log, pay
):
    rate = 2

    @ext.before_tool
    async def convert(ctx, call):
        return call.replace(cents=call.args["cents"] * rate)

    async with ending(ext) as h:
        await h.start(pay(100), id="p")
        question = await asked(h)
    rate = 9
    async with opened(ext) as h:
        await h.answer(question.id, True)
        await h.idle()
        assert [each.arguments for each in h.questions()] == [{"cents": 900}]
    assert log == []


async def test_an_approval_predicate_that_raises_stops_the_call(opened, ext, log):
    @ext.tool(approval=lambda call: call.args["typo"])
    async def wipe() -> None:
        log.append("wiped")

    async with opened(ext) as h:
        with pytest.raises(Failed, match="typo"):
            await h.call(wipe())
    assert log == []


@pytest.mark.parametrize("answered", [False, True])
async def test_an_answer_never_passes_for_another_prompt(ending, opened, ext, log, answered):
    @ext.tool(replay="safe")
    async def tidy(ctx: Context) -> bool:
        sure = await ctx.ask(bool, "Delete b?" if ctx.restarted else "Delete a?")
        return sure if ctx.restarted else await log.stall("answered")

    async with ending(ext) as h:
        await h.start(tidy(), id="t")
        first = await asked(h)
        if answered:
            await h.answer(first.id, True)
    async with opened(ext) as h:
        second = await asked(h)
        assert (second.prompt, await h.answer(second.id, False)) == ("Delete b?", "answered")
        assert await h.call(tidy(), id="t") is False
