"""The proof's random programs and crashes, on PostgreSQL."""

import pytest

from tests.crashes.soak import crash_again_and_again


@pytest.mark.parametrize("seed", range(4))
def test_the_promises_hold_in_a_random_life(seed, url):
    assert crash_again_and_again(seed, location=url)["crashes"]
