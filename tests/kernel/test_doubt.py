"""An unsafe call that began and didn't complete is in doubt, until code or a person settles it."""

from contextlib import suppress

import anyio
import pytest

from harness import (
    BadValue,
    Context,
    DefinitionError,
    Failed,
    HarnessError,
    NoEffect,
    Retry,
    connect_async,
)
from harness.journal import copy_journal, open_reader
from tests.kernel.conftest import open_harness


class Declined(NoEffect):
    pass


class Bank:
    """`plan` says how each beginning of a charge goes. With none left, it succeeds."""

    def __init__(self, ext, log, *, reconciles=True, reconcile=None, **options):
        self.plan, self.charges, self.keys, self.down = [], {}, [], 0
        bank = self

        @ext.tool(**options)
        async def charge(ctx: Context, cents: int) -> str:
            bank.keys.append(ctx.idempotency_key)
            how = bank.plan.pop(0) if bank.plan else "succeeds"
            if "before" not in how:
                bank.charges[ctx.idempotency_key] = "ch_1"
            if "hangs" in how:
                await log.stall("charging")
            if "raises" in how:
                raise TimeoutError("no reply")
            if "declines" in how:
                raise Declined("no funds")
            return object() if how == "unstorable" else "ch_1"

        async def find(ctx, call):
            log.append(("asked", round(anyio.current_time())))
            assert call.args == {"cents": 5}
            if bank.down:
                bank.down -= 1
                raise ConnectionError("the bank is down")
            if ctx.idempotency_key not in bank.charges:
                raise NoEffect("no such charge")
            return bank.charges[ctx.idempotency_key]

        if reconciles:
            charge.reconcile(**reconcile or {})(find)
        self.charge, self.work = charge, charge(5)


async def outcome_of(h, id):
    return await (await h.handle(id)).outcome()


def asked(log):
    return [entry[1] for entry in log if entry[0] == "asked"]


@pytest.mark.parametrize(
    ("how", "code", "exception", "in_doubt"),
    [
        ("raises", "error", "TimeoutError", True),
        ("hangs", "timeout", None, True),
        ("unstorable", "error", "BadValue", True),
        ("declines before", "error", "Declined", False),
    ],
)
async def test_every_ending_but_no_effect_is_in_doubt_and_its_callers_are_told(
    opened, ext, log, autojump_clock, how, code, exception, in_doubt
):
    bank = Bank(ext, log, reconciles=False, timeout=10)
    bank.plan = [how]

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> str:
        return await ctx.call(bank.work)

    async with opened(ext) as h:
        with pytest.raises(Failed) as caught:
            await h.call(order(), id="o")
        inner = await outcome_of(h, "o/1")
    assert (inner.code, inner.exception, inner.in_doubt) == (code, exception, in_doubt)
    assert (caught.value.in_doubt, caught.value.exception) == (in_doubt, exception or "Failed")


async def test_an_exception_that_a_retry_names_leaves_no_doubt(opened, ext, log, autojump_clock):
    bank = Bank(ext, log, reconciles=False, retry=Retry(2, on=TimeoutError))
    bank.plan = ["raises before"] * 2
    async with opened(ext) as h:
        assert not (await (await h.start(bank.work)).outcome()).in_doubt


async def test_an_abort_leaves_doubt_only_once_the_body_has_begun(opened, ext, log):
    bank = Bank(ext, log, reconciles=False, limit=1)
    bank.plan = ["hangs"]

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> None:
        await ctx.map([bank.work] * 2)

    async with opened(ext) as h:
        await h.start(order(), id="o")
        await log.reaches("charging")
        await h.abort("o")
        doubts = [(await outcome_of(h, id)).in_doubt for id in ("o", "o/1", "o/2")]
    assert doubts == [True, True, False]


@pytest.mark.parametrize(("how", "beginnings"), [("hangs", 1), ("hangs before", 2)])
async def test_after_a_restart_a_call_is_found_or_made_again_with_its_key(
    ending, opened, ext, log, autojump_clock, how, beginnings
):
    bank = Bank(ext, log)
    bank.plan = [how]
    async with ending(ext) as h:
        await h.start(bank.work, id="c")
        await log.reaches("charging")
    async with opened(ext) as h:
        assert await h.call(bank.work, id="c") == "ch_1"
    assert (len(bank.keys), len(set(bank.keys)), len(bank.charges)) == (beginnings, 1, 1)


