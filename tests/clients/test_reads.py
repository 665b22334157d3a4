"""What a client sees of its own commands, and of work that waits for a runner."""

import shutil
import sys
from contextlib import closing

import pytest

from harness import Call, Context, Extension, Failed, HarnessError, KeyConflict, connect
from harness.blocking import open_harness
from harness.client import link, lookout
from harness.journal import open_inbox, open_reader
from tests.clients.counting import Count, Tally, app, double


@pytest.fixture
def client(location):
    with connect(location) as client:
        yield client


@pytest.fixture
def delete(location):
    return lambda: [file.unlink() for file in location.parent.glob(f"{location.name}*")]


@pytest.mark.parametrize("entries", [0, 1, 9])
def test_a_watch_raises_once_its_journal_is_deleted(client, location, delete, entries):
    def fill(count):
        with open_harness(location, app) as h:
            for number in range(count):
                h.append("notes", number)

    assert client.list() == []
    fill(3)
    begun, unbegun = client.watch(0, stream="notes"), client.watch(stream="notes")
    assert [next(begun).detail for _ in range(3)] == ["0", "1", "2"]
    delete()
    if entries:
        fill(entries)
    for watch in begun, unbegun:
        with pytest.raises(HarnessError, match="deleted or replaced"):
            next(watch)


def test_every_client_finds_work_whose_start_is_queued(client, location):
    client.start(double(1), id="a/b", priority=2)
    client.start(double(1), id="a/b")
    client.start_all({"later": double(2)}, at=3600)
    client.send("t", Count(1), start=Tally())
    with closing(open_inbox(location)) as inbox:
        inbox.put("nonsense")
    with connect(location, app) as other:
        record, found = other.record("a/b"), other.handle("a/b")
        assert (record.id, record.status, record.priority, record.seq) == ("a%2Fb", "pending", 2, 0)
        assert [each.id for each in other.live()] == ["a%2Fb", "later", "t"]
        assert [each.id for each in other.list(name="double", limit=1)] == ["later"]
        assert [each.id for each in other.list(status="waiting")] == ["later"]
        assert other.list(status="completed") == other.list(until_ms=1) == other.questions() == []
        assert (other.handle("t").state(), client.handle("t").state()) == (Tally(), {})
        assert other.handle("nobody") is None
        with open_harness(location, app):
            assert found.result() == 2
            assert [each.id for each in client.list() if each.seq == 0] == []


def test_a_queued_start_never_hides_the_work_that_has_its_id(client, location):
    with open_harness(location, app):
        client.call(double(1), id="d")
    refused = client.start(double(2), id="d")
    assert [each.status for each in client.list()] == ["completed"]
    assert client.live() == []
    with pytest.raises(TimeoutError):
        refused.result(0)
    with open_harness(location, app):
        for wait in (refused.result, lambda: client.result(refused)):
            with pytest.raises(KeyConflict):
                wait()


def test_a_read_shows_the_commands_that_came_before_it(client, location):
    with open_harness(location, app):
        for n in range(10):
            client.start(double(n), id=f"d{n}", at=3600)
            client.hold(f"d{n}")
            assert client.record(f"d{n}").held


def test_a_read_says_so_if_a_live_runner_applies_nothing(client, location, monkeypatch):
    monkeypatch.setattr(link, "_RUNNER_SECONDS_MAX", 0)
    with open_harness(location, app, paused=True):
        client.abort("d")
        with pytest.raises(TimeoutError, match="paused or stuck"):
            client.live()


def test_a_call_that_no_runner_takes_in_time_ends_and_never_begins(client, location, ext, log):
    @ext.tool
    async def charge() -> None:
        log.append("charged")

    with pytest.raises(TimeoutError, match="start a runner"):
        client.call(charge(), id="c", timeout=0.01)
    with open_harness(location, ext):
        assert (client.outcome("c").code, log) == ("timeout", [])


def test_a_result_after_a_retry_is_that_of_the_retry(client, location, ext, log):
    @ext.tool(replay="safe")
    async def flaky() -> int:
        log.append("tried")
        return 1 // (len(log) - 1)

    with open_harness(location, ext), pytest.raises(Failed):
        (started := client.start(flaky(), id="f")).result()
    client.retry("f")
    with pytest.raises(TimeoutError):
        started.result(0)
    with open_harness(location, ext):
        assert started.result() == client.result("f") == 1


