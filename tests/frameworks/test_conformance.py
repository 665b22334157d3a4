"""Pydantic AI's own suite for durable engines, with the cases of its library of capabilities."""

import copy

import anyio
import pytest
from pydantic_ai.durable_exec.conformance import EngineRun, Support
from pydantic_ai_harness.conformance import HarnessDurableEngineSuite

from harness import Extension
from harness.aio import open_harness
from harness.journal import open_store
from harness_ext.pydantic_ai import Durable


def ended_steps(records, status="completed"):
    steps = [r for r in records if r.inline and r.status == status and r.id.count("/") == 1]
    return [f"{r.name} {r.id}" for r in sorted(steps, key=lambda r: r.seq)]


class Engine:
    """It keeps the first run's commits, and recovers from those that a crash would leave."""

    name, durability = "Harness", Durable

    def __init__(self, folder):
        self.folder, self.commits = folder, []

    async def run(self, agent, prompt):
        self.agent, self.prompt = agent, prompt
        store = open_store(self.folder / "first.db", "normal")
        stage = store.stage
        store.stage = lambda batch: (self.commits.append(copy.copy(batch)), stage(batch))
        return await self.finish(store)

    async def recover(self, run, *, after=None):
        store, records = open_store(self.folder / f"after-{after}.db", "normal"), {}
        for batch in self.commits[: self.kept]:
            store.stage(batch)
            store.commit()
            records |= batch.inserted | batch.updated
            if after is not None and set(run.units[:after]) <= set(ended_steps(records.values())):
                break
        return await self.finish(store)

    async def finish(self, store):
        app, done, run = Extension("suite"), anyio.Event(), EngineRun("run", "")

        @app.tool(replay="safe")
        async def host() -> None:
            try:
                run.output = (await self.agent.run(self.prompt)).output
            except Exception as error:
                run.output = error
            done.set()
            await anyio.sleep_forever()

        async with open_harness(store, app) as h:
            await h.start(host(), id="run")
            with anyio.fail_after(60):
                await done.wait()
            self.kept = getattr(self, "kept", len(self.commits))
            records = list(h.journal.below("run"))
            run.units, run.failed = ended_steps(records), ended_steps(records, "failed")
        return run


class TestHarness(HarnessDurableEngineSuite):
    support = {
        name: Support("refused", "it refuses every engine", match="does not support durable exec")
        for name in ("IPythonCodeMode", "Timers")
    }

    def expected_requests(self, name):
        # Peers looks for mail before each of the three requests, and once more at the end.
        return {"peers.take": 4, "peers.send": 1} if name == "Peers" else None

    @pytest.fixture
    def engine(self, tmp_path_factory):
        return Engine(tmp_path_factory.mktemp("journals"))
