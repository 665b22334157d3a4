"""A run never gets what another has stored, and `reconcile` returns what its tool does."""

import asyncio

import pytest
from pydantic import BaseModel, SecretStr

from harness import DefinitionError
from tests.frameworks.drivers import OpenAI, Pydantic
from tests.frameworks.stories import CHARGE, crash_when, repeat, run_with, story, twice

pytestmark = pytest.mark.parametrize("Driver", [Pydantic, OpenAI])


@pytest.mark.parametrize(("by", "stored", "given"), [("deps", 1, 0), ("", 2, 0), ("", 1, 1)])
@story
async def test_runs_that_change_places_block_the_work(Driver, by, stored, given, sim):
    driver, host, order, done = Driver(["Paid."]), Driver(), ["acme", "bolt"], []

    async def run(_):
        for name in order:
            await (run_with(driver, {"name": name}) if by else driver.run(name))
            done.append(name)
            await asyncio.sleep(10)

    host.run = run
    await crash_when(sim, lambda: len(done) == stored, host)
    order.reverse()
    h = await sim.open(host.app())
    await sim.until(lambda: h.record("job").blocked)
    assert "ctx.step(..., key=" in h.record("job").blocked
    assert (len(driver.requests), len(done)) == (stored, stored + given)


@story
async def test_a_lone_run_may_have_another_prompt(Driver, sim):
    driver, prompts = Driver(["Hi."]), ["At 2.", "At 1."]
    assert await twice(sim, lambda: driver.run(prompts.pop())) == ["Hi."] * 2
    assert len(driver.requests) == 1


@pytest.mark.parametrize("hide", [SecretStr, lambda _: object()])
@story
async def test_runs_that_cannot_be_told_apart_are_refused(Driver, hide, sim):
    async def code():
        runs = [run_with(Driver(["Hi."]), {"key": hide(name)}) for name in "ab"]
        ends = await asyncio.gather(*runs, return_exceptions=True)
        return sum(isinstance(each, DefinitionError) for each in ends)

    assert await twice(sim, code) == [1, 1]


class Receipt(BaseModel):
    ref: str


@story
async def test_reconcile_returns_the_tools_own_type(Driver, sim):
    async def charge(cents: int) -> Receipt:
        if cents:
            raise ConnectionError
        return Receipt(ref="r1")

    async def find(ctx, call):
        return Receipt(ref="r1")

    calls = [*CHARGE, ("charge", {"cents": 0})]
    driver = Driver([calls, repeat], [(charge, {"reconcile": find})])
    found, made = (await twice(sim, lambda: driver.run("Go.")))[1].split(" | ")
    assert found == made and "r1" in found
