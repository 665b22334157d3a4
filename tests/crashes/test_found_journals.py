"""Journals in which the soak found a fault that needs too many parts for a short story."""

import pytest

from tests.crashes.soak import crash_again_and_again


@pytest.mark.parametrize("seed", [27634, 27768])
def test_a_cycle_is_looked_for_while_a_freed_gate_is_yet_to_be_opened(seed):
    assert crash_again_and_again(seed, without=())["crashes"] > 0  # Its oracle raises if not.


def test_a_cycle_is_found_when_a_join_for_any_loses_its_other_way_out():
    assert crash_again_and_again(27516, without=())["crashes"] > 0
