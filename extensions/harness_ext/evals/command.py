"""`harness eval`."""

import functools
import itertools
import os
import sys
import traceback
from pathlib import Path

import anyio
import click
from rich.console import Console

from harness import DefinitionError, HarnessError
from harness.cli import load_object
from harness_ext.evals import Cell, Report, Suite, reports, run_suite

# Click's usual status for an error is 1, which here means that a candidate failed.
_FAILED, _REFUSED, _ERRORS, _INTERRUPTED = 1, 2, 3, 130
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command("eval", short_help="Run a suite of cases against candidates.")
@click.argument("file")
@click.argument("module")
@click.option("--case", multiple=True, metavar="NAME", help="Run only this case. Repeatable.")
@click.option("--candidate", multiple=True, metavar="NAME", help="Run only this one. Repeatable.")
@click.option("--repetitions", type=click.IntRange(1), help="In place of the suite's.")
@click.option("--concurrency", type=click.IntRange(1), help="In place of the suite's.")
@click.option("--id", help="Name the run, or report a finished one again.")
@click.option("--fresh", is_flag=True, help="Abort an unfinished run, and begin a new one.")
@click.option("--json", "json_path", type=_OUTPUT, help="Write the report as JSON.")
@click.option("--junit", "junit_path", type=_OUTPUT, help="Write the report as JUnit XML.")
def evaluate(
    file: str,
    module: str,
    case: tuple[str, ...],
    candidate: tuple[str, ...],
    repetitions: int | None,
    concurrency: int | None,
    id: str | None,
    fresh: bool,
    json_path: Path | None,
    junit_path: Path | None,
) -> None:
    """Run the `suite` of MODULE (or MODULE:NAME), or go on with its unfinished run in FILE.

    The exit status is 0 if all passed, 1 if a candidate failed, 2 if the run was refused, and 3
    if an infrastructure error left a cell undecided.
    """
    outputs = [(json_path, reports.as_json), (junit_path, reports.as_junit)]
    try:
        _check_outputs(file, [path for path, _ in outputs if path])
        suite = _load(module).narrowed(case, candidate)
        suite.repetitions = repetitions or suite.repetitions
        suite.concurrency = concurrency or suite.concurrency
        total, done = (
            len(suite.cases) * len(suite.candidates) * suite.repetitions,
            itertools.count(1),
        )

        def progress(cell: Cell) -> None:
            click.echo(f"[{next(done)}/{total}] {reports.title(cell)}", err=True)

        run = functools.partial(run_suite, suite, file, id=id, fresh=fresh, on_cell=progress)
        report = anyio.run(run, backend=suite.event_loop)
        for path, render in outputs:
            if path:
                path.write_bytes(render(report))
        _show(report)
    except KeyboardInterrupt:
        click.echo("Stopped. The same command goes on from here.", err=True)
        sys.exit(_INTERRUPTED)
    except (HarnessError, ImportError, OSError) as error:
        click.echo(reports.inert(f"Error: {error}"), err=True)
        sys.exit(_REFUSED)
    except Exception:
        traceback.print_exc()
        sys.exit(_REFUSED)
    sys.exit(_ERRORS if report.count("error") else _FAILED if report.count("fail") else 0)


def _check_outputs(journal: str, paths: list[Path]) -> None:
    if len({os.path.realpath(each) for each in (Path(journal), *paths)}) <= len(paths):
        raise HarnessError("FILE, --json and --junit must be different files")
    for path in paths:
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise HarnessError(f"{path} can't be written: make its folder first")


def _load(module: str) -> Suite:
    found = load_object(target := module if ":" in module else f"{module}:suite")
    if not isinstance(found, Suite):
        raise DefinitionError(f"{target} is a {type(found).__name__}, not a Suite")
    return found


def _show(report: Report) -> None:
    for cell in report.cells:
        if cell.verdict != "pass":
            click.echo("\n" + reports.explanation(cell))
    click.echo()
    Console().print(reports.table(report))
    passed, failed, errors = report.count("pass"), report.count("fail"), report.count("error")
    click.echo(f"\n{passed} passed, {failed} failed, {errors} with infrastructure errors")
