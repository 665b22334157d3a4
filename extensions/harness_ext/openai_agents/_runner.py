"""The SDK's `Runner`, which inside a harness runs copies of the agents that store their work."""

import copy
import dataclasses
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import copy_context
from typing import Any, cast

import agents
from agents import Agent, FunctionTool, Handoff, Model, RunConfig, RunResult, RunResultStreaming

from harness import DefinitionError
from harness.agent import Budget
from harness_ext._frameworks.inputs import Given
from harness_ext._frameworks.run import Options, Owner
from harness_ext.openai_agents._models import Provider, durable_model
from harness_ext.openai_agents._run import AgentRun, current_run, running
from harness_ext.openai_agents._sessions import DurableSession
from harness_ext.openai_agents._tools import durable_guardrails, durable_tool, options

_ORIGINAL = "durable_original"


def _durable_agent(agent: Agent[Any], made: dict[int, Agent[Any]]) -> Agent[Any]:
    """A copy that acts as the original does outside a harness. `made` has those of one run."""
    agent = cast(Agent[Any], vars(agent).get(_ORIGINAL, agent))
    if id(agent) in made:
        return made[id(agent)]
    stand_in: Agent[Any] = copy.copy(agent)
    made[id(agent)] = stand_in

    async def get_all_tools(context: Any) -> list[agents.Tool]:
        tools: list[agents.Tool] = await agent.get_all_tools(context)
        if (run := current_run()) is None:
            return tools
        run.agent = agent.name  # Each turn starts here.
        return [durable_tool(tool) for tool in tools]

    def handoff_of(given: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if isinstance(given, Agent):
            return _durable_agent(given, made)

        async def hand_off(context: Any, arguments: str) -> Agent[Any]:
            return _durable_agent(await given.on_invoke_handoff(context, arguments), made)

        (handoff := copy.copy(given)).on_invoke_handoff = hand_off
        return handoff

    vars(stand_in).update({_ORIGINAL: agent, "get_all_tools": get_all_tools})
    stand_in.handoffs = [handoff_of(each) for each in agent.handoffs]
    stand_in.input_guardrails = durable_guardrails(agent.input_guardrails)
    stand_in.output_guardrails = durable_guardrails(agent.output_guardrails)
    if isinstance(agent.model, Model):
        stand_in.model = durable_model(agent.model)
    return stand_in


def _durable_config(given: RunConfig | dict[str, Any] | None) -> RunConfig:
    config = RunConfig(**given) if isinstance(given, dict) else given or RunConfig()
    if config.sandbox is not None:
        raise DefinitionError("what happens in a sandbox can't be stored: leave `sandbox` out")
    if isinstance(config.model_provider, Provider):
        return config
    return dataclasses.replace(
        config,
        model=durable_model(config.model) if isinstance(config.model, Model) else config.model,
        model_provider=Provider(config.model_provider),
        input_guardrails=durable_guardrails(config.input_guardrails),
        output_guardrails=durable_guardrails(config.output_guardrails),
    )


def as_tool(agent: Agent[Any], tool_name: str | None, *args: Any, **named: Any) -> FunctionTool:
    """`agent.as_tool`, for a subagent that goes on where it was after a restart."""
    if named.get("run_config") is not None:
        named["run_config"] = _durable_config(named["run_config"])
    if named.get("session") is not None:
        raise DefinitionError("a subagent with a session must call `Runner.run` in a function tool")
    return options(_durable_agent(agent, {}).as_tool(tool_name, *args, **named), replay="safe")


def _prepare(
    owner: Owner, agent: Agent[Any], input: Any, named: dict[str, Any], *options: Any
) -> tuple[AgentRun, Agent[Any]]:
    """A run and its first agent. The rest of what it needs is put in `named`."""
    session = named.get("session")
    given = Given(input, named.get("context"), getattr(session, "__dict__", {}).get("session_id"))
    run = AgentRun(owner, agent.name, given, owner.keys.in_order, *options)
    named["run_config"] = _durable_config(named.get("run_config"))
    named["session"] = session if session is None else DurableSession(session, run)
    return run, _durable_agent(agent, {})


class Runner(agents.Runner):
    """Inside a harness, it stores each request and each call. Outside one, it is the SDK's.

    `budget` caps what the running tool or task spends, and `requests` has the options of
    `ctx.step` for the model's requests.
    """

    @classmethod
    async def run(
        cls,
        starting_agent: Agent[Any],
        input: Any,
        *,
        budget: Budget | None = None,
        requests: Options | None = None,
        **named: Any,
    ) -> RunResult:
        if (owner := Owner.current()) is None:
            return await super().run(starting_agent, input, **named)
        run, agent = _prepare(owner, starting_agent, input, named, budget, requests)
        token = running.set(run)
        try:
            result = await super().run(agent, input, **named)
        except Exception as error:
            run.fail(error)
            raise
        finally:
            running.reset(token)
        await run.end()
        return result

    @classmethod
    def run_streamed(  # type: ignore[override]
        cls,
        starting_agent: Agent[Any],
        input: Any,
        context: Any = None,
        *,
        budget: Budget | None = None,
        requests: Options | None = None,
        **named: Any,
    ) -> RunResultStreaming:
        named["context"] = context
        if (owner := Owner.current()) is None:
            return super().run_streamed(starting_agent, input, **named)
        run, agent = _prepare(owner, starting_agent, input, named, budget, requests)
        (variables := copy_context()).run(running.set, run)
        result = variables.run(lambda: agents.Runner.run_streamed(agent, input, **named))
        theirs: Any = result.stream_events

        async def stream_events() -> AsyncIterator[agents.StreamEvent]:
            try:
                async with aclosing(theirs()) as events:
                    async for event in events:
                        yield event
            except Exception as error:
                run.fail(error)
                raise
            await run.end()

        vars(result)["stream_events"] = stream_events
        return result

    @classmethod
    def run_sync(cls, starting_agent: Agent[Any], input: Any, **named: Any) -> RunResult:
        if Owner.current() is not None:
            raise DefinitionError("`run_sync` can't store its work: use `await Runner.run(...)`")
        return super().run_sync(starting_agent, input, **named)
