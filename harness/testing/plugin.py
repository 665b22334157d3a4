"""The pytest plugin: the fixture `harness_sim`, the choice of loop, and the count of points."""

import asyncio
import functools
import importlib.util
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import pytest

from harness import HarnessError, testing
from harness.testing import settings

_SETTING = "harness_event_loop"
_POINTS = "harness_crash_points"
_OWN_RUNNER = pytest.StashKey[asyncio.Runner]()


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the one setting."""
    parser.addini(_SETTING, "the event loop of harness.testing: trio or asyncio", default="trio")


def pytest_configure(config: pytest.Config) -> None:
    """Apply the setting."""
    config.add_cleanup(functools.partial(setattr, settings, "event_loop", settings.event_loop))
    try:
        settings.event_loop = settings.chosen(config.getini(_SETTING), f"`{_SETTING}`")
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> None:
    """Give a sweep under anyio's plugin a backend, as that does for each `async def`."""
    if not (inspect.isfunction(obj) and getattr(obj, "sweeps_on_any_loop", False)):
        return
    marks = [*collector.iter_markers(), *getattr(obj, "pytestmark", ())]
    if any(mark.name == "anyio" for mark in marks):
        pytest.mark.usefixtures("anyio_backend")(obj)


def pytest_itemcollected(item: pytest.Item) -> None:
    """See that something runs each test that uses `harness_sim`."""
    if not (isinstance(item, pytest.Function) and "harness_sim" in item.fixturenames):
        return
    test = item.obj
    claimed = "anyio_backend" in item.fixturenames or item.get_closest_marker("asyncio")
    if claimed or not inspect.iscoroutinefunction(test):
        return
    if settings.event_loop == "trio" or item.get_closest_marker("trio"):
        run = functools.partial(testing.run_virtual, event_loop="trio")
        item.add_marker(pytest.mark.trio(run=run), append=False)
    else:
        runner = item.stash[_OWN_RUNNER] = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        item.obj = functools.wraps(test)(lambda **fixtures: runner.run(test(**fixtures)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """Let a test that is marked for a loop sweep on that one, and note how many points it tried."""
    usual, settings.points_tried = settings.event_loop, 0
    if backend := getattr(item, "funcargs", {}).get("anyio_backend"):
        settings.event_loop = backend[0] if isinstance(backend, tuple) else backend
    elif item.get_closest_marker("asyncio"):
        settings.event_loop = "asyncio"
    try:
        return (yield)
    finally:
        settings.event_loop = usual
        if settings.points_tried:
            item.user_properties.append((_POINTS, settings.points_tried))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Report the points that were tried: in all and, with `-v`, by test."""
    points = {
        report.nodeid: count
        for outcome in ("passed", "failed")
        for report in terminalreporter.stats.get(outcome, ())
        if (count := dict(getattr(report, "user_properties", ())).get(_POINTS))
    }
    if points:
        tests = f"{len(points)} test{'s' * (len(points) > 1)}"
        terminalreporter.write_line(f"every_crash tried {sum(points.values())} points in {tests}")
    for test, count in points.items() if terminalreporter.verbosity > 0 else ():
        terminalreporter.write_line(f"{count:7} {test}")


@pytest.fixture
def harness_sim(request: pytest.FixtureRequest) -> Any:
    """A `Simulation` on a new journal. The test runs in virtual time, in a seeded order."""
    # It must live in the test's own loop, which belongs to one plugin or another.
    if _OWN_RUNNER in request.node.stash:
        return request.getfixturevalue("_harness_sim_on_own_runner")
    if marker := request.node.get_closest_marker("asyncio"):
        scope = marker.kwargs.get("loop_scope") or request.config.getini(
            "asyncio_default_test_loop_scope"
        )
        return request.getfixturevalue(f"_harness_sim_on_{scope}_loop")
    return request.getfixturevalue("_harness_sim")


@asynccontextmanager
async def _simulate_in_a_task() -> AsyncIterator["testing.Simulation"]:
    """`simulate` for asyncio's fixtures, which can be set up in one task and ended in another."""
    made: asyncio.Future[testing.Simulation] = asyncio.Future()
    over = asyncio.Event()

    async def hold() -> None:
        async with testing.simulate() as simulation:
            made.set_result(simulation)
            await over.wait()

    holder = asyncio.create_task(hold())
    either: list[asyncio.Future[Any]] = [made, holder]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    try:
        yield made.result()
    finally:
        over.set()
        await holder


async def _simulation() -> AsyncGenerator["testing.Simulation"]:
    on_asyncio = asyncio._get_running_loop() is not None
    async with _simulate_in_a_task() if on_asyncio else testing.simulate() as simulation:
        yield simulation


_harness_sim = pytest.fixture(_simulation, name="_harness_sim")


@pytest.fixture
def _harness_sim_on_own_runner(request: pytest.FixtureRequest) -> Iterator["testing.Simulation"]:
    async def step() -> Any:
        return await anext(steps, None)

    with request.node.stash[_OWN_RUNNER] as runner:
        steps = _simulation()
        yield runner.run(step())
        runner.run(step())


def _add_fixture_for_pytest_asyncio(scope: Any) -> None:
    import pytest_asyncio

    # A function for each, since pytest-asyncio keeps the scope on it.
    async def simulation() -> AsyncIterator["testing.Simulation"]:
        async with _simulate_in_a_task() as made:
            yield made

    name = f"_harness_sim_on_{scope}_loop"
    globals()[name] = pytest_asyncio.fixture(simulation, name=name, loop_scope=scope)


if importlib.util.find_spec("pytest_asyncio"):
    for _scope in ("function", "class", "module", "package", "session"):
        _add_fixture_for_pytest_asyncio(_scope)
