"""Holds a trace to its case."""

import inspect
import json
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from harness import BadValue
from harness.agent import Budget, ModelError
from harness_ext.evals.cases import Candidate, Case, Command, Expected, plain
from harness_ext.evals.results import Called, Check, Spending, Trace
from harness_ext.evals.suite import Suite

# The model was told, and can mend these. A blocked call isn't one: it was meant to have its effect.
_MALFORMED = ("invalid_arguments", "unknown_tool")
_NEVER_RAN = ("blocked", "abandoned")


def text_of(answer: Any) -> str:
    """An answer as text, which is JSON if the answer has a type."""
    return answer if isinstance(answer, str) else json.dumps(plain(answer), ensure_ascii=False)


def budget_left(budget: Budget, spent: Spending) -> dict[str, int]:
    """What each cap has left, in tokens or nanodollars. It is negative once the cap is exceeded."""
    left = {} if budget.tokens is None else {"tokens": budget.tokens - spent.tokens}
    if budget.usd is not None:
        left["cost"] = round(budget.usd * 10**9) - (spent.nanodollars or 0)
    return left


async def score(
    suite: Suite, case: Case, candidate: Candidate, trace: Trace
) -> tuple[list[Check], list[Called]]:
    """The checks, and the calls that were scored."""
    calls = [_typed(suite, candidate, call) for call in trace.calls if call.error not in _MALFORMED]
    met = _match(case.calls, calls)
    spare = [
        number
        for number, call in enumerate(calls)
        if number not in met and call.name not in case.allow
        if not _read_only(suite, candidate, call.name)
    ]
    checks = [*_on_the_run(candidate.budget, trace)]
    for number, (name, arguments) in enumerate(case.calls):
        near = [_shown(call) for call in trace.calls if call.name == name]
        detail = f"the calls were {', '.join(near)}" if near else "it was not called"
        label = _shown(Called(name, arguments)) if arguments else name
        checks.append(_check(f"calls {label}", number in met.values(), detail))
    unexpected = ", ".join(_shown(calls[number]) for number in spare)
    checks.append(_check("no unexpected effect", not spare, f"it called {unexpected}"))
    text = text_of(trace.answer) if trace.answers else ""
    detail = f"the answer was: {text}" if trace.answers else "there was no answer"
    for wanted in case.text:
        found = wanted.search(text) if isinstance(wanted, re.Pattern) else wanted in text
        checks.append(_check(f"text {getattr(wanted, 'pattern', wanted)!r}", bool(found), detail))
    checks += [await _custom(check, number, trace) for number, check in enumerate(case.checks, 1)]
    return checks, [calls[number] for number in sorted([*met, *spare])]


def _check(name: str, passed: bool, detail: str) -> Check:
    return Check(name, passed, "" if passed else detail)


def _on_the_run(budget: Budget, trace: Trace) -> Iterator[Check]:
    left, why = budget_left(budget, trace.spent), f"{trace.stop}: {trace.stop_message}"
    for_budget = trace.stop in ("budget_reached", "budget_exceeded")
    yield _check("budget stop", not for_budget, why)
    if "tokens" in left:
        yield _check("tokens", left["tokens"] >= 0, f"{trace.spent.tokens:,} of {budget.tokens:,}")
    if "cost" in left:
        yield _check("cost", left["cost"] >= 0, f"${trace.spent.usd} of ${budget.usd}")
    if not for_budget:
        yield _check("answered", trace.stop is None, why)
    for step in trace.steps_missed:
        yield Check(step, False, "the turn ended before that moment came")


def _read_only(suite: Suite, candidate: Candidate, name: str) -> bool:
    if isinstance(candidate.subject, Command):
        return name in candidate.subject.read_only
    # Delegating has no effect of its own, and the subagent's calls are scored.
    declared = getattr(suite.definitions.get(name), "read_only", False)
    return declared or suite.delegate_of(name) is not None


def _typed(suite: Suite, candidate: Candidate, call: Called) -> Called:
    """With the arguments that the tool saw: "3" as 3, and defaults filled in."""
    tool = suite.definitions.get(call.name)
    if tool and tool.kind == "tool" and not isinstance(candidate.subject, Command):
        with suppress(BadValue):
            seen = plain(tool.input.convert(call.arguments, strict=False))
            return Called(call.name, seen, call.error)
    return call


def _match(expected: list[Expected], calls: list[Called]) -> dict[int, int]:
    """Pair as many calls as can be with one expectation each, both by position."""
    met: dict[int, int] = {}

    def place(wanted: int, tried: set[int]) -> bool:
        name, arguments = expected[wanted]
        fitting = [
            number
            for number, call in enumerate(calls)
            if call.name == name and call.error not in _NEVER_RAN
            if arguments.items() <= call.arguments.items()
        ]
        # A loose expectation gives way if it holds the only call that an exact one fits.
        for number in sorted(fitting, key=met.__contains__):
            if number not in tried:
                tried.add(number)
                if number not in met or place(met[number], tried):
                    met[number] = wanted
                    return True
        return False

    for wanted in range(len(expected)):
        place(wanted, set())
    return met


def _shown(call: Called) -> str:
    pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call.arguments.items())
    return f"{call.name}({', '.join(pairs)})" + (f" [{call.error}]" if call.error else "")


async def _custom(check: Callable[[Trace], object], number: int, trace: Trace) -> Check:
    name = getattr(check, "__name__", "")
    name = name if name.isidentifier() else f"check {number}"
    try:
        if inspect.isawaitable(result := check(trace)):
            result = await result
    except (ConnectionError, TimeoutError, ModelError):
        raise  # A judge that can't be reached says nothing about the candidate.
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[-1].line
        return Check(name, False, f"{type(error).__name__}: {str(error) or line}")
    return _check(name, result is None or bool(result), f"it returned {result!r}")
