"""A sweep can't pass by doing nothing, and tests a deploy at every point."""

import asyncio
import types

import anyio
import pytest
import trio

from harness import Context, Done, Extension, Failed, HarnessError, Sleep, Task, phase
from harness.testing import every_crash, run_alone

app, charges = Extension("app"), []
SLEEPS = {"trio": trio.sleep, "asyncio": asyncio.sleep}


class Declined(Exception):
    pass


class Expired(Declined):
    pass


@app.tool(replay="safe")
async def charge(library: str) -> None:
    await SLEEPS[library](3600)
    charges.append(1)


@app.tool
async def decline() -> None:
    raise Expired("last May")


@app.tool(replay="safe")
async def slip() -> None:
    charges.apend(1)


@app.tool(replay="safe")
async def pay(ctx: Context, how: str, shrug: bool = False) -> None:
    try:
        await ctx.call({"decline": decline(), "slip": slip(), "asyncio": charge("asyncio")}[how])
    except Failed:
        if not shrug:
            raise


@app.tool(replay="safe")
async def forgetful(ctx: Context) -> None:
    if charges:
        await ctx.call(decline())
    charges.append(1)
    await ctx.sleep(1)


@app.tool(timeout=1)
async def stall() -> None:
    await anyio.sleep_forever()


def sweep(work, check=lambda outcome: None, **options):
    @every_crash(app, **options)
    async def test(trial):
        charges.clear()
        check(await trial.run(work))
        assert len(charges) <= 1

    test()


@pytest.mark.parametrize("event_loop", SLEEPS)
def test_a_double_charge_is_found_on_its_own_loop(event_loop):
    with pytest.raises(AssertionError, match="after `charge` began, before its result was stored"):
        sweep(charge(event_loop), event_loop=event_loop)


@pytest.mark.parametrize(
    "work, runs_on, needs",
    [
        (charge("asyncio"), "trio", "asyncio"),
        (charge("trio"), "asyncio", "trio"),
        (pay("asyncio", shrug=True), "trio", "asyncio"),
    ],
)
def test_the_wrong_loop_fails_whatever_is_allowed(work, runs_on, needs):
    with pytest.raises(HarnessError, match=f'pass `event_loop="{needs}"`'):
        sweep(work, event_loop=runs_on, may_fail=[Exception])


def test_the_wrong_loop_in_the_test_itself_or_in_run_alone_names_the_remedy():
    @every_crash(app)
    async def test(trial):
        await asyncio.sleep(1)

    with pytest.raises(RuntimeError, match='event_loop="asyncio"'):
        test()
    with pytest.raises(HarnessError, match="Run this test on trio"):
        asyncio.run(run_alone(charge("trio")))


def only_if_completed(outcome):
    assert outcome.status != "completed" or charges


def either_way(outcome):
    assert outcome.status in ("completed", "failed")


def insists(outcome):
    assert outcome.status == "failed"


@pytest.mark.parametrize("check", [print, only_if_completed, either_way])
def test_a_failure_that_the_test_lets_pass_fails_it(check):
    with pytest.raises(AssertionError, match=r"(?s)`decline`.*last May.*may_fail=\[Expired\]"):
        sweep(pay("decline"), check)


def test_a_timeout_that_nobody_expected_fails_and_can_be_allowed():
    with pytest.raises(AssertionError, match=r"may_fail=\['timeout'\].*real_time=True"):
        sweep(stall())
    sweep(stall(), may_fail=["timeout"])


def test_a_failure_that_is_asserted_listed_caught_or_handled_is_expected():
    @every_crash(app)
    async def catches(trial):
        with pytest.raises(Failed):
            await trial.drive(lambda h: h.call(decline(), id="d"))

    catches()
    sweep(pay("decline"), insists)
    sweep(pay("decline"), may_fail=[Declined])
    sweep(pay("decline", shrug=True))
    with pytest.raises(AssertionError, match="Expired"):
        sweep(pay("decline"), may_fail=[OSError, "timeout"])


