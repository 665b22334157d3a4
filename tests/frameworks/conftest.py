"""Runs async tests on asyncio, as the frameworks need, and keeps those from calling home."""

import asyncio
import functools
import inspect

import pytest

from tests.frameworks.offline import OFFLINE


def pytest_itemcollected(item):
    if inspect.iscoroutinefunction(test := item.obj):
        item.obj = functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
