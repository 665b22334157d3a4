"""Runs each of Pydantic AI's durable operations as a step."""

import copy
import re
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal, cast

from pydantic import ConfigDict, TypeAdapter
from pydantic_ai import RunContext, ToolFailed, durable_exec
from pydantic_ai.durable_exec import JSON_CODEC, DurableOperation
from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RunUsage

from harness import Context
from harness_ext._frameworks.ledger import Exchange, Listed
from harness_ext._frameworks.run import Options, ToolTimeout, is_unsafe, storing
from harness_ext._frameworks.values import plain
from harness_ext.pydantic_ai import _asking, _transcript
from harness_ext.pydantic_ai._run import AgentRun

Operation = DurableOperation[Any, Any, Any]
exchanges = ContextVar[Exchange]("the request that is being made")
_inside = ContextVar[str | None]("the run whose operation this is", default=None)
_WHOLE = "@pydantic_ai"
_TIMED_OUT = re.compile(r"Timed out after \S+ seconds\.")  # The only sign that a toolset gives.
_NO_FILES: dict[str, Any] = {"content_file_digests": []}
_results = TypeAdapter[Any](durable_exec.CallToolResult, config=ConfigDict(ser_json_bytes="base64"))


def is_in_a_step_of(run: RunContext[Any]) -> bool:
    """Whether a step of this run holds the result of the running code."""
    return run.run_id == _inside.get()


class Backend(durable_exec.DurableOperationBackend[Any]):
    """`run_of` finds the run that an operation belongs to."""

    def __init__(
        self,
        run_of: Callable[[RunContext[Any]], AgentRun],
        spec: durable_exec.DurabilityEngineSpec,
        requests: Options | None,
    ) -> None:
        self.run_of, self.spec, self.requests = run_of, spec, requests

    def bind(self, operation: Operation) -> "_Bound":
        return _Bound(self, operation)

    def config_for_tool(
        self, operation: Operation, *, tool: Any, tool_name: str
    ) -> dict[str, Any] | Literal[False]:
        metadata = (tool.tool_def.metadata if tool else None) or {}
        hints = metadata.get("annotations") or {}  # An MCP server's, under either spelling.
        reads = hints.get("readOnlyHint") or hints.get("read_only_hint")
        safe = reads or hints.get("idempotentHint") or hints.get("idempotent_hint")
        hinted = {"replay": "safe", "read_only": bool(reads)} if safe else {}
        return cast(dict[str, Any], metadata.get("harness", hinted))

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


