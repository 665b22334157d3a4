"""A run's results for a person, for a script, and for a CI server."""

import shlex
from collections import defaultdict
from xml.etree import ElementTree

import msgspec
from rich import box
from rich.table import Table
from rich.text import Text

from harness_ext.evals.results import Cell, Report, Spending

_COLOURS = {"pass": "green", "fail": "red", "error": "yellow"}


def inert(text: str) -> str:
    """`text` with each character spelled out that a terminal acts on or XML can't hold."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def title(cell: Cell) -> str:
    """One line that says which cell this is, and its class."""
    again = f" #{cell.repetition}" if cell.repetition > 1 else ""
    return f"{cell.verdict.upper()} {cell.case} / {cell.candidate}{again}"


def explanation(cell: Cell) -> str:
    """Why a cell didn't pass, and how to see its transcript."""
    lines = [*cell.message.split("\n"), _command(cell)]
    return inert("\n  ".join([title(cell), *lines]))


def _command(cell: Cell) -> str:
    return shlex.join(["harness", "inspect", *cell.inspect])


def table(report: Report) -> Table:
    """Cases down, candidates across, and each candidate's totals with all its attempts."""
    rows: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    columns: dict[str, list[Cell]] = defaultdict(list)
    for cell in report.cells:
        rows[cell.case][cell.candidate].append(cell)
        columns[cell.candidate].append(cell)
    grid = Table(box=box.HORIZONTALS, show_edge=False)
    for heading in (report.id, *columns):
        grid.add_column(Text(heading), overflow="fold")
    for case, row in rows.items():
        grid.add_row(Text(case), *map(_mark, row.values()))
    grid.add_section()
    totals = [sum((c.spent + c.wasted for c in cells), Spending()) for cells in columns.values()]
    grid.add_row("passed", *map(_share, columns.values()))
    grid.add_row("tokens", *(f"{each.tokens:,}" for each in totals))
    grid.add_row("cost", *("unknown" if t.usd is None else f"${t.usd:.4f}" for t in totals))
    grid.add_row("time", *(f"{sum(c.seconds for c in cs):.1f} s" for cs in columns.values()))
    return grid


def _share(cells: list[Cell]) -> str:
    return f"{sum(cell.verdict == 'pass' for cell in cells)}/{len(cells)}"


def _mark(cells: list[Cell]) -> Text:
    worst = min(cell.verdict for cell in cells)  # error, fail, pass
    return Text(worst + (f" ({_share(cells)})" if len(cells) > 1 else ""), _COLOURS[worst])


def as_json(report: Report) -> bytes:
    """The whole report."""
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def as_junit(report: Report) -> bytes:
    """A test suite for each candidate, with a test for each cell."""
    root, repeated = ElementTree.Element("testsuites"), any(c.repetition > 1 for c in report.cells)
    for candidate in dict.fromkeys(cell.candidate for cell in report.cells):
        part = Report(report.id, [cell for cell in report.cells if cell.candidate == candidate])
        suite = ElementTree.SubElement(root, "testsuite", _counts(part), name=candidate)
        for cell in part.cells:
            name = f"{cell.case} #{cell.repetition}" if repeated else cell.case
            test = ElementTree.SubElement(
                suite, "testcase", classname=candidate, name=name, time=str(cell.seconds)
            )
            if cell.verdict != "pass":
                tag = "failure" if cell.verdict == "fail" else "error"
                message = inert(cell.message.partition("\n")[0])
                ElementTree.SubElement(test, tag, message=message).text = inert(cell.message)
            ElementTree.SubElement(test, "system-out").text = inert(_command(cell))
    root.attrib.update(_counts(report), name=report.id)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _counts(report: Report) -> dict[str, str]:
    return {
        "tests": str(len(report.cells)),
        "failures": str(report.count("fail")),
        "errors": str(report.count("error")),
        "time": f"{sum(cell.seconds for cell in report.cells):.3f}",
    }