@pytest.mark.parametrize("how", ["raises", "hangs", "unstorable", "hangs before"])
async def test_its_caller_never_hears_of_a_doubt_that_is_reconciled(
    opened, ext, log, autojump_clock, how
):
    bank = Bank(ext, log, timeout=10)
    bank.plan = [how]
    async with opened(ext) as h:
        assert await h.call(bank.work) == "ch_1"


@pytest.mark.parametrize("retry", [None, Retry(2, on=NoEffect)])
async def test_a_body_that_raised_with_no_effect_fails_or_follows_its_retry(
    opened, ext, log, autojump_clock, retry
):
    bank = Bank(ext, log, retry=retry)
    bank.plan = ["raises before"]
    async with opened(ext) as h:
        outcome = await (await h.start(bank.work)).outcome()
    expected = ("ch_1", None) if retry else (None, "TimeoutError")
    assert (outcome.value, outcome.exception, outcome.in_doubt) == (*expected, False)


@pytest.mark.parametrize("how", ["raises", "hangs", "is aborted", "is cut off"])
@pytest.mark.parametrize("tries", [1, 10])
async def test_a_request_that_arrives_after_the_first_look_is_found_by_the_second(
    ending, opened, ext, log, autojump_clock, how, tries
):
    bank = Bank(ext, log, timeout=10, reconcile={"retry": Retry(tries)})
    bank.plan = ["raises before" if how == "raises" else "hangs before"]
    async with ending(ext) as h:
        await h.start(bank.work, id="c")
        await anyio.sleep(1)
        if how == "is aborted":
            await h.abort("c")
        await anyio.sleep(0 if how == "is cut off" else 10)
    async with opened(ext) as h:
        await anyio.sleep(10)
        assert len(asked(log)) == 1
        bank.charges[bank.keys[0]] = "ch_late"
        assert await h.call(bank.work, id="c") == "ch_late"
    first, second = asked(log)
    assert (second - first, len(bank.keys)) == (30, 1)


@pytest.mark.parametrize(("after", "looks"), [(None, [10, 40]), (0, [10]), (5, [15])])
async def test_one_look_is_enough_once_the_tool_has_said_how_long_to_wait(
    opened, ext, log, autojump_clock, after, looks
):
    bank = Bank(ext, log, timeout=10, reconcile={"after": after})
    bank.plan = ["hangs before"]
    async with opened(ext) as h:
        assert await h.call(bank.work) == "ch_1"
    assert (asked(log), len(bank.keys)) == (looks, 2)


async def test_a_second_look_that_never_works_leaves_the_doubt(opened, ext, log, autojump_clock):
    bank = Bank(ext, log, reconcile={"retry": Retry(2)})
    bank.plan = ["raises before"]
    async with opened(ext) as h:
        handle = await h.start(bank.work)
        await anyio.sleep(1)
        bank.down = 99
        assert (await handle.outcome()).in_doubt
    assert asked(log) == [0, 30, 31]


async def test_repeats_are_bounded(opened, ext, log, autojump_clock):
    bank = Bank(ext, log, timeout=10)
    bank.plan = ["hangs before"] * 9
    async with opened(ext) as h:
        outcome = await (await h.start(bank.work)).outcome()
    assert (outcome.code, outcome.in_doubt, len(bank.keys)) == ("timeout", False, 3)


async def test_reconcile_waits_and_backs_off_through_a_restart(
    ending, opened, ext, log, autojump_clock
):
    bank = Bank(ext, log, reconcile={"after": 30, "retry": Retry(5, delay=100)})
    bank.plan, bank.down = ["raises"], 2
    async with ending(ext) as h:
        await h.start(bank.work, id="c")
        await anyio.sleep(50)
    async with opened(ext) as h:
        assert await h.call(bank.work, id="c") == "ch_1"
    assert asked(log) == [30, 130, 330]


async def test_a_reconcile_that_never_works_leaves_the_doubt(opened, ext, log, autojump_clock):
    bank = Bank(ext, log, reconcile={"retry": Retry(3)})
    bank.plan, bank.down = ["raises"], 99
    async with opened(ext) as h:
        with pytest.raises(Failed, match=r"no reply.*the bank is down") as caught:
            await h.call(bank.work)
    assert (caught.value.in_doubt, len(asked(log)), len(bank.keys)) == (True, 3, 1)


