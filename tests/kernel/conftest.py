"""Fixtures for stories that span several runs on one journal.

Each async test in this folder runs on trio and on asyncio, unless it has the mark `only_on(loop)`.
Another store runs these stories by importing the fixtures, and giving its own `location`.
"""

import asyncio
import inspect
import threading
from contextlib import asynccontextmanager
from functools import partial, wraps

import anyio
import pytest

import harness
from harness import Extension, JournalError, aio
from harness.journal import open_store
from harness.testing import loops


@pytest.fixture(autouse=True)
def loop_name():
    """The event loop that an async test runs on."""


def pytest_generate_tests(metafunc):
    if inspect.iscoroutinefunction(metafunc.function):
        only = metafunc.definition.get_closest_marker("only_on")
        metafunc.parametrize("loop_name", only.args if only else ["trio", "asyncio"])


def pytest_itemcollected(item):
    """pytest-trio runs every `async def`, so a test for asyncio becomes a plain function."""
    if hasattr(item, "callspec") and item.callspec.params.get("loop_name") == "asyncio":
        item.obj = on_asyncio(item.obj)


def on_asyncio(test):
    @wraps(test)
    def run(**fixtures):
        async def main():
            if "mock_clock" in fixtures:
                fixtures["mock_clock"] = StoppedClock(asyncio.get_running_loop().harness_clock)
            await test(**fixtures)

        if fixtures.keys() & {"mock_clock", "autojump_clock"}:
            loops.run_virtual(main, event_loop="asyncio")
        else:
            asyncio.run(main())

    return run


class StoppedClock:
    """pytest-trio's `mock_clock` for asyncio: time passes only by `jump`."""

    def __init__(self, clock):
        self._clock = clock
        clock._patience = lambda seconds_to_timer: None

    def jump(self, seconds):
        self._clock._now += seconds


def open_harness(*arguments, **options):
    """`open_harness` for whichever loop is running."""
    opener = harness.open_harness if loops.running() == "trio" else aio.open_harness
    return opener(*arguments, **options)


class Log(list):
    """What the code under test has done, in order. It outlives restarts, as real effects do."""

    def __init__(self):
        self._waiters = []

    def append(self, entry):
        """Any thread may call this."""
        super().append(entry)
        for thread, call_soon, grown in list(self._waiters):
            grown.set() if thread == threading.get_ident() else call_soon(grown.set)

    async def reaches(self, entry, times=1):
        while self.count(entry) < times:
            self._waiters.append(waiter := (threading.get_ident(), loops.way_in(), anyio.Event()))
            try:
                if self.count(entry) < times:  # A thread may have got in first.
                    await waiter[2].wait()
            finally:
                self._waiters.remove(waiter)

    async def stall(self, entry):
        self.append(entry)
        await anyio.sleep_forever()

    async def stall_once(self, entry):
        """Stall the first run, so that a restart finds it here, and let later ones through."""
        self.append(entry)
        if self.count(entry) == 1:
            await anyio.sleep_forever()


class Closing(threading.Event):
    """Set once a close has begun, for a thread that mustn't learn of it from its context."""

    def __init__(self, ext):
        super().__init__()
        self._watching = Log()

        @ext.tool(name="watch_for_close")
        async def watch() -> None:
            try:
                await self._watching.stall("began")
            finally:
                self.set()

        self._watch = watch

    async def watch(self, h):
        await h.start(self._watch())
        await self._watching.reaches("began")


@asynccontextmanager
async def open_until_crash(location, *extensions, **options):
    def lose_power(batch):
        raise JournalError("the power is gone")

    store = open_store(location)
    with pytest.raises(JournalError, match="the power is gone"):
        async with open_harness(store, *extensions, **options) as h:
            yield h
            await h.append("test", "all before this is durable")
            store.stage = lose_power


@pytest.fixture
def location(tmp_path):
    return tmp_path / "journal.db"


@pytest.fixture
def ext():
    return Extension("app")


@pytest.fixture
def log():
    return Log()


@pytest.fixture
def opened(location):
    """`async with opened(ext) as h`: a run that is closed cleanly."""
    return partial(open_harness, location)


@pytest.fixture
def crashing(location):
    """`async with crashing(ext) as h`: a run that crashes at the end of the block."""
    return partial(open_until_crash, location)


@pytest.fixture(params=["close", "crash"])
def ending(request, opened, crashing):
    """`async with ending(ext) as h`: the test runs twice, with each way for a run to end."""
    return opened if request.param == "close" else crashing
