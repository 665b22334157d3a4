"""Publishing, rerunning and reading a live stream should each be linear up to a million entries."""

import time
from itertools import pairwise
from pathlib import Path

import trio

from benchmarks.measure import number, parser_of, print_table, scaled, scratch
from harness import Context, Extension, Retry, open_harness


async def _measure(path: Path, n: int) -> list[str]:
    app, marks = Extension("app"), [time.process_time()]

    @app.tool(replay="safe", retry=Retry(2, delay=0))
    async def talk(ctx: Context) -> None:
        for entry in range(n):
            ctx.append("news", entry, live=True)
            if not entry % 1000:
                await ctx.flush()
        marks.append(time.process_time())
        if ctx.attempt == 1:
            raise ConnectionError

    async with open_harness(path, app) as h:
        await h.call(talk(), id="talk")
        read = 0
        async for _ in h.watch(0, stream="news", until="talk"):
            read += 1
        marks.append(time.process_time())
    assert read == n
    return [f"{n:,}", *(number((end - start) / n * 1e6) for start, end in pairwise(marks))]


def main(scale: float) -> None:
    with scratch() as folder:
        sizes = (scaled(n, scale) for n in (100_000, 1_000_000))
        rows = [trio.run(_measure, folder / f"{at}.db", n) for at, n in enumerate(sizes)]
    print_table(__doc__, ["entries", "CPU µs to publish", "to rerun", "to read"], rows)


if __name__ == "__main__":
    main(**vars(parser_of(__doc__, repeats=None).parse_args()))
