"""The pytest plugin, which gives tests the fixture `harness_sim`."""

import inspect
from collections.abc import AsyncIterator

import pytest

from harness import testing


@pytest.fixture
async def harness_sim() -> AsyncIterator["testing.Simulation"]:
    """A `Simulation` on a new journal. The test runs in virtual time, in a seeded order."""
    async with testing.simulate() as simulation:
        yield simulation


def pytest_itemcollected(item: pytest.Item) -> None:
    """Have pytest-trio run the tests that use `harness_sim` through `run_virtual`."""
    uses_it = "harness_sim" in getattr(item, "fixturenames", ())
    if uses_it and inspect.iscoroutinefunction(getattr(item, "obj", None)):
        item.add_marker(pytest.mark.trio(run=testing.run_virtual))