def test_a_slip_in_the_code_fails_though_its_caller_shrugs():
    with pytest.raises(AssertionError, match=r"`slip`.*AttributeError"):
        sweep(pay("slip", shrug=True))


def test_a_misuse_that_only_a_replay_shows_fails():
    with pytest.raises(AssertionError, match=r"(?s)KeyConflict.*The earliest point that fails"):
        sweep(forgetful())


def test_work_that_the_test_has_deleted_did_run():
    ext = Extension("notes")

    @ext.tool(replay="safe")
    async def note() -> None: ...

    async def main(h):
        await h.call(note(), id="gone")
        await h.delete("gone")

    @every_crash(ext, modes=["crash"])
    async def test(trial):
        await trial.drive(main)

    test()


def test_a_drive_that_starts_nothing_fails():
    @every_crash(app)
    async def test(trial):
        await trial.drive(lambda h: h.idle())

    with pytest.raises(HarnessError, match="ran no work"):
        test()


@pytest.mark.parametrize(
    "options, remedy",
    [
        ({"event_loop": "curio"}, "'trio' or 'asyncio'"),
        ({"upgrade_to": app}, r"upgrade_to=\[new\]"),
        ({"may_fail": Declined}, "brackets"),
        ({"may_fail": ["Declined"]}, "exception classes"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, remedy):
    with pytest.raises(HarnessError, match=remedy):
        every_crash(app, **options)


def release(name, last_phase, field, **options):
    """One version of a shop, whose order sleeps for a day between two phases."""
    shop = Extension("shop")

    async def place(self, ctx):
        return Sleep(86400, then=getattr(self, last_phase))

    async def finish(self, ctx):
        return Done(f"{getattr(self, field)} by {name}")

    def fill(members):
        phases = {"place": phase(place), last_phase: phase(finish)}
        members.update(phases, __annotations__={field: str})

    return shop, shop.task(**options)(types.new_class("Order", (Task[str],), exec_body=fill))


OLD, Order = release("old", "ship", "sku")


def deploy(new, **options):
    results = set()

    @every_crash(OLD, upgrade_to=[new], **options)
    async def test(trial):
        results.add(((await trial.run(Order("tea"))).unwrap(), trial.upgraded))

    test()
    return results


@pytest.mark.parametrize("event_loop", SLEEPS)
def test_a_deploy_with_a_migration_finishes_the_work_from_every_point(event_loop):
    new, _ = release("new", "ship", "item", version=2, migrate=lambda old, _: {"item": old["sku"]})
    assert deploy(new, event_loop=event_loop, modes=["crash", "close", "kill"]) == {
        ("tea by old", False),
        ("tea by new", True),
        ("tea by old", True),  # It had ended by then.
    }


@pytest.mark.parametrize(
    "new, why",
    [(release("new", "send", "sku")[0], "ship"), (release("new", "ship", "item")[0], "item")],
)
def test_a_deploy_that_strands_work_fails_and_says_why(new, why):
    with pytest.raises(AssertionError, match=rf"leaves work blocked:\n  run-1: .*{why}"):
        deploy(new)


@pytest.mark.parametrize("code", ["abort handler", "`reconcile`", "held `reconcile`"])
def test_a_slip_in_code_that_fails_no_work_fails_the_sweep(code):
    shop = Extension("shop")

    @shop.tool(on_doubt="hold" if "held" in code else "fail")
    async def book() -> None:
        raise Declined

    async def handler(ctx, call, reason):
        charges.apend(1)

    async def find(ctx, call) -> None:
        charges.apend(1)

    book.on_abort(handler) if code == "abort handler" else book.reconcile(find)

    async def test(trial):
        async def drive(h):
            await h.start(book(), id="b")
            await anyio.sleep(3600)

        await trial.drive(drive)

    with pytest.raises(AssertionError, match=f"{code.removeprefix('held ')} of `book`.*'apend'"):
        every_crash(shop, may_fail=[Declined])(test)()
    every_crash(shop, may_fail=[Declined, AttributeError])(test)()
