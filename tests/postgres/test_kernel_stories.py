"""The kernel's stories about restarts, told again on PostgreSQL."""

# ruff: noqa: F401, F403
import pytest

from tests.agent.test_restarts import *
from tests.kernel.conftest import crashing, ending, ext, log, opened
from tests.kernel.test_compensation import *
from tests.kernel.test_deploys import *
from tests.kernel.test_dormancy import *
from tests.kernel.test_doubt import *
from tests.kernel.test_large_values import *
from tests.kernel.test_late_signals import *
from tests.kernel.test_live_streams import *
from tests.kernel.test_messages import *
from tests.kernel.test_nested_restarts import *
from tests.kernel.test_questions import *
from tests.kernel.test_races import *
from tests.kernel.test_recovery import *
from tests.kernel.test_reopening import *
from tests.kernel.test_schedules import *
from tests.kernel.test_sharing_limits import *
from tests.kernel.test_signals import *
from tests.kernel.test_steps import *
from tests.kernel.test_streams import *

# These are about asyncio, and here all runs on trio.
del test_the_loser_of_the_authors_own_race_loses_in_a_rerun_too  # noqa: F821
del test_a_signal_that_came_as_its_wait_lost_is_seen_once_after_an_error  # noqa: F821
del test_a_loser_that_is_told_late_loses_in_the_next_attempt  # noqa: F821
del test_a_close_ends_the_wait_of_code_that_swallowed_its_cancellation  # noqa: F821


@pytest.fixture
def location(url):
    return url
