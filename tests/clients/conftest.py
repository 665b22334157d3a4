"""Each async test here runs on trio and on asyncio."""

from tests.kernel.conftest import *  # noqa: F403
