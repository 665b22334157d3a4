"""Workers, in this process: what they claim, what they let go of, and what they pass on."""

import functools
import time
from contextlib import asynccontextmanager
from datetime import timedelta

import anyio
import anyio.to_thread
import pytest

from harness import (
    BadValue,
    Call,
    Context,
    DefinitionError,
    Done,
    Extension,
    Receive,
    Schedule,
    Signal,
    Sleep,
    Task,
    connect,
    open_harness,
    phase,
)
from harness.journal import open_inbox, open_reader
from harness.runtime.host.erasing import Eraser
from harness_ext.postgres import Worker, hosting, journals
from tests.postgres.server import execute

pytestmark = pytest.mark.timeout(60)
shop, billing = Extension("shop"), Extension("billing")
ran, gates = [], set()


class Go(Signal):
    text: str = ""


@shop.task
class Wait(Task[str]):
    @phase
    async def wait(self, ctx):
        return Receive(Go, then=self.go)

    @phase
    async def go(self, ctx, go: Go):
        return Done(go.text)


@shop.task
class Nap(Task[str]):
    seconds: float

    @phase
    async def sleep(self, ctx):
        return Sleep(self.seconds, then=self.wake)

    @phase
    async def wake(self, ctx):
        return Done("awake")


@shop.task
class Impatient(Task[None]):
    @phase(timeout=0.5)
    async def wait(self, ctx):
        await ctx.receive(Go)
        return Done(None)


async def pass_gate(gate: str) -> str:
    ran.append(gate)
    while gate not in gates:
        await anyio.sleep(0.01)
    return gate


unsafe = shop.tool(name="unsafe")(pass_gate)
safe = shop.tool(name="safe", replay="safe")(pass_gate)


@shop.tool
async def supervise(ctx: Context) -> str:
    return await ctx.call(Wait(), key="wait")


@shop.tool
def whose(ctx: Context) -> str:
    ctx.output("NUL \0 and a lone \ud800")
    return str(ctx.deps)


@billing.tool
async def invoice() -> str:
    return "invoiced"


async def lose_the_reply(gate: str) -> str:
    ran.append(gate)
    if gate not in gates:
        raise TimeoutError
    return "paid"


bank = Extension("bank")
pay = bank.tool(name="pay", on_doubt="hold")(lose_the_reply)
pay_once = bank.tool(name="pay_once")(lose_the_reply)
pay_and_look = bank.tool(name="pay_and_look")(lose_the_reply)


@pay_and_look.reconcile(after=0.6)
async def look(ctx, call):
    return "found"


@pytest.fixture(autouse=True)
def forget():
    ran.clear()
    gates.clear()


@pytest.fixture
def client(url):
    with connect(url) as connected:
        yield connected


def on_both_loops(story):
    @pytest.mark.parametrize("backend", ["trio", "asyncio"])
    def test(backend, url, client):
        anyio.run(story, url, client, backend=backend)

    return test


@asynccontextmanager
async def working(url, *extensions, linger=0, **options):
    """A worker, which is drained at the end of the block."""
    worker = Worker(url, *extensions, linger=linger, **options)
    async with anyio.create_task_group() as group:
        group.start_soon(worker.run)
        yield worker
        worker.drain()


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.01)


async def wait(method):
    return await anyio.to_thread.run_sync(functools.partial(method, timeout=30))


def listed(url):
    [row] = [
        row for row in journals(url) if f"journal={row['name']}" in url.split("?")[1].split("&")
    ]
    return row


async def state_is(url, state):
    await until(lambda: listed(url)["state"] == state)


def times_opened(url):
    with open_reader(url) as reader:
        return sum(event.detail == '"opened"' for event in reader.entries("@runs"))


@on_both_loops
async def test_a_waiting_journal_is_let_go_and_a_signal_wakes_it_on_another_worker(url, client):
    async with working(url, shop):
        order = client.start(Wait(), id="order")
        await state_is(url, "waiting")
        assert listed(url)["owner"] is None
    async with working(url, shop):
        client.send("order", Go("packed"))
        assert await wait(order.result) == "packed"
        await state_is(url, "idle")
    assert times_opened(url) == 2


