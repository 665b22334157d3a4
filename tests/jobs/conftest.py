from tests.kernel.conftest import crashing, ending, ext, location, log, opened  # noqa: F401
