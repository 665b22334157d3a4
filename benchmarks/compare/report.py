"""The tables that `python -m benchmarks` prints, in Markdown."""

from collections.abc import Iterator, Sequence

from benchmarks.compare.launch import PEERS
from benchmarks.compare.race import Race
from benchmarks.compare.workloads import CLIENTS, SHARE_OF_SQLITE
from benchmarks.measure import number, table, verdict

NAMES = {"harness": "Harness", **PEERS}
_WORDS = {
    "1": "1 caller",
    "64": "64 callers",
    "def": "`def` tools",
    "dataclass": "dataclasses",
    "struct": "Structs",
    "100kb": "100 KB",
    "connect": "through `connect`",
    "connect_async": "through `connect_async`",
    "normal": "at `normal`",
}


def report(races: Sequence[Race]) -> str:
    """Each table that these races have rows for."""
    orders = [race for race in races if race.workload.name.startswith("orders")]

    def others(figure: str) -> list[Race]:
        return [race for race in races if race not in orders and race.workload.figure == figure]

    parts = [
        *_figures("Orders a second:", orders),
        *_latencies([race for race in orders if race.workload.name.count("-") == 1]),
        *_figures("The other workloads, in units of work a second:", others("per_second")),
        *_figures("Milliseconds:", others("seconds"), unit=1e-3),
        *_figures("KB of memory for each parked task:", others("kb_per_task")),
    ]
    if any(_mark(race, driver) for race in races for driver in race.runs):
        parts.append(
            "`*` marks one run of a peer that was well behind the fastest, and `~` one such run at "
            "a tenth of the size."
        )
    return "\n\n".join(parts)


def label(race: Race, driver: str = "harness") -> str:
    """What a row is called."""
    name, *words = race.workload.name.split("-")
    words = [*words[::-1], race.workload.sync, driver]
    words = [_WORDS.get(word, word) for word in words if word not in ("full", "harness")]
    return ", ".join([f"`{name}`", *words])


def entrants(race: Race) -> list[str]:
    """The drivers of Harness, each of which has a row."""
    return [driver for driver in race.workload.targets if driver != "sqlite"]


def _figures(title: str, races: Sequence[Race], unit: float = 1) -> Iterator[str]:
    peers = [peer for peer in PEERS if any(peer in race.runs for race in races)]

    def cell(race: Race, driver: str) -> str:
        if driver not in race.runs:
            return ""
        return number(race.median(driver, race.workload.figure) / unit) + _mark(race, driver)

    def row(race: Race, driver: str) -> list[str]:
        # A client has a rival of its own.
        rival = race.rival(driver)
        shown = [peer if driver not in CLIENTS or peer == rival else "" for peer in peers]
        cells = [cell(race, each) for each in (driver, *shown)]
        return [label(race, driver), *cells, *(_judge(race, driver) if is_judged else [])]

    if races:
        is_judged = races[0].workload.figure != "kb_per_task"
        head = ["", "Harness", *map(PEERS.get, peers), *["Ratio", "Target", ""] * is_judged]
        yield table(title, head, [row(race, each) for race in races for each in entrants(race)])


def _latencies(races: Sequence[Race]) -> Iterator[str]:
    peers = [peer for peer in PEERS if any(peer in race.runs for race in races)]

    def cell(race: Race, driver: str) -> str:
        both = (number(race.median(driver, figure)) for figure in ("p50_ms", "p99_ms"))
        return " / ".join(both) + _mark(race, driver)

    rows = [
        [
            label(race, driver),
            cell(race, driver),
            *(cell(race, peer) if driver == "harness" else "" for peer in peers),
        ]
        for race in races
        for driver in entrants(race)
    ]
    if rows:
        head = ["", "Harness", *map(PEERS.get, peers)]
        yield table("Milliseconds for one order, as p50 / p99:", head, rows)


def _mark(race: Race, driver: str) -> str:
    if race.cut_short(driver):
        return "~"
    return "*" if len(race.runs[driver]) < len(race.runs["harness"]) else ""


def _judge(race: Race, driver: str) -> list[str]:
    ratio, rival, wanted = race.ratio(driver), race.rival(driver), race.workload.targets[driver]
    if ratio is None or rival is None or wanted is None:
        return ["" if ratio is None else f"{ratio:.2f}x", "", ""]
    shown, target, met = f"{ratio:.2f}x", f"{wanted:g}x", ratio >= wanted
    if "sqlite" in race.runs:
        share = race.median(driver) / race.median("sqlite")
        shown += f", {share:.0%}"
        target += f" or {SHARE_OF_SQLITE:.0%} of SQLite"
        met = met or share >= SHARE_OF_SQLITE
    if race.workload.wants_lower_p99 and driver == "harness":
        target += " and a lower p99"
        met = met and race.median(driver, "p99_ms") < race.median(rival, "p99_ms")
    return [shown, target, verdict(met)]
