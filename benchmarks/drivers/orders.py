"""`orders` on Harness: asyncio, and default tools.

Usage: python -m benchmarks.drivers.orders WORKLOAD N SYNC DIR [WAY]

WAY is host (the default), or connect_async or connect for callers in another process.
"""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.measure import HERE, Figures, Stopwatch
from benchmarks.orders import STEPS, Shop, warming
from harness import Context, Extension, Tool, aio, connect, connect_async
from harness.journal import Sync


def define(shop: Shop) -> tuple[Extension, Tool[..., Any]]:
    extension, order_class = Extension("shop"), shop.order_class

    async def step(order: order_class, note: str) -> order_class:
        return shop.stamp(order, note)

    def plain_step(order: order_class, note: str) -> order_class:
        return shop.stamp(order, note)

    tool = extension.tool(plain_step if shop.has_plain_steps else step)

    @extension.tool(replay="safe")
    async def fulfil(ctx: Context, order: order_class) -> order_class:
        for note in STEPS:
            order = await ctx.call(tool(order, note))
        return order

    return extension, fulfil


@contextmanager
def runner_beside(job: list[str]) -> Iterator[Figures]:
    """Run the journal in another process. Its figures are there once the block has ended."""
    command, pipe = [sys.executable, "-m", __spec__.name, *job, "runner"], subprocess.PIPE
    with subprocess.Popen(command, cwd=HERE.parent, stdin=pipe, stdout=pipe) as runner:
        assert runner.stdout and runner.stdout.readline() == b"open\n"
        yield (figures := {})
        figures |= json.loads(runner.communicate()[0])


def main(workload: str, size: str, sync: Sync, folder: str, way: str = "host") -> None:
    n, path, shop = int(size), Path(folder, "journal.sqlite").resolve(), Shop(workload)
    assert not path.exists(), "DIR already holds a journal"
    path.parent.mkdir(parents=True, exist_ok=True)
    extension, fulfil = define(shop)

    async def serve() -> Figures:
        async with aio.open_harness(path, extension, sync=sync) as h:
            print("open", flush=True)
            with Stopwatch() as watch:
                await asyncio.to_thread(sys.stdin.read)
            assert not h.live()
        return {"runner_cpu_ms": watch.cpu_seconds * 1000 / (n + len(warming(n)))}

    async def time_through(opening: Any) -> Figures:
        async with opening as h:
            return await shop.time_tasks(lambda order: h.call(fulfil(order), id=order.id), n)

    job, more = [workload, size, sync, str(path.parent)], {}
    match way:
        case "runner":
            figures = asyncio.run(serve())
        case "host":
            figures = asyncio.run(time_through(aio.open_harness(path, extension, sync=sync)))
        case "connect_async":
            with runner_beside(job) as more:
                figures = asyncio.run(time_through(connect_async(path, extension)))
        case "connect":
            with runner_beside(job) as more, connect(path, extension) as c:
                figures = shop.time_threads(lambda order: c.call(fulfil(order), id=order.id), n)
        case _:
            sys.exit(__doc__)
    print(json.dumps(figures | more | {"db_bytes": path.stat().st_size}))


if __name__ == "__main__":
    if len(sys.argv) not in (5, 6):
        sys.exit(__doc__)
    main(*sys.argv[1:])