class _Bound:
    def __init__(self, backend: Backend, operation: Operation) -> None:
        self._backend, self.operation = backend, operation

    async def __call__(self, params: Any, *, config: Any = None) -> Any:
        about, operation = getattr(params, "ctx", None) or params.run_context, self.operation
        if is_in_a_step_of(about):
            return await operation.handler(params)
        run, ran = self._backend.run_of(about), False

        async def perform(params: Any) -> Any:
            nonlocal ran
            ran = True
            _inside.set(about.run_id)
            with durable_exec.durable_unit_scope():
                return await operation.handler(params)

        match id := operation.operation_id:
            case durable_exec.ModelRequestId():
                result = await self._request(run, params, id.model_name, perform)
            case durable_exec.ToolsetCallToolId():
                result = await self._call(run, params, config or {}, perform)
            case _:
                if isinstance(id, durable_exec.ToolsetValidateToolArgumentsId):
                    run.checks[about.tool_call_id] = operation, params

                async def body(*_: object) -> Any:
                    return operation.result_codec.dump(await perform(params))

                name, source = _name_of(id)
                key = await run.key(about.run_step, about.tool_call_id, source, name)
                data = await run.step(name, key, body, deps=about.deps)
                result = operation.result_codec.load(data)
        durable_exec.record_durable_unit(executed=ran)
        return result

    async def _request(
        self, run: AgentRun, params: Any, name: str, perform: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        codec, about = self.operation.result_codec, params.run_context
        result = sent = None
        run.turn = about.run_step
        run.check_reached(run.turn)

        async def send(exchange: Exchange) -> Any:
            nonlocal result, sent
            exchanges.set(exchange)
            sent = codec.dump(result := await perform(params))
            _transcript.close(exchange, getattr(result, "response", result))
            return sent

        data = await run.request(
            await run.key(about.run_step, about.tool_call_id, "request"),
            Listed(name, about.model.system),
            lambda: _transcript.news(run, params.messages[-1]),
            len(params.messages),
            send,
            self._backend.requests,
            about.deps,
        )
        result = result if data == sent else codec.load(data)
        response = cast(ModelResponse, getattr(result, "response", result))
        calls = {call.tool_call_id: call.tool_name for call in response.tool_calls}
        run.expect(about.run_step, calls)
        run.tokens = response.usage.total_tokens
        run.stamp(about.messages, response.timestamp)
        return result

    async def _call(
        self, run: AgentRun, params: Any, options: Any, perform: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        codec, about, shown = self.operation.result_codec, params.ctx, plain(params.tool_args)
        check = run.checks.pop(about.tool_call_id, None)

        async def body(_: Context, args: dict[str, Any]) -> Any:
            # A subagent counts in a copy, so that its share can be stored with the result.
            before, usage = copy.copy(about.usage), copy.copy(about.usage)
            call = replace(params, ctx=copy.copy(about))
            call.ctx.usage = usage
            if changes := {name: new for name, new in args.items() if new != shown.get(name)}:
                call = replace(call, tool_args=params.tool_args | changes)
                if (toolset := getattr(call, "tool", None) and call.tool.toolset) is not None:
                    call = await durable_exec.revalidate_function_call(
                        toolset, call, engine_spec=self._backend.spec
                    )
                if check is not None:  # The tool's `args_validator` saw only the model's arguments.
                    _inside.set(about.run_id)
                    again = replace(check[1], tool_args=call.tool_args, ctx=call.ctx)
                    if (verdict := await check[0].handler(again)).kind != "tool_return":
                        return {_WHOLE: codec.dump(verdict)}
            data = _dumped(await perform(call), codec)
            asks_again = data["kind"] == "model_retry" and is_unsafe(options)
            if asks_again and _TIMED_OUT.fullmatch(data["message"]):
                raise ToolTimeout(data["message"])
            if usage != before:
                return {_WHOLE: data, "usage": JSON_CODEC.dump(RunUsage, usage - before)}
            return _bare(data)

        def found(result: Any) -> Any:
            return _bare(
                _dumped(replace(_results.validate_python(_whole(None)), result=result), codec)
            )

        id = about.tool_call_id or ""
        called = run.called.get(id, params.name)
        if not run.ahead(about.run_step, id, called):
            _asking.defer_as_before(run, about.run_step, id)
        key = await run.key(about.run_step, id, called)
        data, failure = await run.call(
            params.name, id, key, body, shown, storing(options, found), about.deps
        )
        if failure is not None:
            raise ToolFailed(failure)
        if not _is_whole(data):
            return codec.load(_whole(data))
        if "usage" in data:
            about.usage.incr(JSON_CODEC.load(RunUsage, data["usage"]))
        return codec.load(data[_WHOLE])


def _dumped(outcome: Any, codec: Any) -> dict[str, Any]:
    """With the result as the model reads it. The codec would drop its aliases, and refuse bytes."""
    data = _results.dump_python(replace(outcome, side_effects=None), mode="json", by_alias=True)
    if outcome.side_effects is not None:  # Only the codec knows the classes of their events.
        rest = replace(_results.validate_python(_whole(None)), side_effects=outcome.side_effects)
        data["side_effects"] = codec.dump(rest)["side_effects"]
    return cast(dict[str, Any], data)


def _bare(data: dict[str, Any]) -> Any:
    """Hooks and `inspect` deal in the bare value, if there is no more to store."""
    is_bare = _NO_FILES | data == _whole(data.get("result"))
    return data["result"] if is_bare and not _is_whole(data["result"]) else {_WHOLE: data}


def _whole(result: Any) -> dict[str, Any]:
    return {"kind": "tool_return", "result": result, **_NO_FILES}


def _is_whole(data: Any) -> bool:
    return isinstance(data, dict) and _WHOLE in data


_NAMES = {
    durable_exec.EventStreamHandlerId: "handle_event",
    durable_exec.ModelCancelSuspendedResponseId: "cancel_response",
    durable_exec.ModelCompactMessagesId: "compact_messages",
    durable_exec.ModelCountTokensId: "count_tokens",
    durable_exec.ToolsetGetInstructionsId: "get_instructions",
    durable_exec.ToolsetGetToolsId: "list_tools",
    durable_exec.ToolsetValidateToolArgumentsId: "validate_arguments",
}


def _name_of(id: durable_exec.DurableOperationId) -> tuple[str, str | None]:
    """The name of an operation's step, and the capability or toolset that it comes from."""
    if isinstance(id, durable_exec.CapabilityOperationId):
        return id.operation, id.capability_id
    return _NAMES.get(type(id), type(id).__name__), getattr(id, "toolset_id", None)
