"""What `inspect` says of agents' work is what happens to it."""

import json
import sys
from types import ModuleType

import pytest
import trio
from click.testing import CliRunner

from harness import Blocked, Call, Context, Extension, open_harness
from harness.agent import Agent, ModelError, around_request, conversation
from harness.cli import main
from harness.testing import ScriptedModel
from tests.agent.cast import answer_to, clerk_of, echo
from tests.kernel.conftest import Log, open_until_crash

CALL = "c#q/call-1"


@pytest.fixture
def log():
    return Log()


def release(log, name="refund", tools=None, **options):
    ext = Extension("desk")

    @ext.tool(name=name, on_doubt="hold", **options)
    async def refund() -> str:
        return await log.stall("paid")

    @refund.reconcile
    async def find(ctx: Context, call: Call) -> str:
        return "PAID"

    model = ScriptedModel(Call("refund"), echo)
    ext.add(Agent("clerk", model=model, tools=[refund] if tools is None else tools))
    return ext


@pytest.fixture
def deploy(monkeypatch, log):
    """Crashes the first release, and gives what `--app` says of the second, by id."""

    def deploy(old, new, status):
        async def crash():
            async with open_until_crash("shop.db", old) as h:
                await h.start(Call("clerk", {"prompt": "Go.", "conversation": "c"}), id="c#q")
                while not (log or h.questions()):
                    await trio.sleep(0.005)

        trio.run(crash)
        monkeypatch.setitem(sys.modules, "deployed", module := ModuleType("deployed"))
        module.ext = new
        result = CliRunner().invoke(main, ["inspect", "shop.db", "--app", "deployed", "--json"])
        assert result.exit_code == status
        return {fate["work"]["id"]: fate for fate in json.loads(result.stdout)["decisions"]}

    return deploy


async def status_under(ext):
    async with open_harness("shop.db", ext) as h:
        await h.idle()
        return h.record(CALL).status


def test_a_call_that_had_begun_is_blocked_until_its_tool_is_back(deploy, log):
    old, new = release(log), release(log, "renamed")
    assert deploy(old, new, 1)[CALL]["blocked_by"] == "code"
    assert [trio.run(status_under, ext) for ext in (new, old)] == ["blocked", "completed"]
    assert log == ["paid"]


@pytest.mark.parametrize("change", [{"name": "renamed"}, {"tools": []}])
def test_the_preview_tells_of_a_call_that_will_be_withdrawn(deploy, log, change):
    new = release(log, approval=True, **change)
    fates = deploy(release(log, approval=True), new, 1)
    assert [(fate["action"], fate["blocked"]) for fate in fates.values()] == [
        ("wait", None),
        ("withdraw", None),
        ("expire", None),
    ]
    assert trio.run(status_under, new) in ("aborted", "orphaned")


def test_the_preview_says_when_a_function_will_decide(deploy, log):
    new = release(log, approval=True, tools=lambda ctx: [])
    assert "`tools` function" in deploy(release(log, approval=True), new, 0)[CALL]["why"]


def test_input_that_a_guard_blocked_needs_no_attention(cli):
    ext = Extension("desk")

    @around_request(ext)
    async def guard(ctx, exchange, send):
        if exchange.new[-1].text == "rude":
            raise Blocked("no")
        return await send()

    async def story():
        async with open_harness("shop.db", ext) as h:
            chat = await conversation(h, "c", clerk)
            await answer_to(chat, "rude", id="rude")
            await answer_to(chat, "rude", id="steered", when_busy="steer")
            await answer_to(chat, "kind", id="kind")

    clerk = clerk_of(ext, ModelError("quota"))
    trio.run(story)
    assert [each["work"]["id"] for each in cli.json()["attention"]] == ["c#kind"]
