"""What a script can do, and what it can't."""

import asyncio
import dataclasses
import re
from typing import Any

import psutil
import pytest
import trio

import harness.aio
from harness import Blocked, Bounds, DefinitionError, Extension, Failed, open_harness
from harness.agent import Agent, Budget, Usage
from harness.testing import ScriptedModel
from harness_ext.codemode import CodeMode


@dataclasses.dataclass
class Item:
    sku: str
    cents: int


class Shop:
    def __init__(self, path):
        self.path, self.ext, self.sold = path, Extension("shop"), []

        @self.ext.tool(replay="safe")
        async def price(sku: str, count: int = 1) -> Item:
            """Look up a price."""
            if sku == "gone":
                raise LookupError("sold out")
            return Item(sku, len(sku) * count)

        @self.ext.tool(name="sell-one")
        async def sell(sku: str) -> None:
            self.sold.append(sku)

        @self.ext.tool
        async def close_shop() -> None:
            self.sold.append("everything")

        self.tools = [price, sell]

    def grant(self, *more, **limits):
        return self.ext.add(CodeMode([*self.tools, *more], **limits))

    async def run(self, code, *more, **limits):
        work = self.grant(*more, **limits)(code)
        async with open_harness(self.path, self.ext) as h:
            return await h.call(work)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "shop.db")


def workers():
    children = psutil.Process().children()
    return [each for each in children if each.name() == "monty" and each.status() != "zombie"]


async def test_a_script_calls_tools_in_loops_and_in_parallel(shop):
    result = await shop.run(
        "import asyncio\n"
        "look_up = price\n"
        "items = await asyncio.gather(*[look_up(sku, count=2) for sku in ['tea', 'cocoa']])\n"
        "for item in items:\n"
        "    await sell_one(item['sku'])\n"
        "    print('sold', item['sku'])\n"
        "sum(item['cents'] for item in items)"
    )
    assert (result.value, result.printed) == (16, "sold tea\nsold cocoa\n")
    assert shop.sold == ["tea", "cocoa"]


async def test_a_slow_branch_does_not_hold_up_the_others(shop):
    opened = trio.Event()

    @shop.ext.tool
    async def door(action: str) -> None:
        await opened.wait() if action == "wait" else opened.set()

    code = (
        "import asyncio\n"
        "async def fetch_key():\n"
        "    await price('key')\n"
        "    await door('open')\n"
        "await asyncio.gather(door('wait'), fetch_key())"
    )
    assert (await shop.run(code, door)).value == [None, None]


async def test_a_script_can_catch_a_failed_call(shop):
    code = "try:\n    await price('gone')\nexcept RuntimeError as error:\n    print(error)"
    assert "price failed. Error (error): LookupError: sold out" in (await shop.run(code)).printed


async def test_a_script_that_fails_lets_its_calls_finish_and_says_that_they_stand(shop):
    with pytest.raises(Failed, match=r"(?s)line 3.*ZeroDivisionError.*2 completed") as failure:
        await shop.run("sell_one('tea')\nprint('so far')\nawait price('a') and 1 / 0")
    assert (shop.sold, failure.value.output) == (["tea"], "so far\n")


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("await close_shop()", "NameError: name 'close_shop' is not defined"),
        ("f = close_shop", "NameError"),
        ("await run_python('1')", "NameError"),
        ("import os\nos.environ", "not supported"),
        ("import socket", "ModuleNotFoundError"),
        ("import subprocess", "ModuleNotFoundError"),
        ("def f(:", "SyntaxError"),
        ("await price(3.5)", "invalid_arguments"),
        ("await price('a', 1, 2)", "too many arguments"),
        ("await price(float('nan'))", "JSON has no nan"),
        ("x = 'a' * 10**10", "MemoryError"),
        ("x = [1]\nfor _ in range(60):\n    x = [x, x]\nx", "takes more than"),
        ("x = [1]\nfor _ in range(60):\n    x = [x, x]\nawait price(x)", "takes more than"),
        ("{(1, 2): 3}", "not plain data"),
        ("while True:\n    await price('a')", "at most 5 calls"),
        ("import time\nwhile True:\n    time.time()", "at most 5 readings"),
        ("import time\ntime.sleep(10**6)", "at most 600 s"),
        (
            "while True:\n    try:\n        nope()\n    except NameError:\n        pass",
            "suspension",
        ),
    ],
)
async def test_a_wrong_script_is_told_what_is_wrong(shop, code, complaint):
    with pytest.raises(Failed, match=f"(?s)ScriptError.*{complaint}"):
        await shop.run(code, calls_max=5)
    assert shop.sold == [] and workers() == []


@dataclasses.dataclass
class Parcel:
    label: str
    contents: list[bytes]


async def test_bytes_go_only_where_a_tool_takes_bytes(shop):
    @shop.ext.tool
    async def ship(
        seal: bytes | None = None,
        parcels: dict[str, Parcel] | None = None,
        pair: tuple[str, bytes] | None = None,
        note: Any = None,
    ) -> None:
        shop.sold.append(seal or parcels or pair or note)

    refused = {
        "sell_one(b'tea')": "sku",
        "ship(parcels={'a': {'label': b'x', 'contents': []}})": "parcels['a']['label']",
        "ship(parcels={b'a': {'label': 'x', 'contents': []}})": "a key of parcels",
        "ship(pair=(b'x', b'y'))": "pair[0]",
        "ship(note={b'x'})": "note[0]",
    }
    code = "".join(
        f"try:\n    await {call}\nexcept TypeError as error:\n    print(error)\n"
        for call in refused
    )
    code += (
        "await ship(b'\\xff')\n"
        "await ship(parcels={'a': {'label': 'x', 'contents': [b'y']}})\n"
        "await ship(pair=('x', b'y'))"
    )
    printed = (await shop.run(code, ship)).printed
    assert re.findall("can't be sent: (.*) is bytes", printed) == [*refused.values()]
    assert shop.sold == [b"\xff", {"a": Parcel("x", [b"y"])}, ("x", b"y")]


