"""Parked tasks should cost 0.5 KB each at most and no CPU, and a restart under half a second."""

import gc
import time
from pathlib import Path

import trio

from benchmarks.measure import (
    Stopwatch,
    in_new_process,
    memory_kb,
    number,
    parser_of,
    print_table,
    scaled,
    verdict,
)
from benchmarks.size._journals import add_store_option, journals
from harness import (
    Context,
    Done,
    Extension,
    Receive,
    Signal,
    Sleep,
    Step,
    Task,
    open_harness,
    phase,
)
from harness.journal import open_reader

_IDLE_SECONDS = 2
_DAY_SECONDS = 86_400
_AT_ONCE = 100  # All at once would measure the burst's memory.
app = Extension("parked")


class Go(Signal):
    pass


@app.tool
async def echo(i: int) -> int:
    return i


@app.task
class Parked(Task[None]):
    """A third wait for a time, a third for a signal, and a third for either."""

    i: int

    @phase
    async def park(self, ctx: Context) -> Step[None]:
        if self.i % 3 == 0:
            return Sleep(_DAY_SECONDS, then=self.wake)
        return Receive(Go, then=self.go, timeout=_DAY_SECONDS if self.i % 3 == 1 else None)

    @phase
    async def wake(self, ctx: Context) -> Step[None]:
        return Done(None)

    @phase
    async def go(self, ctx: Context, go: Go) -> Step[None]:
        return Done(None)


async def _hold(location: Path | str, had: int, n: int) -> list[str]:
    gc.collect()
    before, started = memory_kb(), time.perf_counter()
    async with open_harness(location, app) as h:
        assert await h.call(echo(1)) == 1
        for first in range(had, n, _AT_ONCE):
            await h.start_all(map(Parked, range(first, min(first + _AT_ONCE, n))))
            await h.idle()
        seconds = time.perf_counter() - started
        gc.collect()
        kb = (memory_kb() - before) / (n - had or n)
        with Stopwatch() as idling:
            await trio.sleep(_IDLE_SECONDS)
        cpu = idling.cpu_seconds / _IDLE_SECONDS
        if had == n:
            assert sum(1 for _ in h.journal.records(status="waiting")) == n
    met = kb <= 0.5 and cpu < 0.001 and (had < n or seconds < 0.5)
    return [
        f"{seconds:.3f}" if had == n else number(seconds),
        f"{kb:.3f}",
        f"{cpu:.2%}",
        verdict(met),
    ]


def hold(location: Path | str, had: int, n: int) -> list[str]:
    open_reader(location, missing_ok=True).close()  # So that importing the store isn't timed.
    return trio.run(_hold, location, had, n)


def main(scale: float, postgres: bool) -> None:
    rows, had = [], 0
    with journals(postgres) as new_journal:
        location = new_journal()
        for n in scaled(100_000, scale), scaled(1_000_000, scale):
            for case in "start and park them", "restart, and finish a new call":
                rows.append([case, f"{n:,}", *in_new_process(hold, location, had, n)])
                had = n
    print_table(__doc__, ["case", "tasks", "seconds", "KB each", "idle CPU", ""], rows)


if __name__ == "__main__":
    main(**vars(add_store_option(parser_of(__doc__, repeats=None)).parse_args()))
