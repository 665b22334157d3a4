"""Hypothesis interleaves random programs with everything that can happen to their process."""

import queue
import threading

import outcome
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from harness.testing import run_virtual
from tests.proof.programs import SECONDS, Author
from tests.proof.soak import crash_again_and_again
from tests.proof.world import ERRORS, PARTS, STOPS, open_world

stops = st.sampled_from(STOPS)
which = st.integers(0, 20)


class Restarts(RuleBasedStateMachine):
    """Rules are plain functions, so the event loop has a thread, and stands still between them."""

    loop = None

    @initialize(
        hooks=st.booleans(), threads=st.booleans(), restart_limit=st.sampled_from([1000, 3])
    )
    def open(self, **style):
        self.requests, self.replies = queue.SimpleQueue(), queue.SimpleQueue()
        self.style = {"hooks": style["hooks"], "threads": style["threads"]}
        self.programs = 0

        async def serve():
            async with open_world(**style) as world:
                for verb, arguments in iter(self.requests.get, None):
                    await getattr(world, verb)(*arguments)
                    self.replies.put(outcome.Value(None))
                await world.finish()

        self.loop = threading.Thread(
            target=lambda: self.replies.put(outcome.capture(run_virtual, serve)), daemon=True
        )
        self.loop.start()

    def tell(self, *request):
        self.requests.put((request[0], request[1:]) if request else None)
        reply = self.replies.get()
        if isinstance(reply, outcome.Error) or not request:
            self.loop.join()
            self.loop = None
        reply.unwrap()

    def teardown(self):
        if self.loop:
            self.tell()

    @rule(rng=st.randoms(use_true_random=False), ticks=st.integers(0, 12))
    def start(self, rng, ticks):
        self.programs += 1
        self.tell("start", Author(rng, f"r{self.programs}", **self.style).node())
        self.tell("run", ticks, 0)

    @rule(ticks=st.integers(0, 12), seconds=st.sampled_from([0, *SECONDS]))
    def run(self, ticks, seconds):
        self.tell("run", ticks, seconds)

    @rule(mode=stops)
    def stop(self, mode):
        self.tell("stop", mode)

    @rule(mode=stops, gaps=st.lists(st.integers(1, 12), min_size=1, max_size=4))
    def stop_at_commits(self, mode, gaps):
        self.tell("stop_at_commits", mode, gaps)

    @rule(point=st.integers(1, 40), seed=st.integers(0, 9))
    def cut_power_at_write(self, point, seed):
        self.tell("cut_power_at_write", point, seed)

    @rule(point=st.integers(1, 40), count=st.integers(1, 5), error=st.sampled_from([*ERRORS]))
    def fail_writes(self, point, count, error):
        self.tell("fail_writes", point, count, error)

    @rule(verb=st.sampled_from(["abort", "send", "answer", "hold"]), which=which)
    def meddle(self, verb, which):
        self.tell("ask", verb, which)

    @rule(seconds=st.sampled_from([0.02, -0.02, 100, -100]))
    def jump(self, seconds):
        self.tell("jump", seconds)

    @rule(name=st.sampled_from([*PARTS]))
    def uninstall_or_install(self, name):
        self.tell("toggle", name)


TestRestarts = Restarts.TestCase
TestRestarts.settings = settings(
    max_examples=100,
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("seed", [3611, 4190])
def test_a_call_that_ran_early_is_never_stored_as_not_begun(seed):
    assert crash_again_and_again(seed)["bodies"]
