"""Memory should stay flat, within 10%, while a million tasks pass through `ctx.map`."""

import trio

from benchmarks.drivers.work import Bodies, Child, bench
from benchmarks.measure import (
    Stopwatch,
    memory_kb,
    number,
    parser_of,
    print_table,
    scaled,
    scratch,
    verdict,
)
from harness import Context, Extension, Outcome, open_harness

passing = Extension("passing")


@passing.tool(replay="safe")
async def pass_through(ctx: Context, n: int) -> list[float]:
    """Run `n` tasks, and return the memory in MB after each tenth of them."""
    readings, done = [], 0

    def each(outcome: Outcome[int]) -> None:
        nonlocal done
        assert outcome.unwrap() == done
        done += 1
        if done % (n // 10) == 0:
            readings.append(memory_kb() / 1024)

    await ctx.map((Child(i) for i in range(n)), window=500, each=each)
    return readings


async def main(scale: float) -> None:
    n = 10 * scaled(100_000, scale)
    with scratch() as folder:
        async with open_harness(folder / "journal.db", bench, passing) as h:
            with Stopwatch() as watch:
                mb = await h.call(pass_through(n))
    Bodies.expect(n)
    figures = map(number, [n / watch.seconds, mb[0], mb[4], mb[9], max(mb)])
    head = ["tasks", "a second", "MB at a tenth", "at half", "at the end", "highest", ""]
    print_table(__doc__, head, [[f"{n:,}", *figures, verdict(max(mb) <= 1.1 * mb[0])]])


if __name__ == "__main__":
    trio.run(main, parser_of(__doc__, repeats=None).parse_args().scale)