@pytest.mark.parametrize("has_handler", [False, True])
@pytest.mark.parametrize("how", ["hangs", "hangs before"])
async def test_after_an_abort_it_only_records_what_happened(
    opened, ext, log, autojump_clock, how, has_handler
):
    bank, seen = Bank(ext, log), []
    bank.plan = [how]
    if has_handler:

        @bank.charge.on_abort
        async def refund(ctx, call, reason):
            seen.append((ctx.outcome.value, ctx.outcome.in_doubt))

    async with opened(ext) as h:
        handle = await h.start(bank.work)
        await log.reaches("charging")
        await handle.abort()
        outcome = await handle.outcome()
    found = "ch_1" if how == "hangs" else None
    # An effect that no handler of its own undoes stands, so its owner sees a result.
    assert outcome.status == ("completed" if found and not has_handler else "aborted")
    assert (outcome.value, outcome.in_doubt, len(bank.keys)) == (found, False, 1)
    assert seen == [(found, False)] * has_handler


async def test_a_reconciled_result_goes_through_the_hooks(opened, ext, log):
    bank = Bank(ext, log)
    bank.plan = ["raises"]

    @ext.after_tool
    async def mask(ctx, call, outcome):
        log.append(outcome.status)
        return outcome.replace(value="masked")

    async with opened(ext) as h:
        assert await h.call(bank.work) == "masked"
    assert log[1:] == ["completed"]


async def test_a_call_that_begins_again_keeps_what_it_had_done(ending, opened, ext, log):
    @ext.tool
    async def reserve() -> None:
        log.append("reserved")

    @ext.tool(replay="safe")
    async def quote() -> None:
        await log.stall_once("quoting")

    @ext.tool
    async def book(ctx: Context) -> None:
        await ctx.call(reserve())
        await ctx.call(quote())
        await ctx.call(reserve())

    @book.reconcile(after=0)
    async def find(ctx, call):
        raise NoEffect

    async with ending(ext) as h:
        await h.start(book(), id="b")
        await log.reaches("quoting")
    async with opened(ext) as h:
        await h.call(book(), id="b")
    assert log == ["reserved", "quoting", "quoting", "reserved"]


@pytest.mark.parametrize(
    ("told", "beginnings"), [({"result": "ch_1"}, 1), ({"no_effect": True}, 2)]
)
async def test_a_held_call_waits_through_restarts_for_a_person(
    ending, opened, ext, log, told, beginnings
):
    bank = Bank(ext, log, reconciles=False, on_doubt="hold")
    bank.plan = ["hangs"]
    async with ending(ext) as h:
        await h.start(bank.work, id="c")
        await log.reaches("charging")
    async with ending(ext) as h:
        await h.idle()
    async with opened(ext) as h:
        await h.idle()
        held = h.record("c")
        assert (held.status, held.in_doubt, h.recovery.blocked) == ("blocked", True, 0)
        with pytest.raises(BadValue, match="result of charge"):
            await h.settle("c", result=7)
        for both in ({}, {"result": "x", "no_effect": True}):
            with pytest.raises(BadValue, match="either"):
                await h.settle("c", **both)
        assert h.record("c") == held
        await h.settle("c", **told)
        assert await h.call(bank.work, id="c") == "ch_1"
        with pytest.raises(HarnessError, match="not in doubt"):
            await h.settle("c", **told)
    assert len(bank.keys) == beginnings


async def test_an_abort_ends_a_held_call_in_doubt(opened, ext, log):
    bank = Bank(ext, log, reconciles=False, on_doubt="hold")
    bank.plan = ["raises"]
    async with opened(ext) as h:
        handle = await h.start(bank.work)
        await h.idle()
        await handle.abort()
        outcome = await handle.outcome()
    assert (outcome.status, outcome.in_doubt) == ("aborted", True)


async def test_a_person_can_settle_a_call_while_its_reconcile_runs(opened, ext, log):
    bank = Bank(ext, log, reconciles=False)
    bank.plan = ["raises"]

    @bank.charge.reconcile
    async def find(ctx, call):
        await log.stall("finding")

    async with opened(ext) as h:
        handle = await h.start(bank.work)
        await log.reaches("finding")
        await h.settle(handle, result="ch_9")
        assert await handle.result() == "ch_9"


async def test_older_code_with_no_reconcile_holds_the_call(ending, opened, ext, log):
    new, old = Bank(ext, log), Bank(older := type(ext)("app"), log, reconciles=False)
    new.plan = ["hangs"]
    async with ending(ext) as h:
        await h.start(new.work, id="c")
        await log.reaches("charging")
    async with opened(older) as h:
        await h.idle()
        assert h.record("c").status == "blocked"
    async with opened(ext) as h:
        assert await h.call(new.work, id="c") == "ch_1"
    assert not old.keys


