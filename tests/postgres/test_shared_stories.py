"""The kernel's stories about limits and keys, with every slot taken from PostgreSQL's queues."""

# ruff: noqa: F401, F403
import pytest

from harness_ext.postgres.store import PostgresStore
from tests.crashes.soak import crash_again_and_again
from tests.kernel.conftest import crashing, ending, ext, log, opened
from tests.kernel.test_cycles import *
from tests.kernel.test_limits import *
from tests.kernel.test_sharing_limits import *


@pytest.fixture
def location(url, monkeypatch):
    """A journal of one partition, which shares its limits as if it had others."""

    def migrate(store, usual=PostgresStore.migrate):
        usual(store)
        store.share_limits(store.id)

    monkeypatch.setattr(PostgresStore, "migrate", migrate)
    return url


@pytest.mark.parametrize("seed", range(4))
def test_the_promises_hold_in_a_random_life(seed, location):
    assert crash_again_and_again(seed, location=location)["crashes"]
