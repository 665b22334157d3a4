"""Timing a few cases beside each other, each on a new journal."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import trio

from benchmarks.measure import number, parser_of, print_table, scaled, scratch
from harness import Extension, Harness, open_harness


class Case(NamedTuple):
    """`run(h, n)` does something `n` times, checks it, and returns the seconds that it took."""

    label: str
    run: Callable[[Harness, int], Awaitable[float]]
    n: int
    extensions: Sequence[Extension] = ()


def compare(title: str | None, cases: Sequence[Case], *extensions: Extension) -> None:
    """Read the command line, run the cases in turn, and print their medians."""
    options = parser_of(title).parse_args()
    cases = [case._replace(n=scaled(case.n, options.scale)) for case in cases]

    async def once(case: Case) -> float:
        with scratch() as folder:
            async with open_harness(folder / "journal.db", *extensions, *case.extensions) as h:
                return await case.run(h, case.n) / case.n

    rounds = [[trio.run(once, case) for case in cases] for _ in range(options.repeats)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    rows = [
        [case.label, f"{case.n:,}", number(1 / seconds), number(seconds * 1e6)]
        for case, seconds in zip(cases, medians, strict=True)
    ]
    print_table(str(title), ["case", "n", "a second", "µs each"], rows)
