"""A harness's tools, offered to MCP clients."""

import base64
import functools
import hashlib
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec

from harness import DefinitionError, Failed, Handle, Harness, HarnessError, Outcome, Tool
from harness.agent import Document, Image, Text, Toolbox, ToolCall, name_of, result_of
from harness.extend import Definition, needs_extra, schema_of
from harness_ext.mcp.connection import IDEMPOTENCY_KEY, IN_DOUBT, NO_EFFECT
from harness_ext.mcp.effects import had_no_effect

with needs_extra("mcp"):
    import anyio
    from mcp import MCPError, types
    from mcp.server import Server, ServerRequestContext
    from mcp.server.request_state import authenticated_principal

_REPORT_SECONDS = 0.1
_REPORT_CHARS_MAX = 1000
_SECRET_KEY_CHARS_MIN = 32
ClientOf = Callable[[ServerRequestContext[Any]], str | None]


def _by_credentials(ctx: ServerRequestContext[Any]) -> str | None:
    headers = getattr(ctx.request, "headers", {})
    return authenticated_principal(ctx) or headers.get("authorization") or headers.get("x-api-key")


def as_server(
    h: Harness,
    tools: Iterable[Any],
    *,
    name: str = "harness",
    client_of: ClientOf = _by_credentials,
) -> Server[Any]:
    """An SDK server whose every call is durable work in `h`. It can reach only `tools`.

    `tools` are what an agent can list: tools, task classes, agents, or their names. Each client
    that `client_of` tells apart has idempotency keys of its own.
    """
    offer = _Offer(h, [name_of(each, name) for each in tools], client_of)
    return Server(name, on_list_tools=offer.list_tools, on_call_tool=offer.call_tool)


