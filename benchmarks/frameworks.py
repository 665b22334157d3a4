"""What durability adds to a turn in Pydantic AI and the OpenAI Agents SDK, on Harness and DBOS.

    python -m benchmarks.frameworks

The agent takes 10 turns, each with one unsafe tool call, and then answers. Its model is instant.
Runs of the bare agent and of the two durable ones take turns in one process, and each figure is a
median. DBOS is tuned as in the other benchmarks, and its tool is a step.
"""

import asyncio
import os
import site
import statistics
import time
from pathlib import Path

import agents
from agents.testing import assistant_message, function_call
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from benchmarks.compare import launch
from benchmarks.measure import number, parser_of, print_table, scratch, verdict
from harness import Extension
from harness.aio import open_harness
from harness_ext.openai_agents import Runner
from harness_ext.pydantic_ai import Durable

TURNS = 10
PAYLOAD = "x" * 200
SHARE_MAX = 0.25


async def respond(messages, info):
    if (turn := len(messages) // 2) == TURNS:
        return ModelResponse([TextPart("done")])
    return ModelResponse([ToolCallPart("lookup", {"i": turn}, f"call-{turn}")])


async def lookup(i: int) -> str:
    return PAYLOAD


def pydantic_runner(tool, *capabilities):
    agent = Agent(FunctionModel(respond), name="bench", tools=[tool], capabilities=capabilities)

    async def run() -> str:
        result = await agent.run("Go.")
        assert result.usage.tool_calls == TURNS
        return result.output

    return run


class Instant(agents.Model):
    async def get_response(self, system_instructions, input, *args, **named):
        turn = len(input) // 2
        call = function_call("lookup", {"i": turn}, call_id=f"call-{turn}")
        item = assistant_message("done") if turn == TURNS else call
        return agents.ModelResponse([item], agents.Usage(requests=1), None)

    stream_response = None


def sdk_runner(tool, runner):
    agent = agents.Agent("bench", model=Instant(), tools=[agents.function_tool(tool)])

    async def run() -> str:
        result = await runner.run(agent, "Go.", max_turns=TURNS + 1)
        assert result.new_items[-2].output == PAYLOAD
        return result.final_output

    return run


async def race(framework: str, ways: list, repeats: int) -> list[list[str]]:
    """Two rows of the table, for the bare agent, the one on Harness and the one on DBOS."""
    clocks = {"elapsed": time.perf_counter, "CPU": time.process_time}
    times = {(way, name): [] for way in ways for name in clocks}
    for _ in range(repeats):
        for way in ways:
            began = {name: clock() for name, clock in clocks.items()}
            assert await way() == "done"
            for name, clock in clocks.items():
                times[way, name].append(clock() - began[name])
    rows = []
    for name in clocks:
        bare, *durable = (statistics.median(times[way, name]) * 1e6 / TURNS for way in ways)
        added, by_dbos = (each - bare for each in durable)
        share = f"{added / by_dbos:.2f} {verdict(added <= SHARE_MAX * by_dbos)}"
        rows.append([f"{framework}, {name}", *map(number, (bare, added, by_dbos)), share])
    return rows


async def measure(folder: Path, sync: str, repeats: int) -> None:
    from dbos import DBOS
    from dbos_openai_agents import DBOSRunner
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    from benchmarks.peers.dbos_peer import Bench

    app, step = Extension("bench"), DBOS.step(name="tool")(lookup)
    ours = app.tool(replay="safe", name="a")(pydantic_runner(lookup, Durable()))
    theirs = DBOS.workflow(name="a")(pydantic_runner(step, DBOSDurability()))
    our_sdk = app.tool(replay="safe", name="b")(sdk_runner(lookup, Runner))
    their_sdk = DBOS.workflow(name="b")(sdk_runner(step, DBOSRunner))
    Bench(0, sync, folder).open()
    async with open_harness(folder / "harness.db", app, sync=sync) as h:
        ways = [pydantic_runner(lookup), lambda: h.call(ours()), theirs]
        rows = await race("Pydantic AI", ways, repeats)
        ways = [sdk_runner(lookup, agents.Runner), lambda: h.call(our_sdk()), their_sdk]
        rows += await race("Agents SDK", ways, repeats)
    DBOS.destroy()
    head = ["time", "bare", "Harness adds", "DBOS adds", f"share (at most {SHARE_MAX})"]
    print_table(f"Microseconds a turn, at sync={sync}", head, rows)


if __name__ == "__main__":
    parser = parser_of(__doc__, repeats=40)
    parser.add_argument("--sync", choices=["full", "normal"], default="full")
    arguments = parser.parse_args()
    os.environ["PYDANTIC_AI_NO_BANNER"] = os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    agents.set_tracing_disabled(True)
    launch.install(["dbos"])
    site.addsitedir(str(next(launch.INSTALLED.glob("venv/lib/*/site-packages"))))
    with scratch() as folder:
        asyncio.run(measure(folder, arguments.sync, arguments.repeats))