async def test_a_timer_wakes_a_journal_that_nobody_holds(url, client):
    async with working(url, shop):
        client.start(Nap(1e10))
        await state_is(url, "waiting")
        assert await wait(client.start(Nap(1)).result) == "awake"
        await state_is(url, "waiting")
    assert 2 <= times_opened(url) <= 3


async def test_a_journal_with_a_steady_flow_of_commands_stays_with_its_worker(url, client):
    async with working(url, shop, linger=600) as worker:
        for _ in range(3):
            await wait(client.start(whose()).result)
        assert listed(url)["owner"] == worker.name
    assert (times_opened(url), listed(url)["state"]) == (1, "idle")


async def test_an_unsafe_call_that_waits_is_not_interrupted_by_letting_go(url, client):
    async with working(url, shop) as worker:
        call = client.start(supervise(), id="call")
        await wait(client.start(Nap(0.6)).result)
        assert listed(url)["owner"] == worker.name
        client.send("call/wait", Go("done"))
        assert await wait(call.result) == "done"


async def test_the_timeout_of_a_waiting_attempt_still_strikes(url, client):
    async with working(url, shop):
        assert (await wait(client.start(Impatient()).outcome)).code == "timeout"


@on_both_loops
async def test_a_drain_lets_bodies_finish_and_leaves_new_work_for_the_next_worker(url, client):
    async with working(url, shop) as worker:
        first = client.start(unsafe("first"))
        await until(lambda: ran)
        worker.drain()
        await anyio.wait_all_tasks_blocked()
        second = client.start(unsafe("second"))
        await wait(second.reply)
        gates.update(["first", "second"])
    assert (first.result(0), ran, listed(url)["state"]) == ("first", ["first"], "due")
    async with working(url, shop):
        assert await wait(second.result) == "second"


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("how", ["out of grace", "cancelled"])
def test_work_that_is_cut_short_is_handed_over_at_once(url, client, backend, how):
    async def story():
        calls = client.start(safe("safe")), client.start(unsafe("unsafe"))
        with anyio.CancelScope() as scope:
            async with working(f"{url}&lease=600", shop, grace=0):
                await until(lambda: len(ran) == 2)
                if how == "cancelled":
                    scope.cancel()
        assert listed(url)["state"] == "due"
        gates.add("safe")
        async with working(url, shop):
            assert [(await wait(call.outcome)).code for call in calls] == [None, "interrupted"]

    anyio.run(story, backend=backend)
    assert sorted(ran) == ["safe", "safe", "unsafe"]


async def test_a_worker_that_lacks_the_code_leaves_a_journal_untouched_for_another(url, client):
    url += "&lease=600"
    with connect(url) as patient:
        call = patient.start(Call("invoice"))
    async with working(url, shop):
        await state_is(url, "blocked")
        assert (times_opened(url), listed(url)["commands"]) == (0, 1)
        async with working(url, billing):
            assert await wait(call.result) == "invoiced"
            await state_is(url, "idle")


async def test_work_that_nobody_has_the_code_for_does_not_hold_up_the_rest(url):
    url += "&lease=0.5"
    with connect(url) as client:
        stuck = client.start(Call("invoice"))
        async with working(url, shop):
            assert await wait(client.start(whose()).result) == "None"
            await state_is(url, "blocked")
            assert await wait(client.start(whose()).result) == "None"
            async with working(url, shop, billing):
                assert await wait(stuck.result) == "invoiced"


async def test_a_journal_that_is_never_quiet_is_passed_to_a_worker_with_the_code(
    url, monkeypatch, caplog
):
    monkeypatch.setattr(hosting, "_OFFER_LEASES", (0.1,))
    url += "&lease=0.5"
    with connect(url) as client:
        client.add_schedule(Schedule("often", whose(), every=1))
        async with Worker(url, shop, linger=600).running():
            await wait(client.start(whose()).result)
            async with working(url, shop, billing):
                stuck = client.start(Call("invoice"))
                assert await wait(functools.partial(stuck.result, timeout=10)) == "invoiced"
    assert "has blocked work" in caplog.text


