"""One way to write an agent on either framework, with a model that follows a script.

A script has a line for each reply: text, a list of (tool, arguments), an exception, or an async
function that gives one of those. Each reply uses 100 tokens of input and 20 of output.
"""

import asyncio
import json

import agents
import pydantic_ai
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from harness import Extension
from harness_ext import openai_agents
from harness_ext.pydantic_ai import Durable


class Driver:
    """`requests` has the results that the model saw in each request."""

    def __init__(self, script=(), tools=(), *, name="clerk", model=None, stream=False, **options):
        self.turns_max = options.pop("turns_max", None)
        self.script, self.requests, self.stream, self.options = script, [], stream, options
        self.agent = self.build(name, model, [self.tool(*each) for each in map(marked, tools)])

    async def line(self, turn, told):
        self.requests.append(told)
        line = self.script[turn]
        line = await line(told) if callable(line) else line
        if isinstance(line, Exception):
            raise line
        return line

    def app(self, **options):
        app = Extension("desk")

        @app.tool(replay="safe", **options)
        async def support(prompt: str = "Help.") -> str:
            return await self.run(prompt)

        self.support = support
        return app


def marked(tool):
    return tool if isinstance(tool, tuple) else (tool, {})


class Pydantic(Driver):
    def tool(self, fn, options):
        options = dict(options)
        approval = options.pop("needs_approval", False)
        own = {"requires_approval": approval, "timeout": options.pop("own_timeout", None)}
        return pydantic_ai.Tool(fn, metadata={"harness": options}, **own)

    def build(self, name, model, tools):
        model = model or FunctionModel(self.respond, stream_function=self.pieces, model_name="m")
        durable = Durable(stream=self.stream, **self.options)
        return pydantic_ai.Agent(model, name=name, tools=tools, capabilities=[durable])

    async def respond(self, messages, info):
        turn = sum(isinstance(each, ModelResponse) for each in messages)
        parts = [part for message in messages for part in message.parts]
        told = [str(part.content) for part in parts if isinstance(part, ToolReturnPart)]
        if isinstance(line := await self.line(turn, told), str):
            parts = [TextPart(line)]
        else:
            parts = [ToolCallPart(*call, f"c{turn}-{n}") for n, call in enumerate(line)]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=100, output_tokens=20))

    async def pieces(self, messages, info):
        for n, part in enumerate((await self.respond(messages, info)).parts):
            if isinstance(part, TextPart):
                for word in part.content.splitlines(keepends=True):
                    yield word
                    await asyncio.sleep(0.1)
            else:
                call = part.tool_name, json.dumps(part.args)
                yield {n: DeltaToolCall(*call, tool_call_id=part.tool_call_id)}

    async def run(self, prompt):
        self.result = await self.agent.run(
            prompt, usage_limits=pydantic_ai.UsageLimits(request_limit=self.turns_max)
        )
        self.usage = self.result.usage
        return self.result.output


class Scripted(agents.Model):
    """The SDK's own scripted model keeps its place in memory, which a rerun would upset."""

    model = "m"

    def __init__(self, driver):
        self.driver = driver

    async def scripted(self, input):
        items = [] if isinstance(input, str) else input
        start = max((n for n, item in enumerate(items) if item.get("role") == "user"), default=0)
        results = [item for item in items[start:] if item.get("type") == "function_call_output"]
        turn = len({item["call_id"].partition("-")[0] for item in results})
        self.driver.input = input
        if isinstance(line := await self.driver.line(turn, [r["output"] for r in results]), str):
            output = [assistant_message(line)]
        else:
            tag = f"c{start}.{turn}"
            output = [function_call(*call, call_id=f"{tag}-{n}") for n, call in enumerate(line)]
        usage = agents.Usage(requests=1, input_tokens=100, output_tokens=20, total_tokens=120)
        return ScriptedModel([ModelStep(output=output, usage=usage)])

    async def get_response(self, system_instructions, input, *args, **named):
        model = await self.scripted(input)
        return await model.get_response(system_instructions, input, *args, **named)

    async def stream_response(self, system_instructions, input, *args, **named):
        model = await self.scripted(input)
        async for event in model.stream_response(system_instructions, input, *args, **named):
            if event.type != "response.output_text.delta":
                yield event
                continue
            for word in event.delta.splitlines(keepends=True):
                yield event.model_copy(update={"delta": word})
                await asyncio.sleep(0.1)


class OpenAI(Driver):
    def tool(self, fn, options):
        if isinstance(fn, agents.FunctionTool):
            return fn
        options = dict(options)
        approval = options.pop("needs_approval", False)
        own = {"needs_approval": approval, "timeout": options.pop("own_timeout", None)}
        tool = agents.function_tool(fn, failure_error_function=None, **own)
        return openai_agents.options(tool, **options)

    def build(self, name, model, tools):
        return agents.Agent(name, model=model or Scripted(self), tools=tools)

    async def run(self, prompt, **named):
        named |= {
            "max_turns": self.turns_max,
            "run_config": {"tracing_disabled": True},
            **self.options,
        }
        if self.stream:
            self.result = openai_agents.Runner.run_streamed(self.agent, prompt, **named)
            self.events = [event async for event in self.result.stream_events()]
        else:
            self.result = await openai_agents.Runner.run(self.agent, prompt, **named)
        self.usage = self.result.context_wrapper.usage
        return self.result.final_output
