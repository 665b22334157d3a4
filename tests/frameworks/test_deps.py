"""A change to `deps` or `context` is made again exactly, or is refused in the first run."""

import asyncio
import dataclasses
import json
from collections import defaultdict, deque
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import agents
import pytest
from pydantic import BaseModel

from harness.extend import current_context
from harness.testing import every_crash
from harness_ext._frameworks.edits import Snapshot, replay
from tests.frameworks.drivers import OpenAI, Pydantic
from tests.frameworks.stories import repeat, run_with, story, twice

both = pytest.mark.parametrize("Driver", [Pydantic, OpenAI])
ACT = [("act", {})]


class Leg(BaseModel):
    city: str
    booked: bool = False


@dataclasses.dataclass
class Trip:
    legs: list = dataclasses.field(default_factory=lambda: [Leg(city="Oslo"), Leg(city="Rome")])
    chosen: Any = None


async def refusals(sim, driver, trips):
    async def code():
        trips.append(Trip())
        with pytest.raises(Exception, match="a restart couldn't repeat") as caught:
            await run_with(driver, trips[-1])
        return str(caught.value)

    first, again = await twice(sim, code)
    assert "`deps." in again and len(driver.requests) == 1
    return first


@both
@story
async def test_parallel_calls_may_not_change_it(Driver, sim):
    trips = []

    async def act() -> str:
        trips[-1].legs.append("Bern")
        return await asyncio.sleep(1, "added")

    refusal = await refusals(sim, Driver([ACT * 2, repeat], [(act, {"replay": "safe"})]), trips)
    assert "`deps.legs.2`" in refusal and "one at a time" in refusal


@both
@pytest.mark.parametrize("in_turn", [False, True])
@story
async def test_delegates_may_change_it_only_one_at_a_time(Driver, in_turn, sim):
    trips = []

    async def act() -> str:
        trips[-1].legs.append(len(trips[-1].legs))
        return "added"

    async def delegate() -> str:
        await run_with(Driver([ACT, repeat], [act], name="helper"), trips[-1])
        return "done"

    driver = Driver([[("delegate", {})] * 2, repeat], [(delegate, {"replay": "safe"})])
    if not in_turn:
        assert "one at a time" in await refusals(sim, driver, trips)
        return
    if Driver is OpenAI:
        one = agents.ToolExecutionConfig(max_function_tool_concurrency=1)
        driver.options["run_config"] = {"tracing_disabled": True, "tool_execution": one}
    else:
        driver.agent.toolsets[0].tools["delegate"].sequential = True

    async def code():
        trips.append(trip := Trip([]))
        await run_with(driver, trip)
        return trip.legs

    assert await twice(sim, code) == [[0, 1]] * 2


@both
@story
async def test_a_call_that_may_be_reconciled_may_not_change_it(Driver, sim):
    trips = []

    async def act() -> str:
        trips[-1].chosen = 100
        return "booked"

    async def find(ctx, call):
        return "booked"

    refusal = await refusals(sim, Driver([ACT, repeat], [(act, {"reconcile": find})]), trips)
    assert "`deps.chosen`" in refusal and "`reconcile`" in refusal


@pytest.mark.parametrize(
    "value",
    [[datetime(2027, 3, 27, tzinfo=ZoneInfo("Europe/Oslo"))], defaultdict(list), deque([1])],
)
@story
async def test_a_value_that_would_come_back_changed_is_refused(value, sim):
    trips = []

    async def act() -> str:
        trips[-1].chosen = value
        return "chosen"

    assert "`deps.chosen" in await refusals(sim, Pydantic([ACT, repeat], [act]), trips)


@both
@story
async def test_shared_references_and_a_steps_own_details_are_kept(Driver, sim):
    trips = []

    async def act() -> str:
        if (trip := trips[-1]).chosen:
            trip.chosen.booked = True
        trip.chosen = trip.legs[0]
        await current_context().details({"progress": 1})
        return "done"

    driver = Driver([ACT, ACT, repeat], [act])

    async def code():
        trips.append(trip := Trip())
        await run_with(driver, trip)
        return trip.chosen is trip.legs[0], [leg.booked for leg in trip.legs]

    assert await twice(sim, code) == [(True, [True, False])] * 2
    steps = [each for each in sim.journal.below("job") if each.name == "act"]
    assert [json.loads(bytes(each.details))["progress"] for each in steps] == [1, 1]


def test_no_crash_loses_or_repeats_the_changes_of_a_delegate():
    trips = []

    async def act() -> str:
        trips[-1].legs.append(len(trips[-1].legs))
        return "added"

    async def delegate() -> str:
        return (await run_with(helper, trips[-1])).output

    async def run(prompt):
        trips.append(trip := Trip([]))
        await run_with(driver, trip)
        return str(trip.legs)

    helper = Pydantic([ACT, repeat], [(act, {"replay": "safe"})], name="helper")
    driver = Pydantic([[("delegate", {})], repeat], [(delegate, {"replay": "safe"})])
    driver.run = run

    @every_crash(driver.app(), event_loop="asyncio", modes=["crash"])
    async def sweep(trial):
        assert (await trial.run(driver.support())).unwrap() == "[0]"

    sweep()


def test_edits_keep_order_identity_and_classes():
    def make():
        return {"trip": Trip(), "seen": {1, 2}, "order": {"a": 1, (2, 3): 2}, "pair": ([], 1)}

    before = Snapshot(state := make())
    state["gone"] = state["trip"].legs.pop(0)
    state["gone"].booked = True
    state["new"] = Trip([leg := Leg(city="Bern"), *state["trip"].legs], leg)
    state["seen"] ^= {2, 3}
    state["order"]["a"] = state["order"].pop("a")
    state["pair"][0].append(datetime(2027, 1, 1, tzinfo=UTC))
    edits = json.loads(json.dumps(before.edits(lambda _: None)))
    replay(again := make(), edits)
    assert again == state and [*again["order"]] == [(2, 3), "a"]
    assert again["new"].chosen is again["new"].legs[0]
    assert again["new"].legs[1] is again["trip"].legs[0]
    assert again["gone"].model_fields_set == {"city", "booked"}


@pytest.mark.parametrize(("cls", "field"), [(Trip, "legs"), (Leg, "booked")])
def test_a_field_that_a_class_has_gained_takes_its_default(cls, field):
    before = Snapshot(state := [])
    state.append(Trip() if cls is Trip else Leg(city="Oslo"))
    ((*_, new),) = edits = before.edits(lambda _: None)
    new["with"] = [each for each in new["with"] if each[0] != field]
    replay(again := [], edits)
    assert again == state
