"""What `inspect` and its page show of a conversation's requests."""

import attrs
import pytest

from harness import Call, Extension
from harness.agent import (
    Agent,
    Handoff,
    ModelError,
    Text,
    UserMessage,
    around_request,
    conversation,
)
from harness.blocking import open_harness
from harness.journal import open_reader
from harness.testing import ScriptedModel
from tests.cli.test_page import browsing


@pytest.fixture
def desk(cli):
    ext = Extension("desk")

    @ext.tool
    async def look() -> None:
        """Look <b>closely</b>."""

    @around_request(ext)
    async def remind(ctx, exchange, send):
        messages = [UserMessage((Text("A reminder."),)), *exchange.request.messages]
        exchange.request = attrs.evolve(exchange.request, messages=messages)
        return await send()

    down = ScriptedModel(lambda _: ModelError("401"), name="down")
    spare = ScriptedModel(lambda _: ["Bil", "led."], name="spare")
    billing = ext.add(Agent("billing", model=[down, spare], instructions="<i>Bill</i> them."))
    model = ScriptedModel(look(), Call("transfer_to_billing"), name="small")
    tools = [look, Handoff(billing)]
    triage = ext.add(Agent("triage", model=model, instructions="Sort them.", tools=tools))
    with open_harness("shop.db", ext) as h:
        for id in ("other", "chat"):
            (chat := conversation(h, id, triage)).ask("Help.")
        chat.reset()


def test_each_request_shows_its_model_and_what_was_new_in_it(cli, desk):
    chat = cli.json("chat")["conversation"]
    fields = ("model", "outcome", "messages", "instructions", "tools", "added_by_hooks")
    assert [tuple(map(each.get, fields)) for each in chat["requests"]] == [
        ("small", "reply", 2, "Sort them.", ["look", "transfer_to_billing"], ["A reminder."]),
        ("small", "reply", 4, None, None, []),
        ("down", "error", 6, "<i>Bill</i> them.", [], []),
        ("spare", "reply", 6, None, None, []),
    ]
    said = {each["role"]: each for each in chat["transcript"]}
    assert (said["handoff"]["text"], said["model"]["model"]) == (
        "to billing, by the model",
        "spare",
    )
    assert said["model"]["text"] == "Billed."
    assert "reset" in said and chat["tools"]["look"]["description"] == "Look <b>closely</b>."
    (last,) = cli.json("chat", "--limit", "1")["conversation"]["requests"]
    assert (last["instructions"], last["tools"]) == ("<i>Bill</i> them.", [])
    text = cli("inspect", "shop.db", "chat")
    assert "spare for billing, 6 messages: reply" in text and "instructions: Sort them." in text
    with open_reader("shop.db") as reader:
        stored = "".join(event.detail for event in reader.events(0, 9999))
    assert (stored.count("closely"), stored.count("Sort them.")) == (1, 2)


def test_the_page_has_each_request_on_the_timeline(cli, desk):
    cli("inspect", "shop.db", "chat", "--html", "page.html")
    with browsing("page.html") as page:
        names = page.locator(".request .name").all_inner_texts()
        assert names == [f"request to {name}" for name in ("small", "small", "down", "spare")]
        page.click(".request.failed summary")
        assert page.get_by_text("<i>Bill</i> them.").is_visible()
        assert "spare" in page.locator(".said.model").inner_text()
        assert page.locator(".said.handoff, .said.reset").count() == 2
