"""Takes an outside command through a case: one process for each turn, and after each restart."""

import json
import math
from collections import deque
from decimal import Decimal
from typing import Annotated, Any, cast

import anyio
import msgspec
from msgspec import Struct

from harness import Context
from harness_ext.evals.cases import REPLY, Candidate, Case, Command, Restart, Steer
from harness_ext.evals.results import Called, Outage, Spending, Trace
from harness_ext.evals.scoring import budget_left
from harness_ext.process import ProcessEvent, stream_process

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**48)]


class _Call(Struct, tag="call"):
    name: str
    arguments: dict[str, Any] = {}
    error: str | None = None


class _Usage(Struct, tag="usage"):
    input_tokens: _Count
    output_tokens: _Count
    usd: Annotated[float, msgspec.Meta(ge=0, le=10**6)] | None = None
    request: str | int | None = None


class _Answer(Struct, tag="answer"):
    text: str


class _Error(Struct, tag="error"):
    message: str


_Line = _Call | _Usage | _Answer | _Error
_KINDS = ("call", "usage", "answer", "error")


class CommandPlayer:
    """One attempt. It fills in `trace`, and keeps the spend so far as the details of `ctx`."""

    def __init__(self, ctx: Context, case: Case, candidate: Candidate, trace: Trace) -> None:
        self._ctx, self._case, self._candidate, self._trace = ctx, case, candidate, trace
        self._command = cast("Command", candidate.subject)
        self._requests: dict[object, Spending] = {}
        self._due: deque[Steer | Restart] = deque()
        self._trouble: str | None = None
        self._process = anyio.CancelScope()
        self._reported = False
        self._turn = 0

    async def play(self) -> None:
        """Go through the steps, until the command stops or time runs out."""
        trace = self._trace
        with anyio.move_on_after(self._case.timeout) as timer:
            for turn in self._case.turns:
                self._turn += 1
                self._due, self._reported, resumed = deque(turn.interruptions), False, False
                self._check_budget()
                while not trace.stop and len(trace.answers) < self._turn:
                    await self._run(turn.prompt, resumed)
                    resumed = True
                if trace.stop:
                    return
                trace.usage_missing |= not self._reported
                trace.steps_missed += map(repr, self._due)
        if timer.cancelled_caught and not trace.stop:
            trace.stop, trace.stop_message = "timeout", f"it took over {self._case.timeout:g} s"

    async def _run(self, prompt: str, resumed: bool) -> None:
        trace, left = self._trace, budget_left(self._candidate.budget, self._trace.spent)
        steers = [step for step in self._due if isinstance(step, Steer)]
        request = {
            "prompt": prompt,
            "metadata": self._case.metadata,
            "turn": self._turn,
            "resumed": resumed,
            "steer": [{"text": step.text, "during": step.during} for step in steers],
            "tokens_left": left.get("tokens"),
            "usd_left": left["cost"] / 10**9 if "cost" in left else None,
        }
        self._ctx.output("> " + (line := json.dumps(request) + "\n"))
        places = {"HARNESS_EVAL_DIR": trace.folder, "HARNESS_EVAL_TRACE": trace.folder / "trace"}
        with anyio.CancelScope() as self._process:
            summary = await stream_process(
                self._ctx,
                self._command.argv,
                stdin=line,
                env=self._command.env | {name: str(path) for name, path in places.items()},
                grant=self._candidate.credentials,
                json_lines=True,
                on_meaningful=self._hear,
                timeout=self._case.timeout * 2,
            )
        if self._trouble is not None:
            raise Outage(self._trouble)
        if self._process.cancel_called:
            return
        if summary.status != "success" or len(trace.answers) < self._turn:
            answered = "after its" if len(trace.answers) == self._turn else "with no"
            why = f"it exited with status {summary.exit_code} {answered} answer. {summary.stderr}"
            trace.stop, trace.stop_message = "exit", why.strip()

    async def _hear(self, event: ProcessEvent) -> None:
        trace, value = self._trace, event.value
        if not isinstance(value, dict) or value.get("type") not in _KINDS:
            return
        try:
            line = msgspec.convert(value, _Line)
        except msgspec.ValidationError as error:
            line = _Error(f"its {value['type']} line breaks the protocol: {error}")
        # How much more of its output is read after a stop is a matter of luck.
        if self._process.cancel_called:
            return
        match line:
            case _Call():
                trace.calls.append(Called(line.name, line.arguments, line.error))
                self._reach(line.name)
            case _Answer():
                trace.answers[self._turn - 1 :] = [line.text]
            case _Error():
                self._trouble = line.message
                self._process.cancel()
            case _Usage():
                self._count(line)
                self._check_budget()
                self._reach(REPLY)
                await self._ctx.details(trace.spent)

    def _count(self, line: _Usage) -> None:
        cost = None if line.usd is None else math.ceil(Decimal(str(line.usd)) * 10**9)
        key = object() if line.request is None else (self._process, line.request)
        self._requests[key] = Spending(line.input_tokens + line.output_tokens, cost)
        self._trace.spent = sum(self._requests.values(), Spending())
        self._trace.usage_missing |= cost is None and self._candidate.budget.usd is not None
        self._reported = True

    def _check_budget(self) -> None:
        trace = self._trace
        left = min(budget_left(self._candidate.budget, trace.spent).values(), default=1)
        if left <= 0:
            trace.stop = "budget_exceeded" if left < 0 else "budget_reached"
            trace.stop_message = "the command was stopped"
            self._process.cancel()

    def _reach(self, moment: str) -> None:
        while self._due and self._due[0].during == moment:
            if isinstance(self._due.popleft(), Restart):
                del self._trace.answers[self._turn - 1 :]
                self._process.cancel()
                return
