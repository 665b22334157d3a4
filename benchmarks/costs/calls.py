"""Nested calls of each kind of tool, one after another and all at once."""

from functools import partial

from benchmarks.costs._cases import Case, compare
from benchmarks.measure import Stopwatch
from harness import Call, Context, Extension, Harness

kinds = Extension("kinds")


@kinds.tool(replay="safe")
async def safe(i: int) -> int:
    return i


@kinds.tool(replay="safe")
async def safe_with_context(ctx: Context, i: int) -> int:
    return i


@kinds.tool
async def unsafe(i: int) -> int:
    return i


@kinds.tool(replay="safe")
def safe_plain_def(i: int) -> int:
    return i


@kinds.tool
def unsafe_plain_def(i: int) -> int:
    return i


@kinds.tool(replay="safe")
async def in_turn(ctx: Context, tool: str, n: int) -> int:
    return sum([await ctx.call(Call(tool, {"i": i})) for i in range(n)])


@kinds.tool(replay="safe")
async def at_once(ctx: Context, tool: str, n: int) -> int:
    handles = [ctx.start(Call(tool, {"i": i})) for i in range(n)]
    return sum([await handle.result() for handle in handles])


async def run(caller: str, tool: str, h: Harness, n: int) -> float:
    with Stopwatch() as watch:
        total = await h.call(Call(caller, {"tool": tool, "n": n}))
    assert total == sum(range(n))
    return watch.seconds


if __name__ == "__main__":
    cases = [
        Case(f"{tool.name}, {caller}".replace("_", " "), partial(run, caller, tool.name), 1000)
        for caller in ("in_turn", "at_once")
        for tool in (safe, safe_with_context, unsafe, safe_plain_def, unsafe_plain_def)
    ]
    compare(__doc__, cases, kinds)
