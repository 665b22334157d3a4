"""What a candidate did, and what was made of it."""

from pathlib import Path
from typing import Any, Literal

import attrs
from msgspec import Struct

Verdict = Literal["pass", "fail", "error"]


class Called(Struct, frozen=True):
    """A call that the candidate or its subagent made. `error` is a `Failed.code`."""

    name: str
    arguments: dict[str, Any] = {}
    error: str | None = None


class Spending(Struct, frozen=True):
    """Tokens, and their cost, which is None if some of them had no price."""

    tokens: int = 0
    nanodollars: int | None = 0

    @property
    def usd(self) -> float | None:
        """The cost in dollars."""
        return None if self.nanodollars is None else self.nanodollars / 10**9

    def __add__(self, other: "Spending") -> "Spending":
        if self.nanodollars is None or other.nanodollars is None:
            return Spending(self.tokens + other.tokens, None)
        return Spending(self.tokens + other.tokens, self.nanodollars + other.nanodollars)


@attrs.define
class Trace:
    """One attempt at a case, as a check sees it.

    `answers` has one for each prompt that was answered. `stop` is why the candidate went no
    further, and `deps` is what its `setup` gave. `journal` is None for a command.
    """

    folder: Path
    deps: Any = None
    journal: Path | None = None
    calls: list[Called] = attrs.field(factory=list)
    answers: list[Any] = attrs.field(factory=list)
    spent: Spending = attrs.field(factory=Spending)
    stop: str | None = None
    stop_message: str = ""
    usage_missing: bool = False
    steps_missed: list[str] = attrs.field(factory=list)

    @property
    def answer(self) -> Any:
        """The last answer, or None."""
        return self.answers[-1] if self.answers else None


class Check(Struct, frozen=True):
    """One thing that was checked. `detail` says what was wrong."""

    name: str
    passed: bool
    detail: str = ""


class Cell(Struct, kw_only=True):
    """One repetition of one case by one candidate, as its last attempt went.

    `calls` are those that were scored. `wasted` is what earlier attempts spent. `inspect` has the
    arguments of `harness inspect` that show the transcript.
    """

    case: str
    candidate: str
    repetition: int
    verdict: Verdict
    message: str = ""
    checks: list[Check] = []
    calls: list[Called] = []
    answers: list[str] = []
    spent: Spending = Spending()
    wasted: Spending = Spending()
    seconds: float = 0
    attempts: int = 1
    inspect: list[str] = []


class Report(Struct, frozen=True):
    """A finished run, with its cells in the suite's order."""

    id: str
    cells: list[Cell]

    def count(self, verdict: Verdict) -> int:
        """How many cells are of one class."""
        return sum(cell.verdict == verdict for cell in self.cells)


class Outage(Exception):
    """Something other than the candidate went wrong."""
