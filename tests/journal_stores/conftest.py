import pytest

from tests.postgres.fixtures import server, url

__all__ = ["server", "url"]


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return tmp_path / "j.db" if request.param == "sqlite" else request.getfixturevalue("url")