async def test_a_rerun_sees_a_doubt_as_it_first_did_though_it_was_settled(ending, opened, ext, log):
    bank = Bank(ext, log, reconciles=False)
    bank.plan = ["raises"]

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> bool:
        outcome = await ctx.start(bank.work).outcome()
        await log.stall_once("told")
        return outcome.in_doubt

    async with ending(ext) as h:
        await h.start(order(), id="o")
        await log.reaches("told")
        await h.settle("o/1", result="ch_1")
        assert not (await outcome_of(h, "o/1")).in_doubt
    async with opened(ext) as h:
        assert await h.call(order(), id="o") is True


def test_a_safe_tool_is_never_in_doubt(ext, log):
    with pytest.raises(DefinitionError, match="never in doubt"):
        Bank(ext, log, replay="safe")
    with pytest.raises(DefinitionError, match="'fail' or 'hold'"):
        Bank(type(ext)("other"), log, on_doubt="wait")


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://app:hunter2secret@db/shop",
        "GET /v1?api_key=hunter2secret&x=1",
        "{'password': 'hunter2secret'}",
        "Authorization: Bearer hunter2secret0000",
        "bad key sk-hunter2secret",
        "the value was hunter2secret-from-env",
    ],
)
async def test_a_secret_in_an_exception_is_not_stored(opened, ext, monkeypatch, text):
    monkeypatch.setenv("BANK_TOKEN", "hunter2secret-from-env")

    @ext.tool
    async def leak() -> None:
        raise ConnectionError(text)

    async with opened(ext) as h:
        outcome = await (await h.start(leak())).outcome()
    assert "[REDACTED]" in outcome.message
    assert "hunter2" not in outcome.message + outcome.traceback


async def test_a_retry_has_a_reconcile_that_gave_up_look_again(opened, ext, log, autojump_clock):
    bank = Bank(ext, log, on_doubt="hold", reconcile={"retry": Retry(2)})
    bank.plan, bank.down = ["raises"], 2

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> str:
        return await ctx.call(bank.work)

    async with opened(ext) as h:
        handle = await h.start(order(), id="o")
        await anyio.sleep(3600)
        assert h.record("o/1").blocked_by == "doubt"
        await h.retry("o")
        assert await handle.result() == "ch_1"
    assert (len(bank.keys), len(asked(log))) == (1, 3)


async def test_a_retry_of_a_held_call_that_nothing_can_settle_says_so(opened, ext, log):
    bank = Bank(ext, log, reconciles=False, on_doubt="hold", retry=Retry(3, delay=0, on=NoEffect))
    bank.plan = ["raises before"] * 2
    async with opened(ext) as h:
        await h.start(bank.work, id="c")
        for _ in range(2):
            await h.idle()
            with pytest.raises(HarnessError, match="is held in doubt"):
                await h.retry("c", repeat_interrupted=True)
            await h.settle("c", no_effect=True)
        assert await (await h.handle("c")).result() == "ch_1"


async def test_settling_a_failure_that_the_code_went_on_from_doesnt_redo_it(opened, ext, log):
    bank = Bank(ext, log, reconciles=False)
    bank.plan = ["raises before"]

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> None:
        try:
            await ctx.call(bank.work)
        except Failed:
            await ctx.call(bank.work)
        assert "mended" in log

    async with opened(ext) as h:
        await (await h.start(order(), id="o")).outcome()
        log.append("mended")
        await h.settle("o/1", no_effect=True)
        await (await h.retry("o")).result()
    assert (len(bank.keys), len(bank.charges)) == (2, 1)


async def restored(backup):
    async with open_harness(backup, paused=True) as h:
        await h.restore()
    return backup


async def test_a_settle_that_was_queued_in_a_backup_repeats_nothing(
    opened, location, ext, log, tmp_path
):
    bank = Bank(ext, log, reconciles=False, on_doubt="hold", retry=Retry(3, delay=0, on=NoEffect))
    bank.plan = ["raises before"]
    async with opened(ext) as h:
        await h.start(bank.work, id="c")
        await h.idle()
    async with connect_async(location) as client:
        await client.settle("c", no_effect=True)
    copy_journal(lambda: open_reader(location), backup := tmp_path / "backup.db")
    async with opened(ext) as h:
        await (await h.handle("c")).result()
    async with open_harness(await restored(backup), ext) as h:
        await h.idle()
        assert h.record("c").blocked_by == "doubt"
    assert len(bank.keys) == 2


