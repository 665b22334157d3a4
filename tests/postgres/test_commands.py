"""The `harness` command, given URLs."""

import json

import pytest
import trio
from click.testing import CliRunner

from harness import Done, Extension, Receive, Signal, Task, connect, open_harness, phase
from harness.cli import main
from harness.journal import open_reader, open_store
from tests.postgres.server import PASSWORD

shop = Extension("shop")


class Packed(Signal):
    parcel: str


@shop.task
class Order(Task[str]):
    @phase
    async def wait(self, ctx):
        return Receive(Packed, then=self.ship)

    @phase
    async def ship(self, ctx, packed: Packed):
        return Done(packed.parcel)


def harness(*arguments, status=0):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert PASSWORD not in done.output
    assert done.exit_code == status, done.output
    return done.output


def run(location):
    async def until_idle():
        async with open_harness(location, shop) as h:
            await h.idle()

    trio.run(until_idle)


def contents(location):
    with open_reader(location) as reader:
        rows = [*reader.records()], reader.events(), reader.signals(pending=False)
        return *rows, reader.pending_commands()


def test_a_journal_is_copied_whole_there_and_back_and_goes_on(url, tmp_path):
    first, last = tmp_path / "first.db", tmp_path / "last.db"
    with connect(first) as client:
        client.start(Order(), id="done")
        client.send("done", Packed("one"), key="k")
        client.start(Order(), id="waiting")
        run(first)
        client.send("waiting", Packed("two"))
    harness("copy", first, url)
    harness("copy", url, last)
    assert all(contents(first)) and contents(first) == contents(url) == contents(last)
    assert "not empty" in harness("copy", last, url, status=1)
    assert "was moved to" in harness("copy", first, url, status=1)
    run(last)
    with connect(last) as client:
        assert (client.result("done", 0), client.result("waiting", 0)) == ("one", "two")


def test_a_journal_that_is_running_is_backed_up_but_not_moved(url, tmp_path):
    run(url)
    with open_store(url):
        assert "stop it first" in harness("copy", url, tmp_path / "moved.db", status=1)
        harness("backup", url, tmp_path / "kept.db")
    records, [*events, mark], signals, commands = contents(tmp_path / "kept.db")
    assert (records, events, signals, commands) == contents(url) and mark.stream == "@restored"


def test_inspect_lists_the_journals_and_their_owners(database):
    with connect(f"{database}?journal=due%1B[2J") as client:
        client.start(Order())
    with open_store(f"{database}?journal=held"):
        due, held = json.loads(harness("inspect", database, "--json"))["journals"]
        shown = harness("inspect", database)
    assert (due["state"], due["owner"], due["commands"]) == ("due", None, 1)
    assert held["state"] == "running" and held["owner"] in shown and "\x1b[2J" not in shown


def test_work_is_started_signalled_aborted_shown_and_pruned(url):
    for id in ("sent", "dropped"):
        harness("start", url, "Order", "--id", id)
    harness("send", url, "sent", "Packed", '{"parcel": "p"}')
    harness("abort", url, "dropped")
    run(url)
    assert "no worker holds it" in harness("inspect", url)
    assert "completed" in harness("inspect", url, "sent")
    assert "aborted" in harness("inspect", url, "dropped")
    assert "removed 2" in harness("prune", url, "--older-than", "0s")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("inspect {url}", "there is no journal"),
        ("copy {url} new.db", "there is no journal"),
        ("worker app.py {url}", "isn't a valid PostgreSQL URL"),
        ("worker {url} {url}", "Error"),
        ("worker {url} nowhere.py", "there is no file"),
        ("worker {url}&dbname=nowhere {app}", "does not exist"),
        ("worker {url} {app} --journals 0", "at least 1"),
    ],
)
def test_a_mistake_is_explained_without_the_password(url, arguments, complaint):
    given = arguments.format(url=url, app="benchmarks._fleet_shop").split()
    assert complaint in harness(*given, status=1)
