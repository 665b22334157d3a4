import pytest

from tests.providers.dialects import Chat, Messages, Responses
from tests.providers.server import serving


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch):
    for name in ("API_KEY", "BASE_URL", "ADMIN_KEY", "AUTH_TOKEN"):
        for maker in ("ANTHROPIC", "OPENAI"):
            monkeypatch.delenv(f"{maker}_{name}", raising=False)


@pytest.fixture(params=[Messages, Chat, Responses])
def provider(request):
    with serving(request.param()) as server:
        yield server
