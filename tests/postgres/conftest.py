from tests.postgres.fixtures import database, relay, server, url

__all__ = ["database", "relay", "server", "url"]
