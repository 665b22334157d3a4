from tests.postgres.fixtures import server, url

__all__ = ["server", "url"]