async def test_a_command_that_cannot_be_read_does_not_hold_up_the_rest(url, client):
    inbox = open_inbox(url)
    inbox.put("nonsense")
    inbox.close()
    async with working(f"{url}&lease=600", shop):
        assert await wait(client.start(whose()).result) == "None"


async def test_a_full_worker_takes_journals_in_turn_and_gives_each_its_deps(database):
    clients = [connect(f"{database}?journal={n}") for n in range(5)]
    calls = [
        (client.start(unsafe(str(n))), client.start(whose())) for n, client in enumerate(clients)
    ]
    async with working(database, shop, journals=2, deps_for=lambda name: f"deps of {name}"):
        await until(lambda: len(ran) == 2)
        assert [row["state"] for row in journals(database)] == ["running"] * 2 + ["due"] * 3
        gates.update("01234")
        assert [await wait(call.result) for _, call in calls] == [f"deps of {n}" for n in range(5)]
    for client in clients:
        client.close()


async def test_a_journal_that_fails_does_not_stop_the_others(database, caplog):
    with connect(f"{database}?journal=bad") as bad, connect(f"{database}?journal=good") as good:
        bad.start(whose())
        async with working(database, shop, deps_for={"good": "fine"}.__getitem__):
            assert await wait(good.start(whose()).result) == "fine"
    assert "journal=bad stopped" in caplog.text and journals(database)[0]["commands"] == 1


async def test_a_worker_goes_on_after_its_connections_are_ended(url, client):
    url += "&application_name=doomed"
    async with working(url, shop):
        call = client.start(unsafe("gate"))
        await until(lambda: ran)
        doom = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s"
        assert execute(url, doom, ("doomed",))
        gates.add("gate")
        assert await wait(call.result) == "gate"
        assert await wait(client.start(whose()).result) == "None"


async def test_a_worker_outlasts_an_outage_that_its_journals_do_not(url, client, relay, caplog):
    async with working(relay.through(f"{url}&patience=0&lease=0.5"), shop):
        call = client.start(safe("gate"))
        await until(lambda: ran)
        relay.is_cut = True
        gates.add("gate")
        await until(lambda: "can't reach" in caplog.text and listed(url)["state"] == "due")
        relay.is_cut = False
        assert await wait(call.result) == "gate"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"journals": 0}, "at least 1"),
        ({"journals": 10**10}, "ulimit -n"),
        ({"linger": float("nan")}, "seconds"),
        ({"grace": -1}, "seconds"),
        ({"sync": "off"}, "'full' or 'normal'"),
        ({"deps_for": {}}, "a function"),
        ({"deps": 1, "deps_for": str}, "either"),
    ],
)
def test_wrong_options_are_refused_before_any_journal_is_claimed(url, options, complaint):
    with pytest.raises(BadValue, match=complaint):
        Worker(url, shop, **options)


def test_a_retain_that_would_keep_nothing_is_refused_at_once(url):
    with pytest.raises(BadValue, match="above zero"):
        Worker(url, shop, retain=0)


async def test_a_worker_finishes_pruning_a_journal_before_it_lets_go(url):
    app = Extension("app")

    @app.tool(replay="safe")
    async def nothing() -> None: ...

    async with open_harness(url, app, clock=lambda: time.time() - 10 * 86_400) as h:
        await h.start_all([nothing()] * 50)
        await h.idle()
    async with open_harness(url, app, clock=lambda: time.time() - 86_400):
        pass
    with connect(url) as client, open_reader(url) as reader:
        client.start(nothing(), id="new")
        async with working(url, app, retain=86_400):
            await until(lambda: [record.id for record in reader.records()] == ["new"])


async def test_a_deletion_that_a_drain_cuts_off_is_finished_by_the_next_worker(url, monkeypatch):
    app, worker, delete_tree = Extension("app"), Worker(url), Eraser._delete_tree

    @app.tool(replay="safe")
    async def nothing() -> None: ...

    async def drain_instead(eraser, top):
        monkeypatch.setattr(Eraser, "_delete_tree", delete_tree)
        await until(lambda: not listed(url)["commands"])
        worker.drain()
        await anyio.sleep_forever()

    async with open_harness(url, app) as h:
        await h.call(nothing(), id="private")
    monkeypatch.setattr(Eraser, "_delete_tree", drain_instead)
    with connect(url) as client, open_reader(url) as reader:
        deleted = client.delete("private")
        await worker.run()
        assert reader.record("private") and listed(url)["state"] == "due"
        async with working(url):
            assert await wait(deleted.reply) is True
        assert reader.record("private") is None


