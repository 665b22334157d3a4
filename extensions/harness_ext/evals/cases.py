"""What an author writes: cases, and the candidates that attempt them."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import PurePath
from typing import Any, NamedTuple

import attrs
import msgspec

from harness import Call, DefinitionError, Question, Task
from harness.agent import Agent, Budget
from harness.extend import Duration, seconds_of
from harness_ext.evals.results import Trace

REPLY = "the reply"
"""For `during`: the model has sent a reply, which isn't stored yet. No tool has this name."""

_BUDGET = Budget(tokens=200_000)


def name_of(tool: Any) -> str:
    """The name of a tool, a task class or an agent."""
    name = tool if isinstance(tool, str) else getattr(tool, "__definition__", tool)
    name = name if isinstance(name, str) else getattr(name, "name", None)
    if not isinstance(name, str) or isinstance(tool, Task):
        raise DefinitionError(f"expected a tool, a task class, an agent or a name, not {tool!r}")
    return name


def _optional_name(tool: Any) -> str | None:
    return None if tool is None else name_of(tool)


def listed(values: Any, option: str) -> tuple[Any, ...]:
    """The items of an option that takes a list, which one string would quietly pass for."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise DefinitionError(f"`{option}` takes a list: write [{values!r}]")
    return tuple(values)


def plain(value: Any) -> Any:
    """A value as JSON would give it back."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_builtin))


def _builtin(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if not isinstance(value, PurePath | str):
        raise DefinitionError(f"a case can't compare {value!r}: use plain data, or a check")
    return str(value)


def _label(name: object, kind: str) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise DefinitionError(f"the name of a {kind} must be one line of text, not {name!r}")
    return name


@attrs.frozen
class Steer:
    """Input that joins the turn of the prompt before it, while a tool's call or `REPLY` is open."""

    text: str
    during: str = attrs.field(converter=name_of, kw_only=True)


@attrs.frozen
class Restart:
    """A restart between turns or, with `during`, after a tool's body and before its result."""

    during: str | None = attrs.field(default=None, converter=_optional_name, kw_only=True)


class Turn(NamedTuple):
    """A prompt, what interrupts its answer, and whether a restart comes before it."""

    prompt: str
    interruptions: list[Steer | Restart]
    restart_first: bool


class Expected(NamedTuple):
    """A call that a case expects, with the arguments that matter."""

    name: str
    arguments: dict[str, Any]


class Case:
    """Steps, and what must come of them. A step is a prompt, a `Steer` or a `Restart`.

    Each of `calls` must be made, and no other call that has an effect, except to the tools in
    `allow`. `text` must be in the last answer. `answer` replies to questions and approvals.
    `metadata` goes with every prompt and `Steer`.
    """

    def __init__(
        self,
        name: str,
        *steps: str | Steer | Restart,
        calls: Iterable[Any] = (),
        allow: Iterable[Any] = (),
        text: str | re.Pattern[str] | Iterable[str | re.Pattern[str]] = (),
        checks: Iterable[Callable[[Trace], object]] = (),
        answer: Callable[[Question], Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        allow_missing_usage: bool = False,
        timeout: Duration = 600,
    ) -> None:
        self.name = _label(name, "case")
        self.turns = self._turns_of(steps)
        self.calls = [
            Expected(name_of(each), plain(dict(each.args)) if isinstance(each, Call) else {})
            for each in listed(calls, "calls")
        ]
        self.allow = [name_of(each) for each in listed(allow, "allow")]
        self.text = listed([text] if isinstance(text, str | re.Pattern) else text, "text")
        self.checks = listed(checks, "checks")
        self.answer, self.allow_missing_usage = answer, allow_missing_usage
        self.timeout = seconds_of(timeout, f"`timeout` of {self!r}")
        if not all(isinstance(each, str | re.Pattern) for each in self.text):
            raise DefinitionError(f"`text` of {self!r} takes text or compiled patterns")
        if not all(map(callable, self.checks)) or not (answer is None or callable(answer)):
            raise DefinitionError(f"`checks` and `answer` of {self!r} take functions")
        if not isinstance(metadata, Mapping | None):
            raise DefinitionError(f"`metadata` of {self!r} takes a dict, not {metadata!r}")
        self.metadata: dict[str, Any] = plain(dict(metadata or {}))
        if not self.timeout:
            raise DefinitionError(f"`timeout` of {self!r} must be above zero")

    def _turns_of(self, steps: Sequence[object]) -> list[Turn]:
        turns: list[Turn] = []
        restart = False
        for step in steps:
            if isinstance(step, str) and step.strip():
                turns.append(Turn(step, [], restart))
                restart = False
            elif not isinstance(step, Steer | Restart) or not getattr(step, "text", "-").strip():
                raise DefinitionError(
                    f"{self!r} has the step {step!r}: use a prompt, Steer or Restart, none blank"
                )
            elif not turns or restart:
                raise DefinitionError(f"{self!r} needs a prompt before {step!r}")
            elif step.during is None:
                restart = True
            else:
                turns[-1].interruptions.append(step)
        if not turns or restart:
            raise DefinitionError(f"{self!r} needs a prompt, after its name and any `Restart()`")
        return turns

    @property
    def moments(self) -> set[str]:
        """The tools during which it steers or restarts."""
        return {step.during or REPLY for t in self.turns for step in t.interruptions} - {REPLY}

    def __repr__(self) -> str:
        return f"the case {self.name!r}"


class Command:
    """A program that speaks JSON lines. It has `tools` with effects, and `read_only` ones."""

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        tools: Iterable[str] = (),
        read_only: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.argv = [os.fspath(each) for each in listed(argv, "argv")]
        if not self.argv:
            raise DefinitionError("`argv` is a list of a command and its arguments")
        self.read_only = {name_of(each) for each in listed(read_only, "read_only")}
        self.tools = {name_of(each) for each in listed(tools, "tools")} | self.read_only
        self.env = dict(env or {})


class Candidate:
    """An agent or a command, under a name. `budget` is for each attempt at a case.

    `credentials` names the variables that it needs. `setup(case)` is an async context manager
    around each attempt, whose value becomes `ctx.deps` and `trace.deps`.
    """

    def __init__(
        self,
        name: str,
        subject: Agent[Any] | Command,
        *,
        budget: Budget | None = None,
        credentials: Iterable[str] = (),
        setup: Callable[[Case], AbstractAsyncContextManager[Any]] = lambda case: nullcontext(),
    ) -> None:
        self.name, self.subject, self.setup = _label(name, "candidate"), subject, setup
        if not isinstance(subject, Agent | Command):
            raise DefinitionError(f"{self!r} must be an Agent or a Command, not {subject!r}")
        self.budget: Budget = budget or getattr(subject, "budget", None) or _BUDGET
        if not isinstance(self.budget, Budget):
            raise DefinitionError(f"`budget` of {self!r} must be a `Budget(usd=, tokens=)`")
        self.credentials = listed(credentials, "credentials")

    def __repr__(self) -> str:
        return f"the candidate {self.name!r}"
