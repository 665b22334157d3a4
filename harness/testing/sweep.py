"""Runs a test once for each moment at which its process could stop."""

import collections
import functools
import inspect
import os
import re
import shlex
import textwrap
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, cast, get_args

from harness import Extension, HarnessError, Outcome
from harness.define.policies import Duration, seconds_of
from harness.journal import Location, Record
from harness.rules.failures import describe
from harness.testing import report, settings, verdict
from harness.testing.blank import blank_journals
from harness.testing.life import Mode
from harness.testing.simulation import simulate
from harness.testing.trial import Setup, Trial

ONLY = "HARNESS_CRASH_AT"
Test = Callable[..., Awaitable[object]]
# A test that expects a failure would object to each of these in its place.
_OTHER_OUTCOMES = Outcome[Any]("completed"), Outcome[Any]("aborted", code="aborted")


def every_crash(
    *extensions: Extension,
    event_loop: settings.EventLoop | None = None,
    modes: Sequence[Mode] = ("crash", "close"),
    twice: bool = False,
    upgrade_to: Sequence[Extension] | None = None,
    may_fail: verdict.Failures = (),
    seed: int = 0,
    downtime: Duration = 0,
    real_time: bool = False,
    patience: float = 30,
    journal: Callable[[], Location] | None = None,
    **options: Any,
) -> Callable[[Test], Callable[..., None]]:
    """Run `async def test(trial)` with no stop, and then once for each moment and mode.

    With `twice`, each stop is also followed by a second at every later moment. Restarts use the
    extensions in `upgrade_to`, if there are any. `may_fail` lists the exception classes and codes
    with which work is meant to fail. `downtime` passes before each restart. `patience` is the real
    seconds that one process may live. `journal` gives each trial a new location in place of a
    temporary file. `options` go to `open_harness`.
    """
    if not _are_extensions(extensions):
        raise HarnessError("`every_crash` takes extensions: write `@every_crash(extension)`")
    if upgrade_to is not None and not _are_extensions(upgrade_to):
        raise HarnessError("`upgrade_to` takes a list of extensions: write `upgrade_to=[new]`")
    if not modes or not set(modes) <= set(get_args(Mode)):
        raise HarnessError(f"`modes` must be a list with some of {get_args(Mode)}, not {modes!r}")
    settings.chosen(event_loop)
    verdict.names_of(may_fail)
    pause = seconds_of(downtime, "`downtime`")
    setup = Setup(extensions, options, pause, patience, real_time, seed, event_loop, upgrade_to)

    def decorate(test: Test) -> Callable[..., None]:
        signature = inspect.signature(test)
        if not inspect.iscoroutinefunction(test) or "trial" not in signature.parameters:
            raise HarnessError(f"{test.__name__} must be an `async def` with a parameter `trial`")

        @functools.wraps(test)
        def sweep(*args: Any, **fixtures: Any) -> None:
            __tracebackhide__ = True
            bound = functools.partial(test, *args, **fixtures)
            with nullcontext(journal) if journal else blank_journals() as journals:
                tried = _Sweep(bound, setup, verdict.names_of(may_fail), journals).run(modes, twice)
            by_mode = ", ".join(f"{count} by {mode}" for mode, count in tried.items())
            print(f"every_crash tried {tried.total()} points in {test.__name__}: {by_mode}")

        # pytest supplies the other parameters, as fixtures.
        others = [each for each in signature.parameters.values() if each.name != "trial"]
        cast(Any, sweep).__signature__ = signature.replace(parameters=others)
        cast(Any, sweep).sweeps_on_any_loop = event_loop is None
        return sweep

    return decorate


def _are_extensions(values: object) -> bool:
    return isinstance(values, Sequence) and all(isinstance(each, Extension) for each in values)


