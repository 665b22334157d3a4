"""Runs one tool or one phase, with stand-ins for what it calls."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from harness import BadValue, Call, Context, Extension, Outcome, Task, Tool
from harness.define.task import TaskDefinition, definition_of
from harness.define.tool import Work
from harness.testing import loops, verdict
from harness.testing.simulation import simulate


@attrs.frozen
class Ran:
    """What `run_alone` saw. `outcome` is None if the phase led to another, which `then` names."""

    outcome: Outcome[Any] | None
    then: str | None
    task: Any
    calls: list[Call[Any]]


async def run_alone(
    work: Work[Any],
    *given: Any,
    phase: str | None = None,
    fakes: Mapping[Any, Any] | None = None,
    deps: Any = None,
    metadata: Mapping[str, Any] | None = None,
    real_time: bool = False,
) -> Ran:
    """Run a call, or one phase of a task, on a real `Context` and a temporary journal.

    `given` is the signal or outcomes that `phase` takes. `fakes` maps each tool that the code calls
    to its result, to an exception, or to a function of its arguments. On asyncio, time is virtual
    unless `real_time` is set. On trio the test's own clock applies.
    """
    extension, calls, steps = Extension("alone"), list[Call[Any]](), list[tuple[str, Any]]()
    for tool, fake in (fakes or {}).items():
        extension.add(_stand_in(tool, fake, calls))
    if isinstance(work, Task):
        extension.add(_one_phase(definition_of(work), phase, given, steps))
    elif work.tool is not None:
        extension.add(work.tool)
    async with simulate(real_time=real_time or loops.running() == "trio") as simulation:
        h = await simulation.open(extension, deps=deps)
        handle = await h.start(work, id="alone", metadata=metadata)
        await simulation.until(lambda: steps or getattr(h.record(handle), "ended_ms", None))
        verdict.check_loop(h.journal.records())
        if not steps:
            return Ran(await handle.outcome(), None, None, calls)
        await h.idle()
        return Ran(None, *steps[0], calls)


def _stand_in(tool: Tool[..., Any], fake: Any, calls: list[Call[Any]]) -> Tool[..., Any]:
    async def invoke(ctx: Context, arguments: Any) -> Any:
        calls.append(call := tool.call_of(arguments))
        if isinstance(fake, BaseException):
            raise fake
        return fake(**call.args) if callable(fake) else fake

    changed = copy.copy(tool)
    plain = {"in_thread": False, "handler": None, "approval": False, "retry": None}
    vars(changed).update(invoke=invoke, settles=False, **plain)
    return changed


def _one_phase(
    definition: TaskDefinition, name: str | None, given: Any, steps: list[tuple[str, Any]]
) -> TaskDefinition:
    """The definition, changed to begin at this phase and to stop at the next."""
    if (name := name or definition.first) not in definition.phases:
        raise BadValue(f"{definition.name} has no phase {name!r}")
    chosen: Callable[..., Any] = definition.phases[name].fn

    async def only(task: Any, ctx: Context) -> Any:
        step = await chosen(task, ctx, *given)
        if then := getattr(step, "phase", None) or getattr(step, "then", None):
            definition.phase_name(then, type(step).__name__)
            steps.append((then.__name__, definition.input.pack(task, 2**62)[1]))
            await ctx.ask(bool, "The test has ended.", key="parked")
        return step

    changed = copy.copy(definition)
    first = attrs.evolve(definition.phases[name], fn=only, receives=False)
    changed.first, changed.phases = name, definition.phases | {name: first}
    return changed
