"""A terminal chat that you can kill, and that picks up where it was.

Usage: python chat.py [JOURNAL]. See models.py for choosing a model.
"""

import sys

import trio
from models import model_or
from terminal import talk

from harness import Context, Extension, open_harness
from harness.agent import Agent, Budget, Request, ToolResult, conversation
from harness.testing import ScriptedModel

app = Extension("chat")


@app.tool(replay="safe")
async def timer(ctx: Context, seconds: float) -> str:
    """Wait for some seconds."""
    await ctx.sleep(seconds)
    return "The time is up."


def script(request: Request) -> object:
    last = request.messages[-1]
    if not isinstance(last, ToolResult) and last.text.isdigit():
        return ["I'll wait that long. Kill me meanwhile.", timer(int(last.text))]
    return f"I heard: {last.text} (Type a number of seconds to set a timer.)"


model = model_or(ScriptedModel(script))
helper = app.add(Agent("helper", model=model, tools=[timer], budget=Budget(tokens=1_000_000)))


async def main(journal: str = "chat.db") -> None:
    async with open_harness(journal, app) as h:
        await talk(h, await conversation(h, "terminal", helper))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
