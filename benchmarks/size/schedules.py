"""10,000 schedules should open and fire in seconds, and cost no CPU while idle."""

import time
from pathlib import Path

import trio

from benchmarks.measure import number, parser_of, print_table, scaled, scratch
from harness import Extension, Schedule, open_harness

_IDLE_SECONDS = 3
_NOON = 1_893_499_200  # Of 1 January 2030, in UTC.


async def _measure(path: Path, n: int) -> list[list[str]]:
    app, fired, rows = Extension("app"), [], []

    @app.tool
    async def job() -> None:
        fired.append(None)

    for each in range(n):
        app.add(Schedule(f"job-{each}", job(), cron=f"{each % 60} 2 * * *", zone="Europe/Berlin"))

    for case, days in (("install", 0), ("open again", 0), ("open, and fire all", 1)):
        began, cpu_before = time.perf_counter(), time.process_time()
        now = _NOON + days * 86_400
        async with open_harness(path, app, clock=lambda now=now: now) as h:
            await h.idle()
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_before
            await trio.sleep(_IDLE_SECONDS)
            idle = (time.process_time() - cpu_before - cpu) / _IDLE_SECONDS
        assert len(fired) == days * n
        rows.append([case, f"{n:,}", number(seconds), number(cpu), f"{idle:.2%}"])
    return rows


def main(scale: float) -> None:
    with scratch() as folder:
        rows = trio.run(_measure, folder / "journal.db", scaled(10_000, scale))
    print_table(__doc__, ["case", "schedules", "seconds", "CPU seconds", "idle CPU"], rows)


if __name__ == "__main__":
    main(**vars(parser_of(__doc__, repeats=None).parse_args()))
