"""Running one workload on every system in turn, without waiting long for the slow ones."""

import statistics
import sys
from collections.abc import Collection
from dataclasses import dataclass, field

from benchmarks.compare import launch
from benchmarks.compare.workloads import CLIENTS, Workload
from benchmarks.measure import Figures, number, scaled

BEHIND = 1.5  # A peer this much slower than the best in the first round isn't run again.
FAR_BEHIND = 3  # One this much slower at a tenth of the size isn't run at the full size.


@dataclass
class Race:
    """Every run of one workload at one size, by driver."""

    workload: Workload
    n: int
    runs: dict[str, list[Figures]] = field(default_factory=dict)

    def median(self, driver: str, figure: str = "per_second") -> float:
        return statistics.median(run[figure] for run in self.runs[driver])

    def cut_short(self, driver: str) -> bool:
        """Whether this driver's figures are from a smaller size."""
        return self.runs[driver][0]["n"] != self.n

    def rival(self, driver: str = "harness") -> str | None:
        """The fastest peer at the full size. Only Restate's callers are in another process."""
        peers = ["restate"] if driver in CLIENTS else self.workload.peers
        whole = [peer for peer in peers if peer in self.runs and not self.cut_short(peer)]
        return max(whole, key=self.median, default=None)

    def ratio(self, driver: str = "harness") -> float | None:
        """How many times as fast as its rival this driver is."""
        rival = self.rival(driver)
        return self.median(driver) / self.median(rival) if rival else None

    def is_behind(self, peer: str, factor: float) -> bool:
        """Whether the fastest peer is more than this many times as fast."""
        return (rival := self.rival()) is not None and (
            self.median(rival) > factor * self.median(peer)
        )


def race(
    workload: Workload,
    peers: Collection[str],
    *,
    scale: float,
    repeats: int,
    thorough: bool = False,
) -> Race:
    """Run rounds of one run for each driver, so that a change in the machine hits all alike."""
    result = Race(workload, scaled(workload.n, scale))
    peers = [peer for peer in workload.peers if peer in peers]
    slow = [] if thorough else [peer for peer in peers if peer in workload.slow]

    def run(driver: str, n: int) -> None:
        figures = launch.run(driver, workload.name, n, workload.sync)
        result.runs.setdefault(driver, []).append(figures)
        rate = number(figures["per_second"])
        print(f"{workload.name} {n} {workload.sync}: {driver} {rate}/s", file=sys.stderr)

    for driver in (*workload.targets, *(peer for peer in peers if peer not in slow)):
        run(driver, result.n)
    for peer in slow:
        run(peer, scaled(result.n, 0.1))
        if not result.is_behind(peer, FAR_BEHIND):
            del result.runs[peer]
            run(peer, result.n)

    if not thorough:
        rivals = {*map(result.rival, workload.targets)}
        peers = [peer for peer in peers if peer in rivals or not result.is_behind(peer, BEHIND)]
    for _ in range(1, 1 if workload.figure == "kb_per_task" else repeats):
        for driver in (*workload.targets, *peers):
            run(driver, result.n)
    return result
