"""Clocks, memory readings, scratch folders and tables. It imports nothing that is measured."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

T = TypeVar("T")
HERE = Path(__file__).resolve().parent
Figures = dict[str, Any]


class Stopwatch:
    """Times a `with` block, by the clock and by this process's use of the CPU."""

    seconds: float
    cpu_seconds: float

    def __enter__(self) -> Self:
        self._started, self._used = time.perf_counter(), time.process_time()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds = time.perf_counter() - self._started
        self.cpu_seconds = time.process_time() - self._used


def memory_kb(field: str = "VmRSS") -> int:
    """This process's resident memory now or, with "VmHWM", at its peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


@contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder. It isn't under /tmp, which is often in memory, where a sync is free."""
    parent = Path(os.environ.get("BENCH_DIR", HERE / ".runs")).resolve()
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function where no earlier run has left memory or warm caches behind."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def parser_of(description: str | None, *, repeats: int | None = 5) -> argparse.ArgumentParser:
    """The options that all benchmarks share."""

    def count(text: str) -> int:
        return int(above_zero(str(int(text))))

    def above_zero(text: str) -> float:
        if not 0 < float(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be a number above zero, not {text}")
        return float(text)

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scale", type=above_zero, default=1.0, help="multiply every size by this")
    if repeats:
        parser.add_argument("--repeats", type=count, default=repeats, help="runs for each median")
    return parser


def scaled(n: int, scale: float) -> int:
    """A size under `--scale`."""
    return max(1, round(n * scale))


def number(value: float) -> str:
    """A figure with its thousands marked, and about three digits if it is small."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def verdict(met: bool) -> str:
    """The last cell of a row that has a target."""
    return "met" if met else "MISSED"


def table(title: str, head: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    """Markdown that also reads well as it is."""
    cells = [[str(cell) for cell in row] for row in (head, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = ([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in cells)
    return "\n".join([title, "", *(f"| {' | '.join(row)} |" for row in padded)])


def print_table(title: str, head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table after an empty line."""
    print(f"\n{table(title, head, rows)}", flush=True)


def run_each(package: str, description: str | None) -> None:
    """Run each public module of a package as a program, with the `--scale` that was given."""
    import pkgutil
    import subprocess

    scale = parser_of(description, repeats=None).parse_args().scale
    for module in pkgutil.iter_modules([str(HERE / package)]):
        if not module.name.startswith("_"):
            program = ["-m", f"benchmarks.{package}.{module.name}", "--scale", str(scale)]
            subprocess.run([sys.executable, *program], cwd=HERE.parent, check=True)
