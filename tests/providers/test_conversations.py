"""Whole conversations, whose every request the strict server has to accept."""

import json
import time

import pytest

from harness import Extension, Retry, open_harness
from harness.agent import (
    Agent,
    Budget,
    Delta,
    Image,
    ModelMessage,
    Reasoning,
    Setback,
    Summary,
    ToolCall,
    conversation,
)
from tests.providers.dialects import Chat, Messages, Responses
from tests.providers.server import Refuse, Say, serving

KEY = "sk-test-0123456789abcdef"
PRICE = ToolCall("a", "price", '{"sku": "tea"}')


def shop_with(model, **options):
    shop = Extension("shop")

    @shop.tool
    async def price(sku: str, currency: str = "EUR") -> int:
        """Look up a price."""
        return 350

    @shop.tool
    async def photo() -> Image:
        return Image(b"tool's picture", "image/png")

    options = {"instructions": "Sell tea.", "retry": Retry(5, delay=0)} | options
    return shop, shop.add(Agent("clerk", model=model, tools=[price, photo], **options))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shop.db"


async def test_reasoning_goes_back_with_its_calls_also_after_a_restart(provider, path):
    first = Say(Reasoning("I should look."), "One moment.", PRICE, ToolCall("b", "nothing", "{"))
    shop, clerk = shop_with(provider.model(first, Say("350", Reasoning("Done.")), Say("Bye")))
    for prompt, answer in [("Tea?", "350"), ("Thanks", "Bye")]:
        async with open_harness(path, shop) as h:
            chat = await conversation(h, "c", clerk)
            assert await chat.ask(prompt) == answer
            spent = chat.read().spent
    assert all("I should look." in json.dumps(body) for body in provider.bodies[1:])
    assert (spent.tokens, spent.requests, spent.estimated) == (360, 3, False)
    if isinstance(provider.dialect, Responses):
        said = [item for item in provider.bodies[2]["input"] if item.get("role") == "assistant"]
        assert [item["phase"] for item in said] == ["commentary"] * 2


async def test_reasoning_is_kept_from_other_models_and_providers(provider, path):
    shop, clerk = shop_with(provider.model(Say(Reasoning("Private."), PRICE), Say("350")))
    models = [provider.model(Say("Yes"), name="other")]
    with serving(Messages()) as a, serving(Chat()) as b, serving(Responses()) as c:
        models += [each.model(Say(Reasoning("Mine."), "Yes")) for each in (a, b, c)]
        others = [shop.add(Agent(f"other{n}", model=model)) for n, model in enumerate(models)]
        async with open_harness(path, shop) as h:
            chat = await conversation(h, "c", clerk)
            await chat.ask("Tea?")
            for other in others:
                await chat.configure(agent=other)
                assert await chat.ask("Sure?") == "Yes"
    sent = json.dumps([provider.bodies[-1], a.bodies, b.bodies, c.bodies])
    assert "Private." not in sent and "Mine." not in sent


@pytest.mark.parametrize("provider", [Messages], indirect=True)
async def test_thinking_that_no_longer_follows_its_prefix_is_left_out(provider, path):
    script = [Say(Reasoning(""), Reasoning(f"Thought {n}"), "Yes") for n in range(5)]
    shop, clerk = shop_with(provider.model(*script))
    async with open_harness(path, shop) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("One")
        await chat.configure(instructions="Sell coffee.")
        await chat.ask("Two")
        await chat.ask("Three")
        await chat.compact(keep=2)
        await chat.ask("Four")
    sent = [json.dumps(body) for body in provider.bodies]
    assert [[n for n in range(5) if f"Thought {n}" in s] for s in sent] == [[], [], [1], [], []]
    assert "redacted_thinking" in sent[2]


@pytest.mark.parametrize("provider", [Messages], indirect=True)
@pytest.mark.parametrize(("cache", "marks"), [(True, [2, 3, 3, 0]), (False, [0, 0, 0, 0])])
async def test_the_opening_and_the_last_turns_are_marked_for_caching(provider, path, cache, marks):
    script = [Say(PRICE), Say(PRICE), Say("350"), Say("A summary")]
    shop, clerk = shop_with(provider.model(*script, cache=cache))
    async with open_harness(path, shop) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("Tea?")
        await chat.compact()
    assert [json.dumps(body).count("cache_control") for body in provider.bodies] == marks


