"""The rates as an SVG bar chart: `orders` on the left, and the other workloads on the right."""

from collections.abc import Iterator, Sequence

from benchmarks.compare.race import Race
from benchmarks.compare.report import NAMES, label
from benchmarks.measure import number

COLOURS = {
    "harness": "#0072b2",
    "restate": "#009e73",
    "dbos": "#999",
    "langgraph": "#cc79a7",
    "pi-durable": "#e69f00",
}
_MARGIN, _PANEL_WIDTH, _BAR_WIDTH, _BAR_HEIGHT, _TOP = 12, 410, 300, 12, 68


def chart(races: Sequence[Race]) -> str:
    """Each group of bars has its own linear scale, from zero to its fastest."""
    parts = [_text(_MARGIN, 22, "Work done a second: longer is faster", bold=True)]
    for i, driver in enumerate(each for each in NAMES if any(each in r.runs for r in races)):
        x = _MARGIN + 110 * i
        parts += [_bar(x, 32, 12, driver), _text(x + 17, 41, NAMES[driver])]
    bottoms = [_TOP, _TOP]
    for race in (race for race in races if race.workload.figure == "per_second"):
        panel = 0 if race.workload.name.startswith("orders") else 1
        x, y = _MARGIN + _PANEL_WIDTH * panel, bottoms[panel]
        drivers = [driver for driver in NAMES if driver in race.runs]
        parts += [_text(x, y, label(race).replace("`", ""), bold=True)]
        parts += _bars(race, drivers, x, y + 5)
        bottoms[panel] += _BAR_HEIGHT * len(drivers) + 24
    width, height = 2 * _PANEL_WIDTH + _MARGIN, max(bottoms) + 14
    note = "Each group has its own scale. Ratios are to the fastest peer. ~ marks a smaller run."
    parts.append(_text(_MARGIN, height - 10, note))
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
        text = number(race.median(driver)) + "~" * race.cut_short(driver)
        if driver == "harness" and (ratio := race.ratio()):
            text += f" ({ratio:.1f}x)"
        yield _bar(x, y, length, driver)
        yield _text(x + length + 5, y + 9, text, bold=driver == "harness")


def _bar(x: float, y: float, length: float, driver: str) -> str:
    size = f'width="{length:.1f}" height="{_BAR_HEIGHT - 2}"'
    return f'<rect x="{x}" y="{y}" {size} fill="{COLOURS[driver]}"/>'


def _text(x: float, y: float, text: str, *, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y}" fill="#222"{weight}>{text}</text>'