def test_a_settlement_says_nothing_of_a_call_that_was_made_again(client, location, ext):
    @ext.tool
    async def charge() -> None:
        raise ConnectionError

    with open_harness(location, ext):
        assert client.start(charge(), id="c").outcome().in_doubt
    stale = client.settle("c", no_effect=True)
    with closing(open_inbox(location)) as inbox:
        number, command = inbox.pending()[-1]
        inbox.drop([number])
        with open_harness(location, ext) as h:
            assert h.retry("c", repeat_interrupted=True).outcome().in_doubt
            inbox.put(command)
            with pytest.raises(HarnessError, match="made again"):
                stale.reply()
            assert client.outcome("c").in_doubt


def test_a_receipt_outlives_its_pruned_reply(client, location, monkeypatch):
    monkeypatch.setattr(lookout, "_DOUBT_SECONDS", 0)
    started, aborted = client.start(Tally(), id="t"), client.abort("nobody")
    with open_harness(location, app, clock=lambda: 10**9) as h:
        h.idle()
    with open_harness(location, app) as h:
        h.prune(0)
        assert [each.id for each in client.list(roots=True)] == ["t"]
        with pytest.raises(HarnessError, match="reply has been pruned"):
            aborted.reply()
        h.send("t", Count(-1))
        assert started.result() == []
        h.prune(0)
        with pytest.raises(HarnessError, match="t has been pruned"):
            started.result()


def test_work_that_was_deleted_with_its_reply_holds_up_no_wait(client, location, monkeypatch):
    monkeypatch.setattr(lookout, "_DOUBT_SECONDS", 0)
    started = client.start(double(1), id="d")
    with open_harness(location, app) as h:
        h.idle()
        assert h.delete("d")
        assert client.list() == []
        with pytest.raises(HarnessError, match="has been deleted"):
            started.result()
        client.call(double(1), id="d")
        deleting = client.delete("d")
        assert (client.record("d"), deleting.reply()) == (None, True)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a client polls")
def test_the_runner_wakes_a_waiting_client_and_leaves_no_pipe(
    location, monkeypatch, tmp_path_factory
):
    monkeypatch.setattr(lookout, "_PAUSES_WITH_CHIME", (3600, 3600))
    with open_harness(location, app), connect(location) as client:
        assert [client.call(Call("double", {"n": n})) for n in range(10)] == [*range(0, 20, 2)]
        assert client.abort("nobody").reply() is False
    shutil.copytree(location.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)


def test_a_client_backs_a_journal_up(client, location, tmp_path):
    with open_harness(location, app):
        client.call(double(1), id="d")
        client.backup(tmp_path / "backup.db")
    with open_reader(tmp_path / "backup.db") as backup:
        assert backup.record("d") == client.read(lambda journal: journal.record("d"))


def test_a_wait_for_an_id_raises_the_refusal_of_its_start(client, location):
    client.start(Call("double", {"n": "many"}), id="wrong")
    client.start(double(1), id="taken"), client.start(double(2), id="taken")
    with open_harness(location, app):
        with pytest.raises(Failed, match="Expected `int`"):
            client.result("wrong")
        assert client.result("taken") == 2
    client.start(double(1), id="taken")
    assert client.result("taken", timeout=0) == 2


@pytest.mark.parametrize("id", ["a/b", "a%2Fb", "%", '@"tea"\\\n', "%/é", "=1"])
def test_a_queued_start_is_found_by_each_form_of_its_id(client, id):
    client.start(double(0), id="other")
    started = client.start(Call('"é"', {}), id=id)
    assert {client.record(each).id for each in (id, started, started.id)} == {started.id}
    assert [record.id for record in client.list(name='"é"', status="pending")] == [started.id]


def test_a_step_is_not_read_as_the_tool_that_has_its_name(location):
    ext = Extension("steps")

    @ext.tool
    async def spell(ctx: Context) -> str:
        return await ctx.step("double", lambda: "twice", key="word")

    with open_harness(location, app, ext), connect(location, app, ext) as client:
        assert client.call(spell(), id="s") == client.result("s/word") == "twice"
