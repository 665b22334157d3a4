"""An agent on the local model. As a program, it is killed at a moment: PROTOCOL FOLDER MOMENT."""

import os
import signal
import sys
from pathlib import Path

import trio

from harness import Extension, open_harness
from harness.agent import Agent, Delta, conversation

PROMPTS = {"tool": "Call get_weather for the city Paris.", "stream": "Describe a cup of tea."}


def model_of(protocol: str):
    url = os.environ["HARNESS_LOCAL_MODEL"]
    given = {"options": {"temperature": 0}, "output_tokens_max": 80}
    if protocol == "messages":
        from harness_ext.anthropic import Anthropic

        return Anthropic("smol", base_url=url, **given)
    if protocol == "pydantic-ai":
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        from harness_ext.pydantic_ai import PydanticAI

        provider = OpenAIProvider(base_url=url + "/v1", api_key="none")
        model = OpenAIChatModel("smol", provider=provider)
        return PydanticAI(model, settings={"temperature": 0, "max_tokens": 80})
    from harness_ext.openai import OpenAI

    return OpenAI("smol", base_url=url + "/v1", api=protocol, **given)


def build(protocol: str, folder: Path, moment: str, *, fatal: bool = False):
    app = Extension("weather")

    @app.tool
    async def get_weather(city: str) -> str:
        """Get the weather for a city."""
        with (folder / "calls.txt").open("a") as file:
            print(city, file=file)
        if fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return "Sunny"

    tools = [get_weather] if moment == "tool" else []
    return app, app.add(Agent("forecaster", model=model_of(protocol), tools=tools, turns_max=3))


async def main(protocol: str, folder: str, moment: str) -> None:
    app, agent = build(protocol, Path(folder), moment, fatal=True)
    async with open_harness(Path(folder) / "chat.db", app) as h:
        chat = await conversation(h, "chat", agent)
        await chat.submit(PROMPTS[moment], id="1")
        with trio.fail_after(120):
            async for item in chat.watch(0):
                if moment == "stream" and isinstance(item.entry, Delta):
                    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
