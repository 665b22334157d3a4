"""A run: a durable tree of cells, each of which makes attempts until one counts."""

import functools
import itertools
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio
import msgspec

from harness import BadValue, Context, Extension, Handle, Harness, HarnessError
from harness_ext.evals import attempts
from harness_ext.evals.agents import opener
from harness_ext.evals.reports import explanation
from harness_ext.evals.results import Cell, Report, Spending
from harness_ext.evals.suite import Suite
from harness_ext.evals.survivors import stop_survivors
from harness_ext.process import supervise

# A cell that kills the process itself would otherwise keep the run from ever ending.
_INTERRUPTIONS_MAX = 5


class _Run:
    """The tools of a run, bound to the suite that this process has loaded."""

    def __init__(self, suite: Suite, journal: Path, on_cell: Callable[[Cell], object]) -> None:
        self._suite, self._journal, self._on_cell = suite, journal, on_cell
        self._cases = {each.name: each for each in suite.cases}
        self._candidates = {each.name: each for each in suite.candidates}
        self.cleared = anyio.Event()
        self.extension = ext = Extension("harness_ext.evals")
        ext.lifespan(supervise)
        self.run = ext.tool(name="eval_run", replay="safe")(self._run)
        self.cell = ext.tool(name="eval_cell", replay="safe")(self._cell)
        # Unsafe, so that a kill ends it and the next one begins afresh. Going on would put in a
        # restart that the case didn't ask for, and could blame the candidate for it.
        self.attempt = ext.tool(name="eval_attempt", limit=suite.concurrency)(self._attempt)

    async def _run(self, ctx: Context, digest: str) -> int:
        await self.cleared.wait()
        repetitions = range(1, self._suite.repetitions + 1)
        plan = [*itertools.product(self._cases, self._candidates, repetitions)]
        slots = anyio.Semaphore(self._suite.concurrency)

        async def follow(handle: Handle[Cell]) -> None:
            if (cell := (await handle.outcome()).value) is not None:
                try:
                    self._on_cell(cell)
                except Exception:  # A closed pipe must not end the run, and lose what it paid for.
                    logging.getLogger("harness.evals").exception("`on_cell` raised")
            slots.release()

        # Not `ctx.map`, whose outcomes come in order, so that one slow cell would hold up progress.
        async with anyio.create_task_group() as tasks:
            for place in plan:
                await slots.acquire()
                tasks.start_soon(follow, ctx.start(self.cell(*place)))
        return len(plan)

    async def _cell(self, ctx: Context, case: str, candidate: str, repetition: int) -> Cell:
        await self.cleared.wait()
        wasted, errors, interruptions, retry = Spending(), 0, 0, self._suite.retry
        while True:
            number = errors + interruptions + 1
            work = self.attempt(case, candidate, repetition)
            outcome = await ctx.start(work, key=f"attempt-{number}").outcome()
            cell = outcome.value or Cell(
                case=case,
                candidate=candidate,
                repetition=repetition,
                verdict="error",
                message=f"attempt {number} ended as {outcome.code}: {outcome.message}",
                spent=msgspec.convert(outcome.details or {}, Spending),
                inspect=[str(self._journal), outcome.id],
            )
            if outcome.code == "interrupted":
                interruptions += 1
            else:
                errors += 1
            spent_all = errors >= retry.attempts or interruptions >= _INTERRUPTIONS_MAX
            if cell.verdict != "error" or spent_all:
                return msgspec.structs.replace(cell, attempts=number, wasted=wasted)
            wasted += cell.spent
            if outcome.code != "interrupted":
                await ctx.sleep(retry.pause_seconds(errors), key=f"pause-{number}")

    async def _attempt(self, ctx: Context, case: str, candidate: str, repetition: int) -> Cell:
        await self.cleared.wait()
        pair = self._cases[case], self._candidates[candidate]
        return await attempts.attempt(ctx, self._suite, *pair, repetition, self._journal)


async def run_suite(
    suite: Suite,
    journal: str | os.PathLike[str],
    *,
    id: str | None = None,
    fresh: bool = False,
    on_cell: Callable[[Cell], object] = lambda cell: None,
) -> Report:
    """Finish the journal's unfinished run or, if it has none, make a new one.

    With `id`, a finished run gives its report again. `fresh` aborts an unfinished run, and
    `on_cell` is called with each cell that is finished. Transcripts go in `JOURNAL.cells`.
    """
    if "://" in os.fspath(journal):
        raise BadValue("an eval's journal must be a file, since its cells are kept beside it")
    if id is not None and not re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", id):
        raise BadValue(f"a run's id takes up to 100 letters, digits, `_`, `.` and `-`, not {id!r}")
    suite.check_machine()
    run = _Run(suite, path := Path(journal).expanduser(), on_cell)
    # The run's own code is never what crashes, and a cell counts its own interruptions.
    async with opener()(path, run.extension, paused=True, restart_limit=2**31) as h:
        await stop_survivors(Path(f"{path}.cells").absolute(), opener())
        id, stale = _choose(h, suite.digest(), id, fresh)
        await h.resume()
        for each in stale:
            await h.abort(each)
        run.cleared.set()
        count = await h.call(run.run(suite.digest()), id=id)
        handles = [await h.handle(f"{id}/{n}") for n in range(1, count + 1)]
        return Report(id, [await each.result() for each in handles])


def _choose(h: Harness, digest: str, id: str | None, fresh: bool) -> tuple[str, list[str]]:
    """The id of the run to finish, and the ids of those to abort."""
    if any(not record.name.startswith("eval_") for record in h.list(roots=True)):
        raise HarnessError("this journal holds other work than evals: use a file of their own")
    runs = h.list(name="eval_run", limit=2**31)
    unfinished = [run for run in runs if run.ended_ms is None and not run.stopping]
    found = None if id is None else h.record(id)
    if fresh and found:
        raise HarnessError(f"the run {id} exists, so it can't be fresh: give it another id")
    if unfinished and not fresh:
        if id is not None and found != unfinished[0]:
            raise HarnessError(f"{unfinished[0].id} is unfinished: finish it, or pass --fresh")
        found = unfinished[0]
    if found and msgspec.json.decode(found.input).get("digest") != digest:
        raise HarnessError(
            f"the run {found.id} was of other cases, candidates or repetitions: put those back, or "
            "pass --fresh to begin a new run"
        )
    free = (f"run-{n}" for n in itertools.count(len(runs) + 1) if not h.record(f"run-{n}"))
    if id is None:
        id = found.id if found else next(free)
    return id, [run.id for run in unfinished if fresh]


def as_test(suite: Suite) -> Any:
    """A pytest test for each case and candidate. Assign it to a name that starts with `test_`."""
    import pytest

    pairs = [(case, candidate) for case in suite.cases for candidate in suite.candidates]
    ids = [f"{case.name}-{candidate.name}" for case, candidate in pairs]

    @pytest.mark.parametrize("pair", pairs, ids=ids)
    def test(pair: Any, tmp_path: Path) -> None:
        only = suite.narrowed([pair[0].name], [pair[1].name])
        run = functools.partial(run_suite, only, tmp_path / "eval.db")
        report = anyio.run(run, backend=suite.event_loop)
        if wrong := [explanation(cell) for cell in report.cells if cell.verdict != "pass"]:
            pytest.fail("\n".join(wrong), pytrace=False)

    return test
