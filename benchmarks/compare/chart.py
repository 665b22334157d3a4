"""The rates as an SVG bar chart, with a panel for each sync level."""

from collections.abc import Iterator, Sequence

from benchmarks.compare.race import Race
from benchmarks.compare.report import NAMES
from benchmarks.measure import number

COLOURS = {"harness": "#0072b2", "pi-durable": "#e69f00", "dbos": "#999", "langgraph": "#cc79a7"}
_LABELS_WIDTH, _PANEL_WIDTH, _BAR_WIDTH, _BAR_HEIGHT, _TOP = 110, 370, 240, 13, 78


def chart(races: Sequence[Race]) -> str:
    """Each group of bars has its own linear scale, from zero to its fastest."""
    races = [race for race in races if race.workload not in ("reopen", "startup", "parked")]
    groups = list(dict.fromkeys((race.workload, race.n) for race in races))
    levels = list(dict.fromkeys(race.sync for race in races))
    drivers = [driver for driver in NAMES if any(driver in race.runs for race in races)]
    pitch = _BAR_HEIGHT * len(drivers) + 18
    width = _LABELS_WIDTH + _PANEL_WIDTH * 2
    height = _TOP + pitch * len(groups) + 18

    parts = [_text(12, 22, "Work done a second: longer is faster", bold=True)]
    for i, driver in enumerate(drivers):
        parts += [_bar(12 + 110 * i, 32, 12, driver), _text(29 + 110 * i, 42, NAMES[driver])]
    for i, sync in enumerate(levels):
        parts.append(_text(_LABELS_WIDTH + _PANEL_WIDTH * i, 68, f'sync="{sync}"', bold=True))
    for i, (workload, n) in enumerate(groups):
        parts.append(_text(12, _TOP + pitch * i + 10, f"{workload} {n:,}"))
    for race in races:
        x = _LABELS_WIDTH + _PANEL_WIDTH * levels.index(race.sync)
        parts += _bars(race, drivers, x, _TOP + pitch * groups.index((race.workload, race.n)))
    note = "Each group has its own scale. Ratios are to the fastest peer. ~ marks a smaller run."
    parts.append(_text(12, height - 10, note))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" role="img">',
            "<title>Harness beside its peers</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _bars(race: Race, drivers: Sequence[str], x: float, top: float) -> Iterator[str]:
    fastest = max(map(race.median, drivers))
    for i, driver in enumerate(drivers):
        y, length = top + _BAR_HEIGHT * i, _BAR_WIDTH * race.median(driver) / fastest
        label = number(race.median(driver)) + "~" * race.cut_short(driver)
        if driver == "harness" and (ratio := race.ratio()):
            label += f" ({ratio:.1f}x)"
        yield _bar(x, y, length, driver)
        yield _text(x + length + 5, y + 10, label, bold=driver == "harness")


def _bar(x: float, y: float, length: float, driver: str) -> str:
    size = f'width="{length:.1f}" height="{_BAR_HEIGHT - 2}"'
    return f'<rect x="{x}" y="{y}" {size} fill="{COLOURS[driver]}"/>'


def _text(x: float, y: float, text: str, *, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y}" fill="#222"{weight}>{text}</text>'
