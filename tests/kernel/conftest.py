"""Fixtures for stories that span several runs on one journal.

Another store runs these stories by importing the fixtures, and giving its own `location`.
"""

from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

from harness import Extension, JournalError, open_harness
from harness.journal import open_store


class Log(list):
    """What the code under test has done, in order. It outlives restarts, as real effects do."""

    def __init__(self):
        self._grown = trio.Event()

    def append(self, entry):
        super().append(entry)
        self._grown.set()
        self._grown = trio.Event()

    async def reaches(self, entry, times=1):
        while self.count(entry) < times:
            await self._grown.wait()

    async def stall(self, entry):
        self.append(entry)
        await trio.sleep_forever()

    async def stall_once(self, entry):
        """Stall the first run, so that a restart finds it here, and let later ones through."""
        self.append(entry)
        if self.count(entry) == 1:
            await trio.sleep_forever()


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
