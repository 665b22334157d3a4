"""Reopening should take at most 1.5 times as long with a million finished tasks as with none."""

import statistics
from pathlib import Path

import trio

from benchmarks.drivers import reopen
from benchmarks.measure import (
    in_new_process,
    number,
    parser_of,
    print_table,
    scaled,
    scratch,
    verdict,
)


def finish(path: Path) -> float:
    return trio.run(reopen.finish, path, "full")


def main(scale: float, repeats: int) -> None:
    million = scaled(1_000_000, scale)
    seconds: dict[int, list[float]] = {0: [], million: []}
    with scratch() as folder:
        for repeat in range(repeats):
            for finished, times in seconds.items():
                # The history is built once. Each later crash only adds ten unfinished tasks.
                reopen.crash(folder / f"{finished}.db", 0 if repeat else finished)
                times.append(in_new_process(finish, folder / f"{finished}.db"))
        file_mb = (folder / f"{million}.db").stat().st_size / 2**20
    empty, long = (1000 * statistics.median(times) for times in seconds.values())
    figures = [number(file_mb), number(empty), number(long), f"{long / empty:.2f}x"]
    head = ["finished", "file MB", "ms with none", "ms with these", "ratio", ""]
    print_table(__doc__, head, [[f"{million:,}", *figures, verdict(long <= 1.5 * empty)]])


if __name__ == "__main__":
    main(**vars(parser_of(__doc__).parse_args()))
