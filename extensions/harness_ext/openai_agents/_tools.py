"""Makes each call of a function tool or an MCP tool, and each check of a guardrail, a step."""

import copy
import inspect
from contextlib import suppress
from typing import Any, TypeVar, Unpack

import agents
import msgspec
from agents import FunctionTool, Tool, ToolOriginType
from agents.tool import (
    get_function_tool_origin,
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
from pydantic import TypeAdapter

from harness import Context, DefinitionError, Failed, KeyConflict
from harness.extend import storable
from harness_ext._frameworks.run import Options, ToolTimeout, is_unsafe, settles, storing
from harness_ext._frameworks.values import freeze, is_same, thaw
from harness_ext.openai_agents._run import AgentRun, current_run

Guardrail = TypeVar("Guardrail")
_usage = TypeAdapter(agents.Usage)
_OPTIONS = "harness_options"
_WHOLE = "@openai_agents"
_BAD_ARGUMENTS = "Invalid JSON input"  # A subagent raises that class too, after its effects.
_RUN_HERE = (agents.ApplyPatchTool, agents.ComputerTool, agents.CustomTool, agents.LocalShellTool)


def options(tool: FunctionTool, **given: Unpack[Options]) -> FunctionTool:
    """Give a tool the options of `ctx.step`, such as `replay="safe"`, and return it."""
    if unknown := given.keys() - Options.__optional_keys__:
        known = ", ".join(sorted(Options.__optional_keys__))
        raise DefinitionError(f"{tool.name} has the unknown option {unknown.pop()!r}: use {known}")
    vars(tool)[_OPTIONS] = given
    return tool


def durable_tool(tool: Tool) -> Tool:
    """A copy whose calls are steps. A tool that the provider runs is part of its request."""
    if isinstance(tool, _RUN_HERE) or (isinstance(tool, agents.ShellTool) and tool.executor):
        raise DefinitionError(
            f"the calls of {tool.name}, a {type(tool).__name__}, can't be stored, so a restart "
            "would repeat them: offer it as a function tool"
        )
    if not isinstance(tool, FunctionTool):
        return tool

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        return await _call(tool, context, arguments)

    stand_in = object.__new__(type(tool))  # `copy` would rebuild its schema, at every turn.
    vars(stand_in).update(vars(tool))
    # The step asks for approval, and keeps the time, since that has to start after a yes.
    stand_in.on_invoke_tool, stand_in.needs_approval, stand_in.timeout_seconds = invoke, False, None
    stand_in.tool_input_guardrails = durable_guardrails(tool.tool_input_guardrails)
    stand_in.tool_output_guardrails = durable_guardrails(tool.tool_output_guardrails)
    return stand_in


def _origin_of(tool: FunctionTool) -> ToolOriginType | None:
    origin = get_function_tool_origin(tool)
    return origin.type if origin else None


def _is_as_written(tool: FunctionTool, args: dict[str, Any] | None) -> bool:
    """Whether a policy would see what the tool gets. The SDK asks for approval if not."""
    schema = tool.params_json_schema
    if _origin_of(tool) is ToolOriginType.MCP:  # Its server gets them unchanged.
        return args is not None
    if args is None or not Draft202012Validator(schema).is_valid(args):  # "9" may become 9.
        return False
    omitted = [each for name, each in schema.get("properties", {}).items() if name not in args]
    return not any(isinstance(each, dict) and "default" in each for each in omitted)


async def _options_of(
    tool: FunctionTool, context: ToolContext[Any], args: dict[str, Any] | None
) -> dict[str, Any]:
    hints, found = tool.mcp_annotations, dict[str, Any]()
    if hints and (hints.read_only_hint or hints.idempotent_hint):
        found = {"replay": "safe", "read_only": bool(hints.read_only_hint)}
    needed: Any = tool.needs_approval
    if callable(needed):
        needed = not _is_as_written(tool, args) or needed(context, args, context.tool_call_id)
        needed = await needed if inspect.isawaitable(needed) else needed
    found |= vars(tool).get(_OPTIONS, {})
    return found | ({"approval": True} if needed else {})


def _fits(tool: FunctionTool, args: dict[str, Any]) -> bool:
    """By its schema, which if strict requires every parameter and hides a default of None."""
    schema = tool.params_json_schema
    with suppress(Exception):  # The SDK takes any schema, and it is the tool that judges.
        left_out = {name: schema["properties"][name].get("default") for name in schema["required"]}
        return bool(Draft202012Validator(schema).is_valid(left_out | args))
    return True


async def _check_fit(run: AgentRun, tool: FunctionTool, id: str, args: dict[str, Any]) -> None:
    """Block the work if an unfinished call has arguments that fitted only its earlier tool."""
    if _origin_of(tool) is ToolOriginType.MCP or _fits(tool, args):
        return
    if (stored := run.ahead(run.turn, id, tool.name)) is None:
        await run.ctx.memo(await run.key(run.turn, id, "@invalid"), tool.name)
    elif not run.ahead(run.turn, id, "@invalid"):
        run.check_ended(stored)


async def _told_of(error: Exception, tool: FunctionTool, context: Any) -> str | None:
    """What the tool's `failure_error_function` tells the model, or None if it is to be raised."""
    return await maybe_invoke_function_tool_failure_error_function(
        function_tool=tool, context=context, error=error
    )


def _words_errors(tool: FunctionTool) -> bool:
    """Whether the SDK catches its errors. It doesn't for a `FunctionTool` that is built by hand."""
    return hasattr(tool.on_invoke_tool, "__agents_bind_function_tool__")


async def _invoke(
    tool: FunctionTool, context: ToolContext[Any], text: str, chosen: dict[str, Any]
) -> Any:
    """The SDK makes a result of a timeout or an error, which would hide that a call is in doubt."""

    async def only_bad_arguments(context: Any, error: Exception) -> Any:
        is_bad = isinstance(error, agents.ModelBehaviorError) and _BAD_ARGUMENTS in str(error)
        return await _told_of(error, tool, context) if is_bad else None

    hides_timeout = bool(tool.timeout_seconds) and tool.timeout_behavior != "raise_exception"
    if not is_unsafe(chosen):
        return await invoke_function_tool(function_tool=tool, context=context, arguments=text)
    (strict := copy.copy(tool)).timeout_behavior = "raise_exception"
    set_function_tool_failure_error_function(strict, only_bad_arguments)
    try:
        return await invoke_function_tool(function_tool=strict, context=context, arguments=text)
    except agents.ToolTimeoutError as error:
        if hides_timeout:
            raise ToolTimeout(str(error)) from error
        raise


async def _call(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> Any:
    run, id, args = current_run(), context.tool_call_id, None
    assert run is not None
    with suppress(msgspec.DecodeError, RecursionError):  # The tool itself says what is wrong.
        args = msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    is_agent = _origin_of(tool) is ToolOriginType.AGENT_AS_TOOL

    async def body(_: Context, given: dict[str, Any]) -> Any:
        text = arguments
        if given != (args or {}):
            context.tool_arguments = text = msgspec.json.encode(given).decode()
            if (refusal := await _refusal(tool, context)) is not None:
                return refusal
        total, used = context.usage, agents.Usage()
        context.usage = used if is_agent else total  # So that it can be stored with the result.
        try:
            output = await _invoke(tool, context, text, chosen)
        finally:
            context.usage = total
        # Hooks, `reconcile` and `inspect` deal in the bare value, if there is no more to store.
        if not _is_whole(value := _frozen(output)) and not used.requests:
            return value
        return {_WHOLE: value, "usage": _usage.dump_python(used, mode="json")}

    await _check_fit(run, tool, id, args or {})
    key, chosen = await run.key(run.turn, id, tool.name), await _options_of(tool, context, args)
    try:
        data, failure = await run.call(
            tool.name, id, key, body, args or {}, storing(chosen, _frozen), context.context
        )
    except Exception as error:
        passes = isinstance(error, DefinitionError | KeyConflict | agents.ToolTimeoutError)
        is_ours = settles(chosen) or (is_unsafe(chosen) and _words_errors(tool))
        if passes or not is_ours or not isinstance(failed := error.__context__, Failed):
            raise
        if (told := await _told_of(error, tool, context)) is None:
            raise
        # The SDK keeps an exception's own text from the model.
        ours = run.failure(id, tool.name, failed.outcome.replace(message=str(told), output=""))
        if failed.in_doubt and told == agents.default_tool_error_function(context, error):
            told = ours
        return await run.ctx.memo(key + ".told", storable(str(told)))
    if failure is not None:
        return failure
    if not _is_whole(data):
        return thaw(data)
    context.usage.add(_usage.validate_python(data["usage"]))
    return thaw(data[_WHOLE])


async def _refusal(tool: FunctionTool, context: ToolContext[Any]) -> str | None:
    """What a tool's guardrails say against arguments that a hook or a person has changed."""
    for guardrail in tool.tool_input_guardrails or ():
        assert isinstance(context.agent, agents.Agent)
        verdict = await guardrail.run(agents.ToolInputGuardrailData(context, context.agent))
        if verdict.behavior["type"] == "raise_exception":
            raise agents.ToolInputGuardrailTripwireTriggered(guardrail, verdict)
        if verdict.behavior["type"] == "reject_content":
            return verdict.behavior["message"]
    return None


def _frozen(output: Any) -> Any:
    """A result that wouldn't come back the same is stored as the text that the model reads."""
    with suppress(ValueError):
        back = thaw(frozen := freeze(output))
        if is_same(back, output) or str(back) == str(output):
            return frozen
    return freeze(str(output))


def _is_whole(data: Any) -> bool:
    return isinstance(data, dict) and _WHOLE in data


def durable_guardrails(guardrails: list[Guardrail] | None) -> list[Guardrail]:
    """Copies whose verdicts are stored, so that a rerun is never judged otherwise."""
    return [_durable_guardrail(each) for each in guardrails or ()]


def _durable_guardrail(guardrail: Any) -> Any:
    name, check = guardrail.get_name(), guardrail.guardrail_function

    async def verdict(*args: Any) -> Any:
        return await found if inspect.isawaitable(found := check(*args)) else found

    async def stored(first: Any, *rest: Any) -> Any:
        if (run := current_run()) is None:
            return await verdict(first, *rest)
        context = first if rest else first.context  # A tool's guardrail gets all in one.

        async def body(*_: object) -> Any:
            return freeze(vars(await verdict(first, *rest)))

        call = None if rest else f"{run.turn}.{context.tool_call_id}"
        key = await run.key(type(guardrail).__name__, call, name)
        kind = agents.GuardrailFunctionOutput if rest else agents.ToolGuardrailFunctionOutput
        return kind(**thaw(await run.step(name, key, body, deps=context.context)))

    stand_in = copy.copy(guardrail)
    stand_in.name, stand_in.guardrail_function = name, stored
    return stand_in
