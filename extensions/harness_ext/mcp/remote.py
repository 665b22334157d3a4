"""One of a server's tools, as a tool of the harness."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import msgspec

from harness import Context, Failed, Outcome, Retry, Tool
from harness.agent import agent_of
from harness.extend import Duration, needs_extra
from harness_ext.mcp.asking import Asker
from harness_ext.mcp.connection import IN_DOUBT, NEVER_RAN, NO_EFFECT, Connection
from harness_ext.mcp.errors import CallRefused, ConnectionLost, ServerUnavailable, ToolError
from harness_ext.mcp.results import CONTENT, Result, Shown, is_json
from harness_ext.mcp.wire import Message

with needs_extra("mcp"):
    from mcp import types

_ROUNDS_MAX = 50
_STATE_REFUSED = re.compile(r"CallRefused.*request.?state", re.IGNORECASE)
_MESSAGE_CHARS_KEPT = 1000  # A longer one may be cut, so it goes to the output too.


class AsksFirst(CallRefused):
    """The server has a question. The next attempt waits for the answer, through any restart."""


@attrs.frozen
class Policy:
    """What the host allows one tool."""

    safe: bool
    read_only: bool
    approval: bool
    timeout: Duration | None

    @property
    def sending(self) -> dict[str, Any]:
        """The options of a tool whose body sends the call."""
        # An unsafe call is sent again only if it is known never to have run.
        again = (AsksFirst, ServerUnavailable, *([ConnectionLost] if self.safe else []))
        retry, replay = Retry(4, delay=0.25, factor=4, on=again), "safe" if self.safe else "unsafe"
        return {"replay": replay, "retry": retry, "timeout": self.timeout}


class RemoteTool(Tool[..., Any]):
    """Its result is structured if the server declares an output schema, and `Shown` if not.

    A restart ends an unsafe call that waits for a person. So once a tool has asked a question,
    `on_question` installs it again with none. It is then safe, and `round` does the sending.
    """

    def __init__(
        self,
        connection: Connection,
        listed: types.Tool,
        name: str,
        policy: Policy,
        on_question: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self.listed, self._connection, self._on_question = listed, connection, on_question
        self._safe = policy.safe
        self.result_schema = schema = listed.output_schema or {}
        # Servers wrap what isn't an object in one, as the protocol long required.
        fields = schema.get("properties")
        self._wraps = isinstance(fields, dict) and [*fields] == ["result"]
        if self._wraps and isinstance(inner := schema["properties"]["result"], dict):
            self.result_schema = {"$defs": schema.get("$defs"), **inner}
        self.round: Tool[..., Message] | None = None
        options = policy.sending
        if on_question is None:
            self.round = Tool(self._send, name=f"{name}.round", callers="code", **options)
            self.round.read_only, options = policy.read_only, {"replay": "safe"}
        super().__init__(
            self._structured if listed.output_schema else self._unstructured,
            name=name,
            description=listed.description or listed.title or "",
            schema=listed.input_schema,
            read_only=policy.read_only,
            approval=policy.approval,
            **options,
        )

    async def _unstructured(self, ctx: Context, args: dict[str, Any]) -> Shown:
        return (await self._result(ctx, args)).shown()

    async def _structured(self, ctx: Context, args: dict[str, Any]) -> Any:
        result = await self._result(ctx, args)
        value, beside = result.structured, result.beside()
        if value is None or (beside and self._is_for_a_model(ctx)):
            return msgspec.to_builtins(result.shown())
        wrapped = self._wraps and isinstance(value, dict) and [*value] == ["result"]
        if wrapped and all(map(is_json, beside)):
            # An SDK's own spelling of the value, which mustn't change the result's shape.
            ctx.output("\n".join(part.text for part in beside))  # type: ignore[union-attr]
            return value["result"]
        if not beside:
            return value
        whole = value if isinstance(value, dict) and CONTENT not in value else {"result": value}
        return whole | {CONTENT: msgspec.to_builtins(beside)}

    def _is_for_a_model(self, ctx: Context) -> bool:
        caller = ctx.harness.registry.definitions.get(ctx.caller.name) if ctx.caller else None
        return isinstance(caller, ByName) or agent_of(caller) is not None

    async def _result(self, ctx: Context, args: dict[str, Any]) -> Result:
        asked = await ctx.memo("asked", Message()) if await ctx.child("asked") else None
        if self._on_question is None:
            return Result(await self._converse(ctx, args, asked))
        if not _wants_input(reply := asked or await self._send(ctx, args)):
            return Result(reply)
        await ctx.memo("asked", reply)
        await self._on_question()
        raise AsksFirst(f"{self.name} has a question")

    async def _converse(self, ctx: Context, args: dict[str, Any], reply: Message | None) -> Message:
        assert self.round is not None
        asker = Asker(ctx, self._connection.name)
        for number in range(1, _ROUNDS_MAX + 1):
            answers, state = {}, reply and reply.get("requestState")
            for key, request in sorted(((reply and reply.get("inputRequests")) or {}).items()):
                if request.get("method") != "elicitation/create":
                    raise ToolError(f"it needs {request.get('method')}, which isn't bridged")
                answer = await asker.ask(types.ElicitRequest.model_validate(request).params)
                answers[key] = answer.model_dump(by_alias=True, exclude_none=True)
            if reply and not answers:  # It is busy, and wants to be asked again.
                await ctx.sleep(min(number / 10, 2), key=f"pause-{number}")
            try:
                reply = await ctx.call(self.round(args, answers, state), key=f"round-{number}")
            except Failed as failure:
                if state is None or not _STATE_REFUSED.match(failure.message):
                    raise
                # It has expired, or went with the server's process. The answers still stand.
                asker, reply = Asker(ctx, self._connection.name), None
                continue
            if not _wants_input(reply):
                return reply
        raise ToolError(f"it still wants input after {_ROUNDS_MAX} rounds")

    async def _send(
        self,
        ctx: Context,
        arguments: dict[str, Any],
        answers: dict[str, Any] | None = None,
        state: str | None = None,
    ) -> Message:
        """Send one round of a call."""
        reply = await self._connection.call(ctx, self.listed.name, arguments, answers, state)
        if reply.get("isError") not in (True, "true"):
            return reply
        text, meta = Result(reply).text() or "it gave no reason", reply.get("_meta")
        if len(text) > _MESSAGE_CHARS_KEPT:
            ctx.output(text)
        meta = meta if isinstance(meta, dict) else {}
        if meta.get(IN_DOUBT) is True:
            # A safe call has no doubt of its own, but shares that of the failure behind it.
            theirs = Outcome[Any]("failed", code="error", message=text, id=ctx.id, in_doubt=True)
            raise ToolError(text) from (Failed(theirs) if self._safe else None)
        no_effect = meta.get(NO_EFFECT) is True
        raise (CallRefused if no_effect or NEVER_RAN.match(text) else ToolError)(text)


class ByName(Tool[..., Shown]):
    """The tool through which a model calls any of a server's."""


def _wants_input(reply: Message) -> bool:
    return reply.get("resultType") == "input_required"
