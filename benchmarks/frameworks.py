"""What durability adds to a turn of a Pydantic AI agent, on Harness and on DBOS.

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

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from benchmarks.compare import launch
from benchmarks.measure import number, parser_of, print_table, scratch, verdict
from harness import Extension
from harness.aio import open_harness
from harness_ext.pydantic_ai import Durable

TURNS = 10
SHARE_MAX = 0.25


async def respond(messages, info):
    if (turn := len(messages) // 2) == TURNS:
        return ModelResponse([TextPart("done")])
    return ModelResponse([ToolCallPart("lookup", {"i": turn}, f"call-{turn}")])


async def lookup(i: int) -> str:
    return "x" * 200


def runner(tool, *capabilities):
    agent = Agent(FunctionModel(respond), name="bench", tools=[tool], capabilities=capabilities)

    async def run() -> str:
        result = await agent.run("Go.")
        assert result.usage.tool_calls == TURNS
        return result.output

    return run


async def measure(folder: Path, sync: str, repeats: int) -> None:
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    from benchmarks.peers.dbos_peer import Bench

    app = Extension("bench")
    ours = app.tool(replay="safe")(runner(lookup, Durable()))
    theirs = DBOS.workflow()(runner(DBOS.step(name="tool")(lookup), DBOSDurability()))
    Bench(0, sync, folder).open()
    async with open_harness(folder / "harness.db", app, sync=sync) as h:
        ways = {"bare": runner(lookup), "Harness": lambda: h.call(ours()), "DBOS": theirs}
        times = {(way, clock): [] for way in ways for clock in ("elapsed", "CPU")}
        for _ in range(repeats):
            for way, run in ways.items():
                began, cpu = time.perf_counter(), time.process_time()
                assert await run() == "done"
                times[way, "elapsed"].append(time.perf_counter() - began)
                times[way, "CPU"].append(time.process_time() - cpu)
    DBOS.destroy()
    rows = []
    for clock in "elapsed", "CPU":
        bare, *durable = (statistics.median(times[way, clock]) * 1e6 / TURNS for way in ways)
        added, by_dbos = (each - bare for each in durable)
        share = f"{added / by_dbos:.2f} {verdict(added <= SHARE_MAX * by_dbos)}"
        rows.append([clock, *map(number, (bare, added, by_dbos)), share])
    head = ["time", "bare", "Harness adds", "DBOS adds", f"share (at most {SHARE_MAX})"]
    print_table(f"Microseconds a turn, at sync={sync}", head, rows)


if __name__ == "__main__":
    parser = parser_of(__doc__, repeats=40)
    parser.add_argument("--sync", choices=["full", "normal"], default="full")
    arguments = parser.parse_args()
    os.environ["PYDANTIC_AI_NO_BANNER"] = os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    launch.install(["dbos"])
    site.addsitedir(str(next(launch.INSTALLED.glob("venv/lib/*/site-packages"))))
    with scratch() as folder:
        asyncio.run(measure(folder, arguments.sync, arguments.repeats))