@pytest.mark.parametrize(("ignore_restore", "made"), [(False, 1), (True, 2)])
async def test_only_its_own_option_lifts_the_suspicion_of_a_restore(
    opened, ext, log, tmp_path, ignore_restore, made
):
    bank = Bank(ext, log)

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> str:
        assert "mended" in log
        return await ctx.call(bank.work, key="charge")

    async with opened(ext) as h:
        await (await h.start(order(), id="o")).outcome()
        await h.backup(backup := tmp_path / "backup.db")
        log.append("mended")
        await (await h.retry("o")).result()
    async with open_harness(await restored(backup), ext) as h:
        await (await h.retry("o", ignore_unaccounted=True, ignore_restore=ignore_restore)).result()
    assert len(bank.keys) == made


async def test_lookups_keep_to_the_limit_of_their_tool(opened, ext, log, autojump_clock):
    @ext.tool(limit=2)
    async def charge(number: int) -> None:
        raise TimeoutError

    @charge.reconcile
    async def find(ctx, call):
        log.append(1)
        assert sum(log) <= 2
        await anyio.sleep(1)
        log.append(-1)

    async with opened(ext) as h:
        for handle in await h.start_all([charge(number) for number in range(6)]):
            await handle.result()
    assert log.count(1) == 6


@pytest.mark.parametrize("caller", ["body", "handler"])
async def test_the_calls_of_a_suspected_call_are_suspected_too(
    opened, ext, log, tmp_path, caller, autojump_clock
):
    bank = Bank(ext, log)

    @ext.tool
    async def order(ctx: Context) -> None:
        await ctx.call(bank.work)
        assert "restored" in log

    async def no_effect(ctx, call):
        raise NoEffect

    async def charge_a_fee(ctx, call, reason):
        await ctx.call(bank.work)

    order.reconcile(no_effect) if caller == "body" else order.on_abort(charge_a_fee)
    async with opened(ext) as h:
        handle = await h.start(order(), id="o", at=3600)
        await h.backup(backup := tmp_path / "backup.db")
        assert (await handle.outcome()).status == "failed"
    made = [*bank.keys]
    log.append("restored")
    async with open_harness(await restored(backup), ext) as h:
        await anyio.sleep(100)
        if caller == "handler":
            await h.abort("o")
            await h.idle()
        assert [each.name for each in h.live() if each.blocked_by == "doubt"] == ["charge"]
    assert bank.keys == made


@pytest.mark.parametrize("wait", ["question", "sleep in a copy"])
async def test_a_wait_in_a_backup_that_an_original_had_passed_lifts_no_suspicion(
    opened, ext, log, tmp_path, wait, autojump_clock
):
    bank = Bank(ext, log, reconciles=False)

    @ext.tool(replay="safe")
    async def order(ctx: Context) -> str:
        with suppress(Failed):
            await (ctx.ask(str, "Well?", timeout=100) if wait == "question" else ctx.sleep(100))
        return await ctx.call(bank.work)

    async with opened(ext) as h:
        handle = await h.start(order(), id="o", at=None if wait == "question" else 1)
        await h.idle()
        await h.backup(backup := tmp_path / "backup.db")
        for question in h.questions():
            await h.answer(question.id, "yes")
        await handle.result()
    if wait == "sleep in a copy":
        async with open_harness(backup, ext, paused=True) as h:
            await h.restore()
            await h.resume()
            await h.idle()
            await h.backup(backup := tmp_path / "second.db")
    async with open_harness(backup, ext, paused=True) as h:
        await h.restore()
        await h.resume()
        await anyio.sleep(1000)
        assert h.record("o/2").blocked_by == "doubt"
    assert len(bank.keys) == 1


@pytest.mark.parametrize("found", [True, False])
async def test_a_def_tools_reconcile_and_handler_run_in_threads(opened, ext, log, found):
    @ext.tool(replay="safe")
    async def note(text: str) -> str:
        log.append(text)
        return text

    @ext.tool
    def write() -> str:
        raise ConnectionError

    @write.reconcile(after=0)
    def find(ctx, call):
        row = ctx.call_blocking(note("looked"))
        if not found:
            raise NoEffect
        return row

    @write.on_abort
    def undo(ctx, call, reason):
        ctx.call_blocking(note(reason))

    async with opened(ext) as h:
        outcome = await (await h.start(write())).outcome()
    assert (outcome.value, outcome.in_doubt) == ("looked" if found else None, False)
    assert log == (["looked"] if found else ["looked", "failed"])
