import pytest

from tests.postgres.fixtures import database, server, url
from tests.postgres.relay import Relay

__all__ = ["database", "server", "url"]


@pytest.fixture
def relay(server):
    with Relay(server) as running:
        yield running
