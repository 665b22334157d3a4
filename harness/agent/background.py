"""Lets a model hand a task to a subagent and go on without waiting."""

from typing import Any
from urllib.parse import unquote

from harness.agent.agent import Agent
from harness.agent.toolbox import agent_of
from harness.agent.transcript import runs_above
from harness.define.context import Context
from harness.define.definition import Definition
from harness.define.errors import DefinitionError
from harness.define.extension import Extension
from harness.define.tool import Call, Tool
from harness.define.values import json_to_read
from harness.rules.partitions import key_of


def delegate_of(definition: Definition | None) -> Agent[Any] | None:
    """The agent that some work runs: as one of its runs, or as a part of its `Background`."""
    background = getattr(getattr(definition, "fn", None), "__self__", None)
    return background.agent if isinstance(background, Background) else agent_of(definition)


class Background:
    """The tool `start_NAME`. When the subagent ends, its report is submitted to the conversation.

    Add it to an extension, and list it among another agent's tools.
    """

    def __init__(self, agent: Agent[Any]) -> None:
        self.name = f"start_{agent.name}"
        self.agent = agent
        about = f"Give a task to {agent.name}, in the background. Its report comes later."
        self._start: Tool[..., str] = Tool(
            self._begin, name=self.name, replay="safe", description=about
        )
        self._follow: Tool[..., None] = Tool(
            self._report, name=f"follow_{agent.name}", replay="safe", callers="code"
        )

    def declare(self, extension: Extension) -> None:
        """Called by `Extension.add`."""
        extension.add(self._start)
        extension.add(self._follow)

    async def _begin(self, ctx: Context, prompt: str) -> str:
        await ctx.flush()
        if (starter := next(runs_above(ctx.harness.journal, ctx.id), None)) is None:
            raise DefinitionError(f"{self.name} reports to a conversation, so call it inside one")
        work = self._follow(prompt, starter.run.name, starter.conversation)
        return f"Started as {ctx.start(work, background=True).id}."

    async def _report(self, ctx: Context, prompt: str, agent: str, conversation: str) -> None:
        outcome = await ctx.start(self.agent(prompt)).outcome()
        text = outcome.value if outcome.status == "completed" else f"It failed: {outcome.message}"
        text = text if isinstance(text, str) else json_to_read(text)
        report = f"[Report from {self.agent.name}, started as {ctx.id}]\n{text}"
        work: Call[Any] = Call(agent, {"prompt": report, "conversation": conversation})
        if all(
            each.conversation == conversation for each in runs_above(ctx.harness.journal, ctx.id)
        ):
            # As a root, or each round of delegation would be nested in the one before.
            key = f"{unquote(key_of(ctx.id))}#" if ctx.harness.journal.partition.of > 1 else ""
            id = f"{key}report {ctx.idempotency_key}"
            await ctx.harness.start(work, id=id, metadata=ctx.metadata)
        else:  # It stays below the other conversations, whose budgets cover it.
            ctx.start(work, background=True)
