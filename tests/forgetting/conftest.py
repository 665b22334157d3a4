"""Each story here runs on a file with trio and with asyncio, and on PostgreSQL with trio."""

import inspect

import pytest

from tests.kernel.conftest import crashing, ext, log, loop_name, opened, pytest_itemcollected
from tests.postgres.fixtures import server, url

__all__ = ["crashing", "ext", "log", "loop_name", "opened", "pytest_itemcollected", "server", "url"]


def pytest_generate_tests(metafunc):
    if inspect.iscoroutinefunction(metafunc.function):
        ways = [("trio", "file"), ("asyncio", "file")]
        if "file" not in metafunc.fixturenames:
            ways.append(("trio", "postgres"))
        if metafunc.definition.get_closest_marker("only_on"):
            del ways[1:]
        metafunc.parametrize(("loop_name", "store_name"), ways)


@pytest.fixture(autouse=True)
def store_name():
    return "file"


@pytest.fixture
def location(request, store_name, tmp_path):
    return tmp_path / "j.db" if store_name == "file" else request.getfixturevalue("url")


@pytest.fixture
def file(location):
    """A test that asks for this is about the journal's files."""
    return location


class Clock:
    seconds = 1_800_000_000.0

    def __call__(self):
        return self.seconds


@pytest.fixture
def clock():
    return Clock()
