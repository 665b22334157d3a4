"""Random programs, interleaved with everything that can happen to their process."""

import queue
import threading

import outcome
import pytest
from hypothesis import HealthCheck, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from harness.testing import run_virtual
from tests.crashes.happenings import draw_features, draw_happening
from tests.crashes.programs import draw_kinds
from tests.crashes.soak import LOOPS, crash_again_and_again
from tests.crashes.world import open_world


class Restarts(RuleBasedStateMachine):
    """Rules are plain functions, so the event loop has a thread, and stands still between them."""

    loop = None

    @initialize(event_loop=st.sampled_from(LOOPS), rng=st.randoms(use_true_random=True))
    def open(self, event_loop, rng):
        self.requests, self.replies = queue.SimpleQueue(), queue.SimpleQueue()
        features = draw_features(rng)
        kinds = draw_kinds(rng, features)

        async def serve():
            async with open_world(kinds, features, rng) as world:
                self.replies.put(outcome.Value(world))
                for happening in iter(self.requests.get, None):
                    await world.undergo(*happening)
                    self.replies.put(outcome.Value(None))
                await world.finish()

        def run():
            self.replies.put(outcome.capture(run_virtual, serve, event_loop=event_loop))

        self.loop = threading.Thread(target=run, daemon=True)
        self.loop.start()
        self.world = self.replies.get().unwrap()

    def tell(self, request):
        self.requests.put(request)
        reply = self.replies.get()
        if isinstance(reply, outcome.Error) or not request:
            self.loop.join()
            self.loop = None
        reply.unwrap()

    def teardown(self):
        if self.loop:
            self.tell(None)

    @rule(rng=st.randoms(use_true_random=False))
    def something_happens(self, rng):
        """Hypothesis makes each choice of this generator, and so can shrink a failure."""
        happening = draw_happening(self.world, rng)
        note(repr(happening))
        self.tell(happening)


TestRestarts = Restarts.TestCase
TestRestarts.settings = settings(
    max_examples=30,
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("seed", range(24))
def test_the_promises_hold_in_a_random_life(seed):
    assert crash_again_and_again(seed)["crashes"]
