"""The tables that `python -m benchmarks` prints."""

from collections.abc import Sequence

from benchmarks.compare.launch import PEERS
from benchmarks.compare.race import Race
from benchmarks.compare.workloads import BRIDGES, SHARE_OF_SQLITE
from benchmarks.measure import number, print_table, verdict

NAMES = {"harness": "Harness", **PEERS}


def print_report(races: Sequence[Race], *, footprint: bool = True) -> None:
    """Print each table that these races have rows for."""
    drivers = [driver for driver in NAMES if any(driver in race.runs for race in races)]
    head = ["workload", "n", "sync", *(NAMES[driver] for driver in drivers)]

    def cells(race: Race, figure: str, unit: float = 1) -> list[str]:
        figures = [number(race.median(each, figure) / unit) + _mark(race, each) for each in drivers]
        return [*_label(race), *figures]

    def table(title: str, more: list[str], rows: list[list[str]]) -> None:
        if rows:
            print_table(title, head + more, rows)

    rates = [race for race in races if race.workload not in ("reopen", "startup", "parked")]
    times = [race for race in races if race.workload in ("reopen", "startup")]
    parked = [race for race in races if race.workload == "parked"]
    judged = ["ratio", "target", ""]
    table("A second:", judged, [cells(race, "per_second") + _judge(race) for race in rates])
    table("Milliseconds:", judged, [cells(race, "seconds", 1e-3) + _judge(race) for race in times])
    table("KB of memory for each parked task:", [], [cells(each, "kb_per_task") for each in parked])
    sized = [race for race in races if footprint and race.sync == races[0].sync]
    table("Peak memory of the process, MB:", [], [cells(race, "peak_rss_mb") for race in sized])
    table("Size of the file, MB:", [], [cells(race, "db_bytes", 2**20) for race in sized])
    _print_beside(races)
    if any(_mark(race, driver) for race in races for driver in drivers):
        print("\n* One run: the peer was well behind the fastest.")
        print("~ One run at a tenth of the size: the peer was stopped, well behind the fastest.")


def _print_beside(races: Sequence[Race]) -> None:
    names = {"sqlite": "bare SQLite", **{bridge: f"harness.{bridge}" for bridge in BRIDGES}}
    rows = [
        [
            *_label(race),
            name,
            number(race.median(driver)),
            f"{race.median(driver) / race.median('harness'):.0%}",
            _times(race.ratio(driver)),
        ]
        for race in races
        for driver, name in names.items()
        if driver in race.runs
    ]
    if rows:
        head = ["workload", "n", "sync", "on", "a second", "of Harness on trio", "ratio"]
        print_table("Other hosts, and SQLite's own limit:", head, rows)


def _label(race: Race) -> list[str]:
    return [race.workload, f"{race.n:,}", race.sync]


def _mark(race: Race, driver: str) -> str:
    if race.cut_short(driver):
        return "~"
    return "*" if len(race.runs[driver]) < len(race.runs["harness"]) else ""


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _judge(race: Race) -> list[str]:
    ratio = race.ratio()
    if ratio is None or race.target is None:
        return [_times(ratio), "", ""]
    shown, target, met = _times(ratio), f"{race.target:g}x", ratio >= race.target
    if "sqlite" in race.runs and race.sync == "full":
        share = race.median("harness") / race.median("sqlite")
        shown += f", {share:.0%}"
        target += f" or {SHARE_OF_SQLITE:.0%} of SQLite"
        met = met or share >= SHARE_OF_SQLITE
    return [shown, target, verdict(met)]