async def test_pictures_reach_the_model_unless_it_would_refuse_their_type(provider, path):
    shop, clerk = shop_with(provider.model(Say(ToolCall("p", "photo"), PRICE), Say("Nice")))
    prompt = ["Compare", Image(b"user's picture", "image/jpeg"), Image(b"<svg>", "image/svg+xml")]
    async with open_harness(path, shop) as h:
        assert await h.call(clerk(prompt)) == "Nice"
    sent = json.dumps(provider.bodies[1])
    assert "dXNlcidzIHBpY3R1cmU=" in sent and "dG9vbCdzIHBpY3R1cmU=" in sent
    assert "image/svg+xml, which can't be shown" in sent


async def test_a_run_outlasts_bad_attempts_and_runs_no_call_from_them(provider, path):
    script = [
        Refuse(429),
        Refuse(500, {"message": f"no luck for {KEY}"}),
        Say("Lost", PRICE, keep=4, then="drop"),
        Say("Lost", PRICE, keep=4),
        Say("350"),
    ]
    shop, clerk = shop_with(provider.model(*script, api_key=KEY))
    async with open_harness(path, shop) as h:
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("Tea?") == "350"
        assert sum(isinstance(item.entry, Setback) for item in chat.read().items) == 4
        assert not h.list(name="price")
    assert not any(KEY.encode() in file.read_bytes() for file in path.parent.glob("shop.db*"))


async def test_the_pause_that_a_server_asks_for_outlasts_a_restart(provider, path):
    shop, clerk = shop_with(provider.model(Refuse(429, headers={"retry-after": "3600"}), Say("Hi")))
    for later in (0, 1800):
        async with open_harness(path, shop, clock=lambda later=later: time.time() + later) as h:
            await h.start(clerk("Hello"), id="run")
            await h.idle()
        assert len(provider.bodies) == 1
    async with open_harness(path, shop, clock=lambda: time.time() + 3601) as h:
        assert await h.call(clerk("Hello"), id="run") == "Hi"


async def test_a_reply_that_a_restart_cuts_off_is_kept_and_asked_for_again(provider, path):
    shop, clerk = shop_with(provider.model(Say("Yes.Yes.", keep=3, then="hang"), Say("Hi")))
    async with open_harness(path, shop) as h:
        chat = await conversation(h, "c", clerk)
        await chat.submit("Hello", id="1")
        watched = chat.watch(0)
        while not isinstance((await anext(watched)).entry, Delta):
            pass
        await watched.aclose()
    async with open_harness(path, shop) as h:
        chat = await conversation(h, "c", clerk)
        assert await chat.ask("Hello", id="1") == "Hi"
        replies = [each for each in chat.transcript() if isinstance(each, ModelMessage)]
    assert [reply.stop for reply in replies] == ["cut_off", "end"]


async def test_an_overflow_is_answered_with_a_compaction(provider, path):
    script = [Say("One"), Refuse(400, provider.dialect.overflow), Say("A summary"), Say("Two")]
    shop, clerk = shop_with(provider.model(*script))
    async with open_harness(path, shop) as h:
        chat = await conversation(h, "c", clerk)
        assert [await chat.ask("First"), await chat.ask("Second")] == ["One", "Two"]
        assert any(isinstance(item.entry, Summary) for item in chat.read().items)


async def test_cached_tokens_are_priced_as_the_provider_prices_them(provider, path):
    maker = {"name": "gpt-5", "provider": "openai"}
    usd = (40 * 1.25 + 60 * 0.125 + 20 * 10) / 1e6
    if isinstance(provider.dialect, Messages):
        maker = {"name": "claude-haiku-4-5", "provider": "anthropic"}
        usd = (30 * 1 + 60 * 0.1 + 10 * 1.25 + 20 * 5) / 1e6
    shop, clerk = shop_with(provider.model(Say("Hi"), **maker), budget=Budget(usd=1))
    async with open_harness(path, shop) as h:
        chat = await conversation(h, "c", clerk)
        await chat.ask("Hello")
        assert chat.read().spent.usd == pytest.approx(usd)
