"""A million finished tasks should slow reopening by at most 1.5 times, and `inspect` by 2."""

import statistics
import subprocess
import sys
from pathlib import Path

import trio

from benchmarks.drivers import reopen
from benchmarks.measure import (
    Stopwatch,
    in_new_process,
    number,
    parser_of,
    print_table,
    scaled,
    scratch,
    verdict,
)
from harness.journal import open_reader


def finish(path: Path) -> float:
    return trio.run(reopen.finish, path, "full")


def inspect(path: Path, *arguments: str) -> float:
    with Stopwatch() as watch:
        command = [sys.executable, "-m", "harness", "inspect", path, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return watch.seconds


def measure(path: Path) -> dict[str, float]:
    with open_reader(path) as reader:
        id = next(reader.records(status="unfinished")).id
    seconds = {"inspect": inspect(path), "inspect ID": inspect(path, id)}
    return seconds | {"reopen": in_new_process(finish, path)}


def main(scale: float, repeats: int) -> None:
    million = scaled(1_000_000, scale)
    runs: dict[int, list[dict[str, float]]] = {0: [], million: []}
    with scratch() as folder:
        for repeat in range(repeats):
            for finished, measured in runs.items():
                # The history is built once. Each later crash only adds ten unfinished tasks.
                reopen.crash(folder / f"{finished}.db", 0 if repeat else finished)
                measured.append(measure(folder / f"{finished}.db"))
        file_mb = (folder / f"{million}.db").stat().st_size / 2**20
    rows = []
    for what, ratio_max in {"reopen": 1.5, "inspect": 2, "inspect ID": 2}.items():
        empty, long = (1000 * statistics.median(r[what] for r in each) for each in runs.values())
        ratio = long / empty
        rows.append(
            [what, number(empty), number(long), f"{ratio:.2f}x", verdict(ratio <= ratio_max)]
        )
    head = ["", "ms with none", f"ms with {million:,} ({number(file_mb)} MB)", "ratio", ""]
    print_table(__doc__, head, rows)


if __name__ == "__main__":
    main(**vars(parser_of(__doc__).parse_args()))
