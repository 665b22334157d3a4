"""What the stories of both frameworks are made of."""

import asyncio
import inspect

from harness import Context, Extension
from harness.agent import read_conversation
from harness.testing import run_virtual, simulate
from tests.frameworks.drivers import OpenAI

CHARGE = [("charge", {"cents": 250})]
UNKNOWN = "its effect is unknown"


class Shop:
    """While it is `stuck`, a charge goes through and never returns."""

    def __init__(self, stuck=False):
        self.charges, self.looks, self.stuck = [], 0, stuck

    async def charge(self, cents: int) -> str:
        self.charges.append(cents)
        await asyncio.sleep(3600 if self.stuck else 0)
        return f"charged {cents}"

    async def look(self) -> str:
        self.looks += 1
        return "in stock"


async def repeat(told):
    return " | ".join(told)


async def never(told):
    await asyncio.sleep(3600)


def story(test):
    """Run a test in virtual time, with a simulation as `sim`."""

    async def run(fixtures):
        async with simulate() as sim:
            await test(sim=sim, **fixtures)

    def outer(**fixtures):
        run_virtual(lambda: run(fixtures), event_loop="asyncio")

    signature = inspect.signature(test)
    others = [each for each in signature.parameters.values() if each.name != "sim"]
    outer.__signature__ = signature.replace(parameters=others)
    return outer


async def twice(sim, code):
    """What `await code()` gives in a tool, and then in that tool's rerun."""
    app, results = Extension("desk"), []

    @app.tool(replay="safe")
    async def host(ctx: Context) -> None:
        results.append(await code())
        await ctx.sleep(60, key="pause")

    h = await sim.open(app)
    await h.start(host(), id="job")
    await sim.until(lambda: h.record("job/pause") or h.record("job").ended_ms)
    await (await sim.restart()).call(host(), id="job")
    return results


async def crash_when(sim, condition, driver, app=None):
    h = await sim.open(app or driver.app())
    await h.start(driver.support(), id="job")
    await sim.until(condition)
    await sim.stop("crash")


async def run_with(driver, state):
    if isinstance(driver, OpenAI):
        return await driver.run("Go.", context=state)
    return await driver.agent.run("Go.", deps=state)


def chat(reader):
    return read_conversation(reader, "@job")
