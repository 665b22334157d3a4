"""Runs a test once for each moment at which its process could stop."""

import functools
import inspect
import itertools
import os
import re
import shlex
import textwrap
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, cast, get_args

from harness import Extension, HarnessError
from harness.define.policies import Duration, seconds_of
from harness.journal import Location
from harness.testing.life import Mode
from harness.testing.simulation import simulate
from harness.testing.trial import Setup, Trial

ONLY = "HARNESS_CRASH_AT"
Test = Callable[..., Awaitable[object]]
RunTrial = Callable[[Mode | None, Sequence[int]], Trial]


def every_crash(
    *extensions: Extension,
    modes: Sequence[Mode] = ("crash", "close"),
    twice: bool = False,
    seed: int = 0,
    downtime: Duration = 0,
    real_time: bool = False,
    patience: float = 30,
    journal: Callable[[], Location] | None = None,
    **options: Any,
) -> Callable[[Test], Callable[..., None]]:
    """Run `async def test(trial)` with no stop, and then once for each moment and mode.

    With `twice`, each stop is also followed by a second at every later moment. `downtime` passes
    before each restart. `patience` is the real seconds that one process may live. `journal` gives
    each trial a new location in place of a temporary file. `options` go to `open_harness`.
    """
    if not all(isinstance(each, Extension) for each in extensions):
        raise HarnessError("`every_crash` takes extensions: write `@every_crash(extension)`")
    if not modes or not set(modes) <= set(get_args(Mode)):
        raise HarnessError(f"`modes` must be a list with some of {get_args(Mode)}, not {modes!r}")
    setup = Setup(
        extensions, options, seconds_of(downtime, "`downtime`"), patience, real_time, seed
    )

    def decorate(test: Test) -> Callable[..., None]:
        signature = inspect.signature(test)
        if not inspect.iscoroutinefunction(test) or "trial" not in signature.parameters:
            raise HarnessError(f"{test.__name__} must be an `async def` with a parameter `trial`")

        @functools.wraps(test)
        def sweep(*args: Any, **fixtures: Any) -> None:
            __tracebackhide__ = True

            async def attempt(mode: Mode | None, points: Sequence[int]) -> Trial:
                __tracebackhide__ = True
                async with simulate(journal() if journal else None) as simulation:
                    trial = Trial(simulation, setup, mode, points)
                    try:
                        await test(*args, trial=trial, **fixtures)
                    except BaseException as error:
                        with suppress(HarnessError):  # The test may have failed with no journal.
                            error.add_note(_report(trial, points, simulation.tree()))
                        raise
                return trial

            def run(mode: Mode | None, points: Sequence[int]) -> Trial:
                __tracebackhide__ = True
                return setup.run(functools.partial(attempt, mode, points))

            _sweep(run, modes, twice)

        # pytest supplies the other parameters, as fixtures.
        others = [each for each in signature.parameters.values() if each.name != "trial"]
        cast(Any, sweep).__signature__ = signature.replace(parameters=others)
        return sweep

    return decorate


def _sweep(run: RunTrial, modes: Sequence[Mode], twice: bool) -> None:
    __tracebackhide__ = True
    if only := os.environ.get(ONLY):
        found = re.fullmatch(rf"({'|'.join(get_args(Mode))})((?::[1-9]\d*)+)", only)
        if found is None:
            raise HarnessError(
                f"{ONLY} must be like 'crash:7', as a failure gives it, not {only!r}"
            )
        points = [int(point) for point in found[2].split(":")[1:]]
        if len(run(cast(Mode, found[1]), points).stops) < len(points):
            raise HarnessError(f"this test ends before it comes to {only}: unset {ONLY}")
        return
    if not run(None, []).moments:
        raise HarnessError("this test ran no work: call `trial.run` or `trial.drive` in it")
    firsts = _stop_at_each(run, modes, [])
    for mode, point in firsts if twice else ():
        _stop_at_each(run, [mode], [point])


def _stop_at_each(
    run: RunTrial, modes: Sequence[Mode], earlier: list[int]
) -> list[tuple[Mode, int]]:
    """Go on until a trial ends short of its point. With threads, the count varies by trial."""
    __tracebackhide__ = True
    reached: list[tuple[Mode, int]] = []
    for point in itertools.count(max(earlier, default=0) + 1):
        modes = [mode for mode in modes if len(run(mode, [*earlier, point]).stops) > len(earlier)]
        if not modes:
            break
        reached += [(mode, point) for mode in modes]
    return reached


def _report(trial: Trial, points: Sequence[int], tree: str) -> str:
    lines = [*trial.stops, "Stored at the end:", textwrap.indent(tree, "    ")]
    if not trial.stops:
        hint = " Does each trial reset its fakes?" if points else ""
        return "\n".join([f"\nThis failed with no crash at all.{hint}", *lines])
    point = ":".join(map(str, [trial.mode, *points]))
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    command = f"{ONLY}={point}" + (f" pytest {shlex.quote(test)}" if test else "")
    return "\n".join(["\nThe earliest point that fails:", *lines, f"To run it alone: {command}"])
