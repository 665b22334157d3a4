"""Short ways to write an agent's stories."""

from contextlib import aclosing

from harness.agent import Agent, Ended
from harness.testing import ScriptedModel


def texts(messages):
    return [message.text for message in messages]


def echo(request):
    return "heard " + request.messages[-1].text


def clerk_of(ext, *lines, name="clerk", **options):
    return ext.add(Agent(name, model=ScriptedModel(*lines), **options))


def last_seen(agent):
    """The text of each message in the last request to the agent's model."""
    return texts(agent.model.requests[-1].messages)


async def answer_to(chat, prompt, **options):
    return await (await chat.submit(prompt, **options)).wait()


async def watched(chat, after=0):
    """The entries that a watcher gets, up to the end of a run."""
    entries = []
    async with aclosing(chat.watch(after)) as items:
        while not entries or not isinstance(entries[-1], Ended):
            entries.append((await anext(items)).entry)
    return entries
