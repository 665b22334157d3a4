import gzip
from pathlib import Path

import pytest

from tests.postgres.fixtures import database, relay, server
from tests.postgres.server import execute

__all__ = ["database", "relay", "server"]


def kept(name):
    """A file that the release which wrote its format made."""
    return gzip.decompress(Path(__file__).with_name(f"{name}.gz").read_bytes())


@pytest.fixture
def old_file(tmp_path):
    """A journal of format 1, with two commands waiting."""
    (tmp_path / "j.db").write_bytes(kept("format-1.db"))
    (tmp_path / "j.db-inbox").write_bytes(kept("format-1.inbox"))
    return tmp_path / "j.db"


@pytest.fixture
def old_database(database):
    """The same in PostgreSQL."""
    execute(database, kept("format-1.sql"))
    return database


@pytest.fixture(params=["old_file", "old_database"])
def old(request):
    return request.getfixturevalue(request.param)