class _Sweep:
    """All the trials of one test."""

    def __init__(
        self,
        test: Test,
        setup: Setup,
        may_fail: frozenset[str],
        journal: Callable[[], Location],
    ) -> None:
        self._test, self._setup, self._may_fail, self._journal = test, setup, may_fail, journal
        self._tried = collections.Counter[Mode]()
        self._insists: bool | None = None

    def run(self, modes: Sequence[Mode], twice: bool) -> collections.Counter[Mode]:
        """Run them, and give the number of points that were tried in each mode."""
        __tracebackhide__ = True
        if only := os.environ.get(ONLY):
            self._run_only(only)
            return self._tried
        if not self._judged(None, []).ran_work:
            raise HarnessError(
                "this test ran no work: call `trial.run` in it, or wait for work in `trial.drive`"
            )
        firsts = self._stop_at_each(modes, [])
        for mode, point in firsts if twice else ():
            self._stop_at_each([mode], [point])
        return self._tried

    def _run_only(self, only: str) -> None:
        __tracebackhide__ = True
        found = re.fullmatch(rf"({'|'.join(get_args(Mode))})((?::[1-9]\d*)+)", only)
        if found is None:
            raise HarnessError(
                f"{ONLY} must be like 'crash:7', as a failure gives it, not {only!r}"
            )
        points = [int(point) for point in found[2].split(":")[1:]]
        if len(self._judged(cast(Mode, found[1]), points).stops) < len(points):
            raise HarnessError(f"this test ends before it comes to {only}: unset {ONLY}")

    def _stop_at_each(self, modes: Sequence[Mode], earlier: list[int]) -> list[tuple[Mode, int]]:
        """Go on until a trial ends short of its point. With threads, the count varies by trial."""
        __tracebackhide__ = True
        reached: list[tuple[Mode, int]] = []
        next_points = dict.fromkeys(modes, max(earlier, default=0) + 1)
        while next_points:
            mode, point = min(next_points.items(), key=lambda pair: pair[1])
            trial = self._judged(mode, [*earlier, point])
            if len(trial.stops) > len(earlier):
                reached.append((mode, point))
                next_points[mode] += 2 if trial.covers_next_point else 1
            else:
                del next_points[mode]
        return reached

    def _judged(self, mode: Mode | None, points: Sequence[int]) -> Trial:
        """One trial, which also fails on what the test let pass and shouldn't have."""
        __tracebackhide__ = True
        trial = self._trial(mode, points)
        records = trial.records.values()
        suspect = verdict.mistakes(records, self._may_fail)
        if mode is None:
            restarted = len(trial.recoveries) > 1  # By the test itself, between its drives.
            allowed = self._may_fail | (verdict.FROM_RESTARTS if restarted else set())
            suspect += verdict.in_failed_roots(records, allowed)
        if suspect and self._insists_on_failure():
            asserted = verdict.in_failed_roots(records)
            suspect = [record for record in suspect if record not in asserted]
        error = verdict.unexpected(max(suspect, key=_depth)) if suspect else None
        if error := error or verdict.broken_cleanup(records, self._may_fail):
            error.add_note(self._report(trial, points, report.tree_of(records)))
            raise error
        return trial

    def _insists_on_failure(self) -> bool:
        """Whether the test catches a failure, or asserts one, in the run with no stop."""
        if self._insists is None:
            self._insists = all(map(self._objects_to, _OTHER_OUTCOMES))
        return self._insists

    def _objects_to(self, outcome: Outcome[Any]) -> bool:
        try:
            return self._trial(None, [], outcome).raised
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # pytest's own failures are no `Exception`.
            return True

    def _trial(
        self, mode: Mode | None, points: Sequence[int], pretend: Outcome[Any] | None = None
    ) -> Trial:
        __tracebackhide__ = True

        async def attempt() -> Trial:
            __tracebackhide__ = True
            async with simulate(self._journal()) as simulation:
                simulation.uses_disk = mode == "power"
                trial = Trial(simulation, self._setup, mode, points, pretend)
                try:
                    await self._test(trial=trial)
                except BaseException as error:
                    remedy = verdict.loop_remedy(describe(error))
                    if remedy and remedy not in str(error):
                        error.add_note(remedy)
                    with suppress(HarnessError):  # The test may have failed with no journal.
                        error.add_note(self._report(trial, points, simulation.tree()))
                    raise
                finally:
                    if mode is not None and len(trial.stops) == len(points):
                        self._tried[mode] += 1
                        settings.points_tried += 1
                verdict.check_loop(trial.records.values())
                return trial
            raise AssertionError("something cancelled this test half-way")

        return self._setup.run(attempt)

    @staticmethod
    def _report(trial: Trial, points: Sequence[int], tree: str) -> str:
        lines = [*trial.stops, "Stored at the end:", textwrap.indent(tree, "    ")]
        if not trial.stops:
            hint = " Does each trial reset its fakes?" if points else ""
            return "\n".join([f"\nThis failed with no crash at all.{hint}", *lines])
        point = ":".join(map(str, [trial.mode, *points]))
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
        command = f"{ONLY}={point}" + (f" pytest {shlex.quote(test)}" if test else "")
        return "\n".join(
            ["\nThe earliest point that fails:", *lines, f"To run it alone: {command}"]
        )


def _depth(record: Record) -> int:
    return record.id.count("/")
