"""Whatever a model, a guard and a host do, each request is valid and a restart changes nothing."""

import functools
import os
import random

import pytest
import trio

from harness import Blocked, Call, Retry
from harness.agent import (
    Agent,
    Budget,
    ContextOverflow,
    Handoff,
    Image,
    InputRejected,
    ModelError,
    ModelMessage,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    around_request,
    conversation,
)
from harness.agent.log import Logs, logs_of
from harness.testing import ScriptedModel, run_virtual
from harness.testing.scripted import flaw_in

PICTURE = Image(b"png", "image/png")


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 6))))
def test_any_story(opened, ext, seed):
    run_virtual(functools.partial(tell, opened, ext, seed), seed=seed)


async def tell(opened, ext, seed):
    rng, calm = random.Random(seed), []

    @ext.tool(replay="safe")
    async def look(chars: int) -> list[Text | Image]:
        await trio.sleep(2)
        return [Text("x" * chars), PICTURE]

    @around_request(ext)
    async def guard(ctx, exchange, send):
        if any("FORBIDDEN" in each.text for each in exchange.new):
            raise Blocked("no")
        reply = await send()
        return reply if calm or rng.random() < 0.9 else ModelMessage((Text("Replaced."),))

    def reply(request):
        replies = [
            ["Fine.", Usage(50, 5)],
            ["Half.", lambda: trio.sleep(2), "Whole."],
            [look(9000), look(5)],
            [Call("transfer_to_a"), look(5)],
            Call("transfer_to_b"),
            "",
            ModelMessage((Text("No."), ToolCall("a", "look")), "refusal"),
            ModelMessage((Text("Long"),), "length"),
            ["Hal", ModelError("500", retryable=True)],
            *(kind("400") for kind in (ModelError, InputRejected, ContextOverflow)),
        ]
        return "Fine." if calm else rng.choice(replies)

    def summary(request):
        return "So far." if calm else rng.choice(["So far.", "So far.", "", ContextOverflow("")])

    model = ScriptedModel(reply, summary=summary, context_tokens=4000)
    options = {"tools": [look, Handoff("a"), Handoff("b")], "retry": Retry(2, delay=1)}
    a = ext.add(Agent("a", model=model, budget=Budget(tokens=10**9), **options))
    b = ext.add(Agent("b", model=[model, model], **options))
    old = ModelMessage((ToolCall("1", "look"),)), ToolResult((PICTURE,), "1", "look")

    acts = [
        *[lambda: chat.submit(["hi", PICTURE])] * 2,
        lambda: chat.submit("FORBIDDEN", when_busy=rng.choice(["queue", "steer"])),
        lambda: chat.submit("also", when_busy="steer"),
        lambda: chat.add(*rng.choice([["a note"], old, [ModelMessage((Text("Hello."),))]])),
        lambda: chat.configure(agent=rng.choice([b, None])),
        lambda: h.start(a.chore(chat.id, rng.choice(["compact", "reset"]), rng.randrange(4))),
        lambda: chat.abort(),
    ]
    id = "0"
    for life in range(1, 4):
        async with opened(ext) as h:
            chat = await conversation(h, id, a)
            for _ in range(15):
                await rng.choice(acts)()
                await trio.sleep(rng.choice([0, 1, 5]))
            await h.append("test", "all before this is durable")
            if rng.random() < 0.5:
                await chat.fork(id := str(life), at=rng.choice(chat.read().items).cursor)
    calm.append(True)
    async with opened(ext) as h:
        chat = await conversation(h, id, a)
        await trio.sleep(1000)
        await (await chat.submit("Hello?")).wait()  # A fork may end with input that is blocked.
        assert await chat.ask("at last") == "Fine."
        live, stored = logs_of(h).load(h, id), Logs().load(h, id)
        assert live.history.messages == stored.history.messages
        assert {r.ending.exception for r in h.list(status="failed")} <= {"Unanswered"}
    assert not any(map(flaw_in, model.requests))
    assert not any("FORBIDDEN" in m.text for each in model.requests for m in each.messages)
