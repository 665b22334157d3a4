"""A streamed agent turn over loopback HTTP, on Harness and in Pydantic AI on DBOS.

    python -m benchmarks.streamed

A turn is one request to a server in another process, a reply of about 90 events, and one call of a
default tool that takes a pydantic model. A listener is given the text as it streams. Each run
starts from a made-up history, and the ten turns around the one that a row names are timed, from one
call to the next. The two sides' runs alternate on asyncio in one process, and each figure is the
median over all turns. DBOS is tuned as in the other benchmarks, and its tool is a step.
"""

import asyncio
import json
import os
import site
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import count, pairwise
from pathlib import Path

import pydantic_ai
from pydantic import BaseModel
from pydantic_ai import messages as theirs
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks._chat_server import ORDER, SPEECH
from benchmarks.compare import launch
from benchmarks.measure import HERE, number, parser_of, print_table, scratch, verdict
from harness import Extension, Harness
from harness import agent as ours
from harness.aio import open_harness
from harness_ext.openai import OpenAI

TURNS = (10, 300)
AROUND = 5
TARGET = 4
MODEL = "gpt-4.1"
INSTRUCTIONS = "You place orders for the customers of a shop."
RECEIPT = "Placed. " * 25
ARGUMENTS = json.dumps({"order": ORDER})

# Takes the number of turns that have gone before, and gives the answer and all that streamed.
Side = Callable[[int], Awaitable[tuple[str, str]]]
calls: list[tuple[float, float]] = []  # The wall clock and the CPU's, at each call.


class Customer(BaseModel):
    name: str
    city: str
    express: bool = False


class Line(BaseModel):
    sku: str
    count: int
    price: float


class Order(BaseModel):
    customer: Customer
    lines: list[Line]


async def order(order: Order) -> str:
    """Place an order."""
    assert order.lines[-1].count == len(order.lines)
    calls.append((time.perf_counter(), time.process_time()))
    return RECEIPT


def on_harness(h: Harness, url: str) -> Side:
    shop, ids = Extension("shop"), count()
    model = OpenAI(MODEL, base_url=url, api_key="none", provider="openai")
    agent = ours.Agent("clerk", model=model, instructions=INSTRUCTIONS, tools=[shop.tool(order)])
    shop.add(agent)
    h.registry.install(shop)
    turn = [
        ours.ModelMessage((ours.Text(SPEECH), ours.ToolCall("1", "order", ARGUMENTS))),
        ours.ToolResult((ours.Text(RECEIPT),), "1", "order"),
    ]

    async def run(before: int) -> tuple[str, str]:
        chat, heard = await ours.conversation(h, f"chat-{next(ids)}", agent), []
        await chat.add("Begin.", *turn * before, ours.ModelMessage((ours.Text(SPEECH),)))
        async with aclosing(chat.watch()) as items:
            submission = await chat.submit("Go on.")
            async for item in items:
                if isinstance(item.entry, ours.Delta):
                    heard.append(item.entry.text)
                elif isinstance(item.entry, ours.Ended):
                    break
        return await submission.result(), "".join(heard)

    return run


def on_dbos(url: str) -> Side:
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    heard: list[str] = []

    async def listen(ctx, events) -> None:
        async for event in events:
            match event:
                case theirs.PartStartEvent(part=theirs.TextPart(content=text)):
                    heard.append(text)
                case theirs.PartDeltaEvent(delta=theirs.TextPartDelta(content_delta=text)):
                    heard.append(text)

    agent = pydantic_ai.Agent(
        OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="none")),
        name="clerk",
        instructions=INSTRUCTIONS,
        tools=[DBOS.step(name="order")(order)],
        capabilities=[DBOSDurability(event_stream_handler=listen)],
    )

    @DBOS.workflow(name="streamed")
    async def run(before: int) -> tuple[str, str]:
        heard.clear()
        history = [theirs.ModelRequest([theirs.UserPromptPart("Begin.")])]
        for id in map("old_{}".format, range(before)):
            call = theirs.ToolCallPart("order", ARGUMENTS, id)
            history.append(theirs.ModelResponse([theirs.TextPart(SPEECH), call]))
            history.append(theirs.ModelRequest([theirs.ToolReturnPart("order", RECEIPT, id)]))
        history.append(theirs.ModelResponse([theirs.TextPart(SPEECH)]))
        return (await agent.run("Go on.", message_history=history)).output, "".join(heard)

    return run


async def race(sides: list[Side], turn: int, repeats: int) -> list[list[str]]:
    """The rows for elapsed time and for this process's CPU."""
    taken: dict[Side, list[tuple[float, float]]] = {side: [] for side in sides}
    for _ in range(repeats):
        for side in sides:
            calls.clear()
            assert await side(turn - AROUND - 1) == (SPEECH, SPEECH * (2 * AROUND + 2))
            assert len(calls) == 2 * AROUND + 1
            taken[side] += [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(calls)]
    rows = []
    for at, clock in enumerate(("elapsed", "CPU")):
        mine, peer = (statistics.median(each[at] for each in taken[side]) * 1e3 for side in sides)
        ratio = f"{peer / mine:.1f}x {verdict(peer >= TARGET * mine)}"
        rows.append([f"{turn}, {clock}", number(mine), number(peer), ratio])
    return rows


async def measure(folder: Path, url: str, sync: str, repeats: int) -> None:
    from dbos import DBOS

    from benchmarks.peers.dbos_peer import Bench

    peer = on_dbos(url)
    Bench(0, sync, folder).open()
    async with open_harness(folder / "harness.db", sync=sync) as h:
        sides = [on_harness(h, url), peer]
        rows = [row for turn in TURNS for row in await race(sides, turn, repeats)]
    DBOS.destroy()
    head = ["turn", "Harness", "Pydantic AI on DBOS", f"ratio (at least {TARGET})"]
    print_table(f"Milliseconds a streamed turn, at sync={sync}", head, rows)


if __name__ == "__main__":
    parser = parser_of(__doc__, repeats=7)
    parser.add_argument("--sync", choices=["full", "normal"], default="full")
    arguments = parser.parse_args()
    os.environ["PYDANTIC_AI_NO_BANNER"] = os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    launch.install(["dbos"])
    site.addsitedir(str(next(launch.INSTALLED.glob("venv/lib/*/site-packages"))))
    serve = [sys.executable, HERE / "_chat_server.py", *(str(turn + AROUND) for turn in TURNS)]
    with scratch() as folder, subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            asyncio.run(measure(folder, url, arguments.sync, arguments.repeats))
        finally:
            server.terminate()
