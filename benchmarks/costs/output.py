"""Streamed output and progress reports from one tool."""

from functools import partial

import trio

from benchmarks.costs._cases import Case, compare
from benchmarks.measure import Stopwatch
from harness import Context, Extension, Harness

streaming = Extension("streaming")


@streaming.tool
async def talk(ctx: Context, n: int, chars: int, yields: bool) -> None:
    piece = "x" * chars
    for _ in range(n):
        ctx.output(piece)
        if yields:
            await trio.lowlevel.checkpoint()
    ctx.output("end")


@streaming.tool
async def report(ctx: Context, n: int) -> None:
    for i in range(n):
        await ctx.details({"done": i + 1})


async def output(chars: int, h: Harness, n: int, *, yields: bool = True) -> float:
    with Stopwatch() as watch:
        outcome = await (await h.start(talk(n, chars, yields))).outcome()
    assert outcome.output.startswith("x") and outcome.output.endswith("xend")
    return watch.seconds


async def details(h: Harness, n: int) -> float:
    with Stopwatch() as watch:
        outcome = await (await h.start(report(n))).outcome()
    assert outcome.details == {"done": n}
    return watch.seconds


if __name__ == "__main__":
    cases = [
        Case("20 characters, in a tight loop", partial(output, 20, yields=False), 200_000),
        Case("20 characters, with a pause for the event loop", partial(output, 20), 20_000),
        Case("64 KiB, with such a pause", partial(output, 2**16), 2000),
        Case("ctx.details", details, 1000),
    ]
    compare(__doc__, cases, streaming)
