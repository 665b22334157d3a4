"""The workloads that go through the agent loop. Each checks itself and gives seconds."""

import trio

from benchmarks.drivers.work import Bodies
from benchmarks.measure import Stopwatch
from harness import Extension, Harness
from harness.agent import (
    Agent,
    Model,
    ModelMessage,
    Request,
    Text,
    ToolCall,
    conversation,
)

PAYLOAD = "x" * 200
bench = Extension("talk")


@bench.tool(replay="safe")
async def lookup(i: int) -> str:
    """Return 200 bytes."""
    Bodies.count += 1
    return PAYLOAD


class Instant(Model):
    """Calls `lookup` once a turn, and then answers. It takes constant time."""

    name = "instant"

    def __init__(self, turns: int) -> None:
        self.turns = turns

    async def respond(self, request: Request, emit: object) -> ModelMessage:
        i = len(request.messages) // 2
        if i == self.turns:
            return ModelMessage((Text("done"),))
        return ModelMessage((ToolCall(str(i), "lookup", f'{{"i": {i}}}'),))


async def _converse(h: Harness, count: int, turns: int) -> float:
    agents = Extension("agents")
    agent = agents.add(Agent("agent", model=Instant(turns), tools=[lookup], turns_max=turns + 1))
    h.registry.install(agents)
    finished = []

    async def converse(id: str) -> None:
        chat = await conversation(h, id, agent)
        assert await chat.ask("go") == "done"
        finished.append(chat)

    with Stopwatch() as watch:
        async with trio.open_nursery() as nursery:
            for i in range(count):
                nursery.start_soon(converse, f"chat-{i}")
    for chat in finished:
        texts = [message.text for message in chat.transcript()]
        assert texts == ["go", *["", PAYLOAD] * turns, "done"]
    Bodies.expect(count * turns)
    return watch.seconds


async def turns(h: Harness, n: int) -> float:
    return await _converse(h, 1, n)


async def chats(h: Harness, n: int) -> float:
    return await _converse(h, n, 5)
