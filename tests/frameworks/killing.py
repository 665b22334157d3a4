"""Kills a real process in which an agent runs, and then finishes its work."""

import asyncio
import multiprocessing
import os
import signal

import agents
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from harness.agent import Delta
from harness.aio import open_harness
from harness_ext.pydantic_ai import watch
from tests.frameworks.drivers import OpenAI, Pydantic
from tests.frameworks.stories import chat


def driver_of(kind, url, name, tools):
    client, settings = AsyncOpenAI(base_url=url + "/v1", api_key="none"), {"temperature": 0}
    settings["max_tokens"] = 60
    if kind == "pydantic-ai":
        model = OpenAIChatModel(
            name, provider=OpenAIProvider(openai_client=client), settings=settings
        )
        return Pydantic(tools=tools, model=model, stream=True, turns_max=3)
    Model = (
        agents.OpenAIResponsesModel if kind == "responses" else agents.OpenAIChatCompletionsModel
    )
    driver = OpenAI(tools=tools, model=Model(name, client), stream=True, turns_max=3)
    driver.agent.model_settings = agents.ModelSettings(include_usage=True, **settings)
    return driver


def kill_and_resume(kind, url, model, folder, prompt, *, in_tool):
    """The kill comes inside `get_weather`, or else once a reply has begun to stream.

    Gives the outcome, the transcript, and how often the tool's body began.
    """
    calls, tester = folder / "calls.txt", os.getpid()
    calls.touch()

    def die():
        if os.getpid() != tester:
            os.kill(os.getpid(), signal.SIGKILL)

    async def get_weather(city: str) -> str:
        """Get the weather for a city."""
        with calls.open("a") as file:
            print(city, file=file)
        die()
        return "Sunny"

    async def main():
        driver = driver_of(kind, url, model, [get_weather] * in_tool)
        async with open_harness(folder / "desk.db", driver.app()) as h:
            job = await h.start(driver.support(prompt), id="job")
            if not in_tool:
                async for item in watch(h, job):
                    if isinstance(item.entry, Delta):
                        die()
                        break
            return await job.outcome(), chat(h.journal), len(calls.read_text().splitlines())

    # Forked, since importing the frameworks takes seconds.
    child = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(main()), daemon=True
    )
    child.start()
    child.join(150)
    assert child.exitcode == -signal.SIGKILL
    return asyncio.run(main())
