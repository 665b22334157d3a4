"""The capability that makes an agent of Pydantic AI durable."""

import uuid
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from pydantic_ai import (
    AbstractToolset,
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    RunContext,
    ToolCallPart,
    ToolDefinition,
    UnexpectedModelBehavior,
    UserError,
    durable_exec,
)
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, WrapRunHandler
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.wrapper import WrapperModel

from harness import DefinitionError
from harness.agent import Budget, Reasoning
from harness.extend import current_context
from harness_ext._frameworks.inputs import Given
from harness_ext._frameworks.run import Options, Owner
from harness_ext.pydantic_ai import _asking, _validating
from harness_ext.pydantic_ai._backend import Backend, exchanges, is_in_a_step_of
from harness_ext.pydantic_ai._run import AgentRun
from harness_ext.pydantic_ai._stream import pieces_of

Deps = TypeVar("Deps")
_UNKNOWN = "Unknown tool name"  # The only sign of why a run has used up its retries.
_running = ContextVar[AgentRun]("the run that is in progress")


class Durable(durable_exec.BaseDurabilityCapability[Deps]):
    """Inside a harness, it stores each request and each call. Outside one, it does nothing.

    A tool takes the options of `ctx.step` as `metadata={"harness": {...}}`, and the model's
    requests take them as `requests`. With `stream`, watchers get each reply's text as it comes.
    Without `ask`, deferred calls end the run as `DeferredToolRequests`, and don't become questions.
    """

    engine_spec = durable_exec.DurabilityEngineSpec(
        engine_name="Harness",
        durable_unit_noun="step",
        durable_container_noun="tool or phase",
        codec=durable_exec.JSON_CODEC,
        tool_config_key="harness",
    )
    _records_wrapper_toolset_leaves = True

    def __init__(
        self,
        *,
        budget: Budget | None = None,
        requests: Options | None = None,
        stream: bool = False,
        ask: bool = True,
        event_stream_handler: EventStreamHandler[Deps] | None = None,
        models: Mapping[str, Model] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._budget, self._requests, self._streams, self._asks = budget, requests, stream, ask
        self._models_in_use = WeakValueDictionary[str | None, Model]()

    def for_agent(self, agent: AbstractAgent[Deps, Any]) -> AbstractCapability[Deps]:
        given = self.name
        self.name = given or agent.name or "agent"
        try:
            return super().for_agent(agent)
        finally:
            self.name = given

    @property
    def in_durable_context(self) -> bool:
        return current_context() is not None

    def get_durable_operation_backend(self) -> Backend:
        return Backend(self._run_of, self.engine_spec, self._requests)

    def get_default_run_id(self) -> str | None:
        if (owner := Owner.current()) is None:
            return None
        place = f"{owner.keys.visit}.{len(owner.runs)}"
        id = str(uuid.uuid5(uuid.UUID(owner.ctx.idempotency_key), place))
        # The hooks that follow run in tasks of their own, and so can't tell.
        owner.runs[id] = owner.keys.in_order
        return id

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return durable_exec.conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def get_run_start_time(self, run_id: str) -> datetime | None:
        if (owner := Owner.current()) is None:
            return None
        return await owner.ctx.memo(f"started.{owner.keys.visit}.{run_id}", datetime.now(UTC))

    def _run_of(self, ctx: RunContext[Any]) -> AgentRun:
        owner = cast(Owner, Owner.current())
        if isinstance(in_order := owner.runs.get(ctx.run_id, False), bool):
            earlier = [[getattr(part, "content", None) for part in m.parts] for m in ctx.messages]
            given = Given((ctx.prompt, earlier), ctx.deps)
            owner.runs[ctx.run_id] = AgentRun(owner, self.name, self._budget, given, in_order)
        return cast(AgentRun, owner.runs[ctx.run_id])

    async def wrap_run(
        self, ctx: RunContext[Deps], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        token = _running.set(run := self._run_of(ctx))
        run.handlers = {
            each.name
            for each in ctx.capabilities.values()
            if isinstance(each, HandleDeferredToolCalls)
        }
        try:
            with durable_exec.replay_scope():
                result = await super().wrap_run(ctx, handler=handler)
        except Exception as error:
            if isinstance(error, UnexpectedModelBehavior) and _UNKNOWN in str(error.__cause__):
                run.check_reached(run.turn + 1)
            run.fail(error)
            raise
        finally:
            _running.reset(token)
            run.stamp(ctx.messages)
        run.stamp(result.all_messages())
        await run.end()
        return result

    async def wrap_tool_validate(
        self,
        ctx: RunContext[Deps],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: str | dict[str, Any],
        handler: Callable[[str | dict[str, Any]], Awaitable[dict[str, Any]]],
    ) -> dict[str, Any]:
        if not self.in_durable_context or is_in_a_step_of(ctx):
            return await handler(args)
        run = self._run_of(ctx)
        return await _validating.as_before(run, ctx.run_step, call, lambda: handler(args))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Deps], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not (self._asks and self.in_durable_context):
            return None
        return await _asking.resolve(self._run_of(ctx), ctx.run_step, requests)

    def external_event_waiter(self) -> durable_exec.ExternalEventWaiter:
        return _asking.Waiter(_running.get)

    async def durable_sleep(self, seconds: float) -> None:
        run = _running.get()
        try:
            await run.ctx.sleep(max(seconds, 0), key=await run.key("sleep"))
        except DefinitionError:  # An unsafe tool has no stored waits, and no rerun to need one.
            await super().durable_sleep(seconds)

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return super().has_wrap_run_event_stream or (self._streams and self.in_durable_context)

    def _model_stream_event_handler(self) -> EventStreamHandler[Deps]:
        async def published(events: AsyncIterable[Any]) -> AsyncIterator[AgentStreamEvent]:
            async for event in events:
                for piece in pieces_of(event):
                    exchanges.get().hear(piece.text, reasoning=isinstance(piece, Reasoning))
                yield event

        async def handle(ctx: RunContext[Deps], events: AsyncIterable[AgentStreamEvent]) -> None:
            passing = published(events)
            if self._event_stream_handler is not None:
                await self._event_stream_handler(ctx, passing)
            async for _ in passing:
                pass

        return handle

    # Other engines send steps to workers, so the base takes only the toolsets and models that it
    # has been given names for. A step here is a closure, so any will do.

    def _wrap_and_register_leaf(self, ts: AbstractToolset[Deps]) -> AbstractToolset[Deps]:
        return ts if ts._explicit_id is None else super()._wrap_and_register_leaf(ts)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Deps]) -> AbstractToolset[Deps] | None:
        known = super().get_wrapper_toolset(toolset)
        if not self.in_durable_context:
            return known

        def stored(leaf: AbstractToolset[Deps]) -> AbstractToolset[Deps]:
            if isinstance(leaf, ExternalToolset):
                return leaf
            return self._wrap_leaf_toolset(leaf) or self._build_function_toolset(cast(Any, leaf))

        return (known or toolset).visit_and_replace(stored)

    def _in_use(self, model: Model) -> str:
        self._models_in_use[key := f"in use:{id(model)}"] = model
        return key

    def _model_id_for_request(
        self, ctx: RunContext[Deps], request_context: ModelRequestContext
    ) -> str | None:
        if isinstance(request_context.model, WrapperModel):  # The step wraps the model itself.
            return super()._model_id_for_request(ctx, request_context)
        return self._in_use(request_context.model)  # By name, each request would connect anew.

    def _find_model_id(self, model: Model) -> str | None:
        try:
            return super()._find_model_id(model)
        except UserError:
            return self._in_use(model)

    def _registered_model_id(self, model: Model) -> tuple[bool, str | None]:
        if self._models_in_use.get(key := f"in use:{id(model)}") is model:
            return True, key
        return super()._registered_model_id(model)

    async def _resolve_model_for_request(
        self, model_id: str | None, run_context: RunContext[Deps]
    ) -> Model:
        in_use = self._models_in_use.get(model_id)
        return in_use or await super()._resolve_model_for_request(model_id, run_context)