class _Offer:
    def __init__(self, h: Harness, names: list[str], client_of: ClientOf) -> None:
        self._h, self._names, self._client_of = h, names, client_of
        self._waiting = Counter[str]()  # The requests for each id.
        self._known = Toolbox(names, h.registry.definitions, None)
        if self._known.missing:
            raise DefinitionError(f"can't offer {self._known.missing[0]}: it is not installed")

    @property
    def _toolbox(self) -> Toolbox:
        if self._known.source is not self._h.registry.definitions:
            self._known = Toolbox(self._names, self._h.registry.definitions, None)
        return self._known

    async def list_tools(self, ctx: object, params: object) -> types.ListToolsResult:
        toolbox, tools = self._toolbox, []
        for spec in toolbox.specs:
            definition = toolbox.definitions[spec.name]
            # Not `idempotent_hint`: a replay is safe under one key, and a repeat has another.
            read_only = isinstance(definition, Tool) and definition.read_only
            tools.append(
                types.Tool(
                    name=spec.name,
                    description=spec.description,
                    input_schema=spec.schema,
                    output_schema=_output_schema(definition)[0],
                    annotations=types.ToolAnnotations(read_only_hint=read_only),
                )
            )
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        toolbox = self._toolbox
        if (definition := toolbox.definitions.get(params.name)) is None:
            raise MCPError(types.INVALID_PARAMS, f"there is no tool {params.name!r:.100}")
        id, code = self._id_of(ctx), types.INVALID_REQUEST
        work = toolbox.call_of(params.name, msgspec.json.encode(params.arguments or {}).decode())
        try:
            asked_before = self._h.record(id) is not None
            with anyio.CancelScope(shield=True):  # Or a cancellation could miss the new work.
                handle = await self._h.start(work, id=id)
            code = types.INTERNAL_ERROR  # A client takes the other to mean that nothing has run.
            outcome = await self._see_through(ctx, handle, asked_before)
        except Failed as refusal:
            outcome = refusal.outcome
        except HarnessError as error:
            raise MCPError(code, str(error)) from None
        return self._result(outcome, definition)

    def _id_of(self, ctx: ServerRequestContext[Any]) -> str:
        key = dict[str, Any](ctx.meta or {}).get(IDEMPOTENCY_KEY) or uuid.uuid4().hex
        if not isinstance(key, str):
            raise MCPError(types.INVALID_PARAMS, f"{IDEMPOTENCY_KEY} must be a string")
        if client := self._client_of(ctx):
            return f"mcp.{hashlib.sha256(client.encode()).hexdigest()[:32]}-{key}"
        # Not by session: a client that lost its own would repeat the call in the next.
        if ctx.request is not None and len(key) < _SECRET_KEY_CHARS_MIN:
            raise MCPError(
                types.INVALID_PARAMS,
                f"another client could use the same {IDEMPOTENCY_KEY}: sign in, or send a random "
                f"one of at least {_SECRET_KEY_CHARS_MIN} characters, such as a UUID",
            )
        return f"mcp-{key}"

    async def _see_through(
        self, ctx: ServerRequestContext[Any], handle: Handle[Any], asked_before: bool
    ) -> Outcome[Any]:
        """Wait for the work, with one retry if it had failed or been cancelled by this time."""
        record = self._h.record(handle)
        again = asked_before and record is not None and record.stopping
        self._waiting[handle.id] += 1
        try:
            outcome = await self._wait(ctx, handle)
            if not again or outcome.status == "completed" or self._stands(handle):
                return outcome
            try:
                with anyio.CancelScope(shield=True):
                    await self._h.retry(handle)  # With no consent, it repeats no effect.
            except HarnessError as refusal:
                if (outcome := await self._wait(ctx, handle)).status == "completed":
                    return outcome  # Another request has retried it.
                why = f"This is the stored failure, since on the server {refusal}"
                return outcome.replace(message=f"{outcome.message}\n{why}")
            return await self._wait(ctx, handle)
        except anyio.get_cancelled_exc_class():
            if self._waiting[handle.id] == 1:  # A lost request may end after its successor came.
                with anyio.CancelScope(shield=True), suppress(HarnessError):
                    await self._h.abort(handle, reason="leftover")  # A closing harness refuses.
            raise
        finally:
            self._waiting -= Counter([handle.id])

    def _stands(self, handle: Handle[Any]) -> bool:
        """Whether an operator aborted the call, or a hook refused its result after its effect."""
        if (record := self._h.record(handle)) is None:
            return False
        if record.abort_reason is not None:
            return record.abort_reason == "requested"
        return record.effect == "certain" and not record.settled

    async def _wait(self, ctx: ServerRequestContext[Any], handle: Handle[Any]) -> Outcome[Any]:
        last, reports = "", 0
        while True:
            with anyio.move_on_after(_REPORT_SECONDS):
                return await handle.outcome()
            if (news := self._news(handle.id)) and news != last:
                last, reports = news, reports + 1
                await ctx.session.report_progress(reports, None, news[:_REPORT_CHARS_MAX])

    def _news(self, id: str) -> str:
        """What the work waits for, or else its details and the last line of its output."""
        for question in self._h.questions():
            if question.id.startswith(f"{id}/"):
                return f"Waiting for an answer to {question.id}: {question.prompt}"
        if (record := self._h.journal.record(id)) is None:
            return ""
        details = bytes(record.details).decode()
        line = record.output.rstrip().rpartition("\n")[2]
        return " ".join(each for each in (details, line) if each not in ("", "null"))

    def _result(self, outcome: Outcome[Any], definition: Definition) -> types.CallToolResult:
        no_effect = outcome.status != "completed" and had_no_effect(self._h, outcome)
        if no_effect and outcome.began and outcome.code != "error":
            text = f"Error ({outcome.code}): {outcome.message}\nThe call had no effect."
            parts: Iterable[Text | Image | Document] = [Text(text)]
        else:
            parts = result_of(ToolCall("", definition.name), outcome, 2**62).parts
        content = [_block_of(part) for part in parts]
        if outcome.status != "completed":
            doubt = {IN_DOUBT: outcome.in_doubt, NO_EFFECT: no_effect}
            return types.CallToolResult(content=content, is_error=True, _meta=doubt)
        schema, wrapped = _output_schema(definition)
        if schema is None:
            return types.CallToolResult(content=content)
        value = msgspec.json.decode(definition.result.show(outcome.value))
        return types.CallToolResult(
            content=content, structured_content={"result": value} if wrapped else value
        )


def _block_of(part: Text | Image | Document) -> types.ContentBlock:
    if isinstance(part, Text):
        return types.TextContent(text=part.text)
    data = base64.b64encode(part.data).decode()
    if isinstance(part, Image):
        return types.ImageContent(data=data, mime_type=part.media_type)
    if part.media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=part.media_type)
    uri = f"document:{quote(part.name)}"
    blob = types.BlobResourceContents(uri=uri, mime_type=part.media_type, blob=data)
    return types.EmbeddedResource(resource=blob)


@functools.lru_cache(maxsize=1024)
def _output_schema(definition: Definition) -> tuple[dict[str, Any] | None, bool]:
    """The schema, and whether it wraps the result. Text, images and untyped results have none."""
    schema = schema_of(definition.result.annotation, shown=True)
    pictured = schema.get("title") == "Text" or {"Image", "Document"} & {
        schema.get("title"),
        *schema.get("$defs", ()),
    }
    if not schema or pictured or schema.get("type") in ("string", "null"):
        return None, False
    if schema.get("type") == "object":
        return schema, False
    named = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    wrapper = {"type": "object", "properties": {"result": schema}, "required": ["result"]}
    return wrapper | named, True
