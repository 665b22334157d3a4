from tests.kernel.conftest import crashing, ext, location, log, opened

__all__ = ["crashing", "ext", "location", "log", "opened"]
