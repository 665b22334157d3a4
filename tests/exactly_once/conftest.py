import pytest

from tests.postgres.fixtures import server, url

__all__ = ["server", "url"]


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    return (
        str(tmp_path / "shop.db") if request.param == "sqlite" else request.getfixturevalue("url")
    )