async def test_a_script_cannot_read_the_hosts_files(shop, tmp_path):
    (tmp_path / "note").write_text("private")
    with pytest.raises(Failed, match="PermissionError"):
        await shop.run(f"open({str(tmp_path / 'note')!r}).read()")


async def test_an_endless_script_is_stopped(shop):
    with pytest.raises(Failed, match="time limit"):
        await shop.run("while True:\n    pass", seconds_max=0.05)


async def test_calls_with_large_arguments_start_before_they_pile_up(shop):
    run = shop.grant()
    async with open_harness(shop.path, shop.ext, bounds=Bounds(value_bytes_max=1000)) as h:
        with pytest.raises(Failed, match="ZeroDivisionError"):
            await h.call(run("for letter in 'abc':\n    sell_one(letter * 600)\n1 / 0"))
    assert sorted(shop.sold) == ["a" * 600, "b" * 600]


async def test_a_granted_tool_that_is_not_installed_stops_the_script(shop):
    with pytest.raises(Failed, match="absent is granted to scripts, but it is not installed"):
        await shop.run("try:\n    await absent()\nexcept Exception:\n    pass", "absent")


async def test_calls_that_a_script_forgets_to_await_finish_and_their_failures_are_told(shop):
    (failure,) = (await shop.run("price('gone')\nsell_one('tea')\nNone")).unseen_failures
    assert "sold out" in failure and shop.sold == ["tea"]


async def test_a_flood_of_printing_is_cut(shop):
    printed = (await shop.run("print('a' * 999_999)")).printed
    assert printed == "a" * 50_000 + "\n[950,000 more characters left out]"


async def abort_a_spinning_script(shop, opened):
    run = shop.grant(seconds_max=10_000)
    async with opened(shop.path, shop.ext) as h:
        events = h.watch()
        handle = await h.start(run("price('a')\nprint('on')\nwhile True:\n    pass"))
        while (await anext(events)).kind != "output":
            pass
        await events.aclose()
        await handle.abort()
        assert (await handle.outcome()).status == "aborted"
        assert (
            await h.call(run("import asyncio\nawait asyncio.gather(price('a'), price('b'))"))
        ).value
    assert workers() == []


async def test_an_abort_kills_the_script(shop):
    await abort_a_spinning_script(shop, open_harness)


def test_it_works_on_asyncio_too(shop):
    asyncio.run(abort_a_spinning_script(shop, harness.aio.open_harness))


async def test_hooks_and_approvals_apply_to_a_scripts_calls(shop):
    @shop.ext.before_tool
    async def no_gin(ctx, call):
        if call.args.get("sku") == "gin":
            raise Blocked("no licence")

    @shop.ext.tool(approval=True)
    async def refund(cents: int) -> str:
        return "refunded"

    run = shop.grant(refund)
    async with open_harness(shop.path, shop.ext) as h:
        with pytest.raises(Failed, match="no licence"):
            await h.call(run("await sell_one('gin')"))
        handle = await h.start(run("await refund(5)"))
        await h.idle()
        (question,) = h.questions()
        assert question.prompt == 'Approve refund({"cents":5})?'
        await h.answer(question.id, True)
        assert (await handle.result()).value == "refunded"
    assert shop.sold == []


async def test_a_model_sees_signatures_and_its_budget_covers_the_agents_that_a_script_asks(shop):
    helper_model = ScriptedModel([Usage(output_tokens=600), "Fine."])
    helper = shop.ext.add(Agent("helper", model=helper_model))
    run = shop.grant(helper)
    model = ScriptedModel(run("for _ in range(9):\n    await helper('Hello')"), "Done.")
    clerk = shop.ext.add(Agent("clerk", model=model, tools=[run], budget=Budget(tokens=2000)))
    async with open_harness(shop.path, shop.ext) as h:
        with pytest.raises(Failed, match="budget"):
            await h.call(clerk("Ask around."))
    assert 1 < len(helper_model.requests) < 9
    (shown,) = model.requests[0].tools
    assert 'def price(sku: str, count: int = 1) -> {"sku": str, "cents": int}:' in shown.description
    assert "def helper(prompt: str)" in shown.description
    assert "close_shop" not in shown.description


@pytest.mark.parametrize(
    "make",
    [
        lambda: CodeMode("price"),
        lambda: CodeMode([print]),
        lambda: CodeMode(["a-b", "a_b"]),
        lambda: CodeMode([], seconds_max=0),
        lambda: CodeMode([], calls_max=1.5),
    ],
)
def test_a_wrong_grant_is_refused_when_it_is_declared(make):
    with pytest.raises(DefinitionError):
        make()


async def test_a_script_and_its_author_are_told_of_a_call_in_doubt(tmp_path):
    ext = Extension("bank")

    @ext.tool
    async def pay() -> None:
        raise TimeoutError("the bank didn't answer")

    run = ext.add(CodeMode([pay]))
    async with open_harness(tmp_path / "j.db", ext) as h:
        with pytest.raises(Failed, match=r"(?s)effect is unknown.*Its calls \(1 in doubt\)"):
            await h.call(run("await pay()"))
