"""One attempt at a cell: set up, play, score, shut down, and class what came of it."""

import os
import re
import time
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from harness import Context
from harness.extend import redact, storable
from harness_ext.evals.agents import CONVERSATION, AgentPlayer
from harness_ext.evals.cases import Candidate, Case, Command
from harness_ext.evals.outsiders import CommandPlayer
from harness_ext.evals.results import Called, Cell, Check, Outage, Trace
from harness_ext.evals.scoring import score, text_of
from harness_ext.evals.suite import Suite
from harness_ext.process import Redactor, looks_secret

_SHUTDOWN_SECONDS = 60
_TEXT_CHARS_MAX = 4000


async def attempt(
    ctx: Context, suite: Suite, case: Case, candidate: Candidate, repetition: int, journal: Path
) -> Cell:
    """It raises nothing but cancellation, so that no error is stored before it is redacted."""
    cell = Cell(case=case.name, candidate=candidate.name, repetition=repetition, verdict="error")
    # The key keeps it from finding what an earlier journal of the same name left behind.
    words = re.sub(r"[^A-Za-z0-9]+", "-", f"{case.name[:30]}-{candidate.name[:30]}").strip("-")
    trace = Trace(Path(f"{journal}.cells", f"{words}-{ctx.idempotency_key[:13]}").absolute())
    began, stage = time.monotonic(), "setting up"
    held: BaseException | None = None
    troubles: list[str] = []
    with anyio.CancelScope() as scope:
        try:
            trace.folder.mkdir(mode=0o700, parents=True)
            async with candidate.setup(case) as trace.deps:
                try:
                    await _play_and_score(ctx, suite, case, candidate, trace, cell)
                except BaseException as error:
                    # Thrown into `setup`, it would skip a shutdown that has no `finally`.
                    held = error
                stage = "shutting down"
                scope.shield, scope.deadline = True, anyio.current_time() + _SHUTDOWN_SECONDS
        except Exception as error:
            troubles.append(f"{stage} failed: {_described(error)}")
    if scope.cancelled_caught:
        troubles.append(f"shutting down took more than {_SHUTDOWN_SECONDS} s")
    if held is not None:
        if not isinstance(held, Exception):
            raise held
        troubles.insert(0, _described(held))
    failed = [f"{check.name}: {check.detail}" for check in cell.checks if not check.passed]
    # A failure stands even if the shutdown fails too: a retry would be a second chance.
    cell.verdict = "error" if held or (troubles and not failed) else "fail" if failed else "pass"
    cell.message = "\n".join(troubles + failed if held else failed + troubles)
    cell.spent, cell.seconds = trace.spent, round(time.monotonic() - began, 3)
    cell.inspect = [str(journal), ctx.id]
    if trace.journal:
        cell.inspect = [f"{journal}.cells/{trace.folder.name}/{trace.journal.name}", CONVERSATION]
    return _redacted(cell, candidate)


async def _play_and_score(
    ctx: Context, suite: Suite, case: Case, candidate: Candidate, trace: Trace, cell: Cell
) -> None:
    if isinstance(candidate.subject, Command):
        await CommandPlayer(ctx, case, candidate, trace).play()
    else:
        suite = await AgentPlayer(ctx, suite, case, candidate, trace).play()
    cell.answers = [text_of(answer) for answer in trace.answers]
    cell.checks, cell.calls = await score(suite, case, candidate, trace)
    if trace.usage_missing and not case.allow_missing_usage:
        raise Outage(
            "usage wasn't reported, so the budget can't be vouched for: have it reported, or give "
            "the case `allow_missing_usage=True`"
        )


def _described(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(_described, error.exceptions))
    return str(error) if isinstance(error, Outage) else f"{type(error).__name__}: {error}"


def _redacted(cell: Cell, candidate: Candidate) -> Cell:
    variables = [*os.environ.items(), *getattr(candidate.subject, "env", {}).items()]
    redactor = Redactor(v for k, v in variables if k in candidate.credentials or looks_secret(k, v))

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(name): clean(each) for name, each in value.items()}
        if isinstance(value, list):
            return [clean(each) for each in value]
        if not isinstance(value, str):
            return value
        text = storable(redact(redactor.redact(value)))  # Before the cut could halve a secret.
        return text if len(text) <= _TEXT_CHARS_MAX else text[:_TEXT_CHARS_MAX] + " [cut]"

    return replace(
        cell,
        message=clean(cell.message),
        answers=clean(cell.answers),
        checks=[Check(clean(each.name), each.passed, clean(each.detail)) for each in cell.checks],
        calls=[Called(clean(c.name), clean(c.arguments), clean(c.error)) for c in cell.calls],
    )
