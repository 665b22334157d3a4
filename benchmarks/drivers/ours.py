"""Benchmark driver for Harness. Usage: python -m benchmarks.drivers.ours WORKLOAD N SYNC DIR [HOST]

HOST is trio (the default), or aio for `tasks` and `nested`.
"""

import gc
import json
import sys
import time
from contextlib import closing
from pathlib import Path

from benchmarks.measure import Figures, Stopwatch, memory_kb

with Stopwatch() as IMPORT:
    import apsw
    import trio

    from benchmarks.drivers import reopen, work
    from harness import open_harness
    from harness.journal import Sync


async def on_trio(workload: str, n: int, sync: Sync, path: Path) -> Figures:
    if workload == "reopen":
        reopen.crash(path, n)
        seconds = await reopen.finish(path, sync)
        return {"seconds": seconds, "per_second": reopen.UNFINISHED / seconds}
    if workload in ("turns", "chats"):
        from benchmarks.drivers import talk

        async with open_harness(path, talk.bench, sync=sync) as h:
            return {"seconds": await getattr(talk, workload)(h, n)}

    started = time.perf_counter()
    async with open_harness(path, work.bench, sync=sync) as h:
        if workload == "startup":
            seconds = IMPORT.seconds + time.perf_counter() - started
            return {"seconds": seconds, "per_second": 1 / seconds, "import_seconds": IMPORT.seconds}
        if workload == "parked":
            gc.collect()
            before = memory_kb()
            seconds = await work.park(h, n)
            gc.collect()
            grown = memory_kb() - before
            assert [record.status for record in h.live()] == ["waiting"] * n
            return {"seconds": seconds, "kb_per_task": grown / n}
        seconds = await getattr(work, workload.replace("-", "_"))(h, n)
        assert not h.live()
        return {"seconds": seconds}


def on_asyncio(workload: str, n: int, sync: Sync, path: Path) -> Figures:
    import asyncio

    from harness import aio

    async def run() -> float:
        async with aio.open_harness(path, work.bench, sync=sync) as h:
            return await getattr(work, workload.replace("-", "_"))(h, n)

    return {"seconds": asyncio.run(run())}


def main(workload: str, size: str, sync: Sync, folder: str, host: str = "trio") -> None:
    n, path = int(size), Path(folder, "journal.sqlite").resolve()
    assert not path.exists(), "DIR already holds a journal"
    path.parent.mkdir(parents=True, exist_ok=True)
    if host == "trio":
        figures = trio.run(on_trio, workload, n, sync, path)
    else:
        figures = on_asyncio(workload, n, sync, path)

    with closing(apsw.Connection(str(path))) as connection:
        db_bytes = connection.pragma("page_count") * connection.pragma("page_size")
    line = {"peer": "harness" if host == "trio" else host, "workload": workload, "n": n}
    line |= {"sync": sync, "per_second": n / figures["seconds"], "db_bytes": db_bytes}
    print(json.dumps(line | {"peak_rss_mb": memory_kb("VmHWM") / 1024} | figures))


if __name__ == "__main__":
    if len(sys.argv) not in (5, 6):
        sys.exit(__doc__)
    main(*sys.argv[1:])
