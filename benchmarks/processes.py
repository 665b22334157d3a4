"""The process runner: JSON events a second, memory under a flood, and the cost of one command."""

import resource
import sys
import tempfile
import time
from pathlib import Path

import trio

from harness import Context, Extension, open_harness
from harness_ext.process import processes, run_process, stream_process

EVENTS = 1_000_000
FLOOD_BYTES = 10**9
COMMANDS = 200
LINE = '{"type": "delta", "index": 7, "text": "a few words of output from a model"}'
bench = Extension("bench")


@bench.tool
async def count_events(ctx: Context, script: str, json_lines: bool) -> int:
    """Run a script with both callbacks and a secret to redact, and count its events."""
    summary = await stream_process(
        ctx,
        ["sh", "-c", script],
        env={"BENCH_TOKEN": "a-secret-to-look-for"},
        json_lines=json_lines,
        on_event=lambda event: None,
        on_meaningful=lambda event: None,
    )
    if summary.status != "success":
        raise RuntimeError(summary.stderr)
    return summary.events


def peak_megabytes() -> float:
    """The most memory that this process has had resident."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


async def measure(folder: Path) -> None:
    """Print the table."""
    async with open_harness(folder / "j.db", processes, bench) as h:
        began = time.perf_counter()
        events = await h.call(count_events(f"yes '{LINE}' | head -n {EVENTS}", True))
        print(f"{'JSON events':<28}{events / (time.perf_counter() - began):>10,.0f} a second")

        for label, json_lines in (("plain", False), ("JSON lines", True)):
            began = time.perf_counter()
            await h.call(count_events(f"head -c {FLOOD_BYTES} /dev/zero | tr '\\0' x", json_lines))
            seconds = time.perf_counter() - began
            journal = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
            print(
                f"{f'1 GB as one line, {label}':<28}{peak_megabytes():>10,.0f} MB at the peak, "
                f"{seconds:.1f} s, journal {journal:.1f} MB"
            )

        began = time.perf_counter()
        for _ in range(COMMANDS):
            await h.call(run_process(["true"]))
        print(
            f"{'`true`, as a call':<28}{(time.perf_counter() - began) / COMMANDS * 1e3:>10.1f} ms"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trio.run(measure, Path(scratch))
