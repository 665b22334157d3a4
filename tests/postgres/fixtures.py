"""Fixtures for the tests that need PostgreSQL."""

import os
import uuid

import pytest

from tests.postgres.server import Server, find_programs


@pytest.fixture(scope="session")
def server():
    if find_programs() is None:
        give_up = pytest.fail if os.environ.get("HARNESS_REQUIRE_SERVERS") == "1" else pytest.skip
        give_up("PostgreSQL isn't installed, so its store isn't tested")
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
