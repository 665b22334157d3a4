import sys

import pytest

from harness import Retry
from harness_ext.mcp import McpServer, connection, remote, stdio
from tests.mcp_bridge import scripted


@pytest.fixture
def path(tmp_path):
    return tmp_path / "j.db"


@pytest.fixture
def hasty(monkeypatch):
    """No pauses but those that a server asks for."""
    monkeypatch.setattr(remote, "Retry", lambda n, on, **pauses: Retry(n, delay=0, on=on))
    monkeypatch.setattr(connection, "_START_PAUSES_SECONDS", (0, 0, 0))
    monkeypatch.setattr(stdio, "_BENEFIT_OF_DOUBT_SECONDS", 0.02)


@pytest.fixture
def server(hasty):
    return McpServer("s", command=[sys.executable, "-S", scripted.__file__], safe=["safely"])