def test_extensions_that_clash_are_refused_before_any_journal_is_claimed(url):
    with pytest.raises(DefinitionError, match="two extensions are named"):
        Worker(url, shop, Extension("shop"))


async def test_a_held_call_waits_for_a_person_and_is_not_passed_around(url, client):
    async with working(f"{url}&lease=0.5", bank), working(f"{url}&lease=0.5", bank):
        call = client.start(pay("held"), id="pay")
        await state_is(url, "waiting")
        assert (client.record("pay").blocked_by, listed(url)["due_ms"]) == ("doubt", None)
        client.settle("pay", result="found by hand")
        assert await wait(call.result) == "found by hand"
        await state_is(url, "idle")
    assert (ran, times_opened(url)) == (["held"], 2)


async def test_the_pause_before_a_reconcile_wakes_a_journal_that_nobody_holds(url, client):
    async with working(url, bank):
        assert await wait(client.start(pay_and_look("late")).result) == "found"
    assert ran == ["late"] and times_opened(url) <= 3


async def test_a_retry_wakes_a_journal_whose_work_had_all_ended(url, client):
    async with working(url, bank):
        call = client.start(pay_once("failed"), id="pay")
        assert (await wait(call.outcome)).in_doubt
        await state_is(url, "idle")
        client.settle("pay", no_effect=True)
        gates.add("failed")
        assert await wait((await wait(client.retry("pay").reply)).result) == "paid"
    assert ran == ["failed", "failed"]


@pytest.mark.parametrize("command", ["start_all", "send", "retry", "settle"])
async def test_any_command_that_needs_missing_code_is_left_for_another_worker(url, client, command):
    async with working(url, bank):
        await wait(client.start(pay_once("failed"), id="pay").outcome)
    receipt = {
        "start_all": lambda: client.start_all([pay("other")])[0],
        "send": lambda: client.send("other", Go(), start=pay("other")),
        "retry": lambda: client.retry("pay", repeat_interrupted=True),
        "settle": lambda: client.settle("pay", result="found"),
    }[command]()
    async with working(f"{url}&lease=600", shop):
        await state_is(url, "blocked")
        assert listed(url)["commands"] == 1
        async with working(url, bank):
            await wait(receipt.reply)


async def test_a_backup_is_not_claimed_until_it_is_restored(database, tmp_path, caplog):
    url = f"{database}?journal=backup"
    async with open_harness(tmp_path / "original.db", shop) as h:
        await h.start(Wait(), id="order")
        await h.backup(url)
    with connect(url) as client, connect(f"{database}?journal=other") as other:
        client.send("order", Go("packed"))
        async with working(database, shop):
            await wait(other.start(whose()).result)  # It became due later.
            assert (listed(url)["state"], listed(url)["commands"]) == ("backup", 1)
            async with open_harness(url, paused=True) as h:
                assert await h.restore()
            assert await wait(functools.partial(client.result, "order")) == "packed"
    assert not [each for each in caplog.records if each.levelname != "INFO"]


async def test_deps_and_durations_are_given_as_to_a_harness(url, client):
    async with working(url, shop, deps="the bank", grace=timedelta(minutes=1)):
        assert await wait(client.start(whose()).result) == "the bank"


@on_both_loops
async def test_a_journal_that_was_let_go_is_taken_up_for_each_firing(url, client):
    def firings():
        with open_reader(url) as reader:
            return [*reader.records(status="completed")]

    def is_let_go():
        return firings() and listed(url)["state"] == "waiting"

    client.add_schedule(Schedule("billing", invoice(), every=1))
    async with working(url, billing):
        await until(is_let_go)
        before = len(firings())
        await until(lambda: len(firings()) > before)
