"""The runbook covers all that `inspect` can report, and its commands mend such a journal."""

import re
import shlex
from typing import get_args, get_type_hints

from harness import Call, Context, Done, Extension, Receive, Signal, Step, Task, connect, phase
from harness.blocking import open_harness
from harness.cli.attention import Need
from harness.cli.views import Halted
from harness.rules.records import Blocker
from tests.cli.conftest import Cli
from tests.docs.pages import ROOT, blocks_of, check_output, commands_of

RUNBOOK = ROOT / "docs/runbook.md"
# `inspect` reports a block by doubt as `in_doubt`.
TROUBLES = {(need, None) for need in get_args(Need) if need != "blocked"} | {
    ("blocked", blocker) for blocker in get_args(Blocker) if blocker != "doubt"
}
shop, faults, charges = Extension("shop"), set(), []


class Packed(Signal):
    parcel: str


@shop.tool
async def charge(ctx: Context, cents: int) -> str:
    charges.append(ctx.id)
    if "reply lost" in faults:
        raise TimeoutError("the bank didn't answer")
    return "ch_1"


@shop.tool(replay="safe")
async def order(ctx: Context, moved: bool = False) -> str:
    paid = await ctx.call(charge(450), key="pay" if moved and not faults else "charge")
    assert "bug" not in faults
    return paid


@shop.tool(replay="safe")
async def fickle(ctx: Context) -> None:
    await ctx.call(charge(1 if "bug" in faults else 2))
    assert "bug" not in faults


@shop.tool(approval=True)
async def refund(cents: int) -> None: ...


@shop.task
class Ship(Task[str]):
    @phase
    async def wait(self, ctx: Context) -> Step[str]:
        return Receive(Packed, then=self.ship)

    @phase
    async def ship(self, ctx: Context, packed: Packed) -> Step[str]:
        return Done(packed.parcel)

    async def abort(self, ctx: Context, reason: str) -> None:
        raise ConnectionError("the warehouse is closed")


def make_trouble(h, client):
    def fail(work, id, fault):
        faults.add(fault)
        assert h.start(work, id=id).outcome().status == "failed"
        faults.clear()

    fail(order(), "order-7", "reply lost")
    fail(order(), "order-9", "bug")
    fail(fickle(), "order-11", "bug")
    fail(order(moved=True), "order-13", "bug")
    h.retry("order-11")
    h.retry("order-13")
    h.start_all({f"order-{n}": Ship() for n in (12, 14, 15)} | {"refund-1": refund(450)})
    h.idle()
    h.registry.uninstall(shop)
    client.send("order-12", "Packed", {"parcel": 7}).reply(30)
    h.registry.install(shop)
    h.abort("order-15")
    client.start(Call("ordre", {}), id="order-10")
    client.send("order-14", "Pakced", {"parcel": "p-7"}).reply(30)
    h.idle()


def troubles(cli):
    return {
        (item["need"], item["work"]["blocked_by"]): item["work"]["id"]
        for item in cli.json()["attention"]
    }


def test_each_thing_that_inspect_can_report_has_a_section():
    headings = re.findall(r"^## (.*)", RUNBOOK.read_text(), re.MULTILINE)
    sections = {f"`{need}`" + (f" by `{by}`" if by else "") for need, by in TROUBLES}
    assert sections - set(headings) == set()
    states = ("crashed", *get_args(get_type_hints(Halted)["cause"]))
    assert [each for each in states if f"`{each}`" not in " ".join(headings)] == []


def test_its_commands_do_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    cli = Cli()
    with open_harness("shop.db", shop) as h, connect("shop.db") as client:
        make_trouble(h, client)
        assert troubles(cli).keys() == TROUBLES
        screen = cli("inspect", "shop.db")
        quoted = re.findall(r'^`inspect` says to "(.*?)"', RUNBOOK.read_text(), re.MULTILINE)
        assert quoted and [each for each in quoted if each not in screen] == []
        charges.clear()
        for words, _, text in blocks_of(RUNBOOK):
            assert words == ["console", "run"]
            for command, shown in commands_of(text):
                check_output(command, shown, cli(*shlex.split(command)[1:]))
                h.idle()
        # These two need a deploy and a person.
        assert sorted(troubles(cli).values()) == ["order-11", "order-15"]
        assert (h.handle("order-7").result(), charges) == ("ch_81", ["order-13/pay"])
