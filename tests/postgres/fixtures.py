"""Fixtures for the tests that need PostgreSQL."""

import os
import uuid

import pytest

from tests.postgres.relay import Relay
from tests.postgres.server import Server, find_programs


def require(program, what):
    if program is None:
        give_up = pytest.fail if os.environ.get("HARNESS_REQUIRE_SERVERS") == "1" else pytest.skip
        give_up(f"{what} isn't installed, so it isn't tested")
    return program


@pytest.fixture(scope="session")
def server():
    require(find_programs(), "PostgreSQL")
    with Server() as running:
        yield running


@pytest.fixture
def database(server):
    """The URL of an empty database."""
    return server.create_database()


@pytest.fixture
def url(server):
    """The URL of a journal that doesn't exist yet, in a database that has others."""
    return f"{server.url('postgres')}?journal={uuid.uuid4().hex}"


@pytest.fixture
def relay(server):
    with Relay(server) as running:
        yield running
