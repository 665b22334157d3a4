"""Running one workload on every system in turn, without waiting long for the slow ones."""

import statistics
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass, field

from benchmarks.compare import launch
from benchmarks.compare.launch import PEERS
from benchmarks.compare.workloads import Workload
from benchmarks.measure import Figures, Stopwatch, number, scaled

# A peer this much slower than the best in the first round isn't run again.
BEHIND = 1.25


@dataclass
class Race:
    """Every run of one workload at one size and sync level, by driver."""

    workload: str
    n: int
    sync: str
    target: float | None
    runs: dict[str, list[Figures]] = field(default_factory=dict)

    def median(self, driver: str, figure: str = "per_second") -> float:
        return statistics.median(run[figure] for run in self.runs[driver])

    def cut_short(self, driver: str) -> bool:
        """Whether this driver's figures are from a smaller size."""
        return self.runs[driver][0]["n"] != self.n

    def rival(self) -> str | None:
        """The fastest peer at the full size. For `startup`, the fastest Python peer."""
        peers = [peer for peer in self.runs if peer in PEERS and not self.cut_short(peer)]
        if self.workload == "startup":
            peers = [peer for peer in peers if peer != "pi-durable"]
        return max(peers, key=self.median, default=None)

    def ratio(self, driver: str = "harness") -> float | None:
        """How many times as fast as the rival this driver is."""
        rival = self.rival()
        return self.median(driver) / self.median(rival) if rival else None


def race(
    workload: Workload,
    sync: str,
    peers: Collection[str],
    *,
    scale: float,
    repeats: int,
    thorough: bool = False,
) -> Race:
    """Run rounds of one run for each driver, so that a change in the machine hits all alike."""
    result = Race(workload.name, scaled(workload.n, scale), sync, workload.targets[sync])
    drivers = ["harness", *workload.beside, *(peer for peer in workload.order if peer in peers)]
    thrifty = workload.is_rate and not thorough

    def run(driver: str, n: int, timeout: float | None = None) -> None:
        figures = launch.run(driver, workload.name, n, sync, timeout)
        result.runs.setdefault(driver, []).append(figures)
        rate = number(figures["per_second"])
        print(f"{workload.name} {n} {sync}: {driver} {rate}/s", file=sys.stderr)

    patience = None
    for driver in drivers:
        try:
            with Stopwatch() as watch:
                run(driver, result.n, patience)
        except subprocess.TimeoutExpired:
            run(driver, scaled(result.n, 0.1))
        else:
            if thrifty and driver in PEERS and driver == result.rival():
                # The added seconds cover the slowest peer's import and its checks.
                patience = BEHIND * watch.seconds + 3

    if thrifty and (rival := result.rival()):
        floor = result.median(rival) / BEHIND
        behind = [peer for peer in peers if result.cut_short(peer) or result.median(peer) < floor]
        drivers = [driver for driver in drivers if driver not in behind]
    for _ in range(1, min(repeats, workload.repeats_max or repeats)):
        for driver in drivers:
            run(driver, result.n)
    return result
