"""A run's way to its models: each request goes through the hooks, the budgets and the log."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import methodcaller
from typing import Any

import attrs
import msgspec

from harness.agent.calls import ANSWER, clip
from harness.agent.entries import Ended, Offer, Sent, Setback, SetbackKind, stream_of_tool
from harness.agent.exchange import Exchange, RequestHook, Send, hooks_of, is_guarded
from harness.agent.history import CHARS_PER_TOKEN, estimate
from harness.agent.ledger import Ledger, Unanswered
from harness.agent.log import Log, logs_of
from harness.agent.loops import stoppable
from harness.agent.model import (
    ContextOverflow,
    InputRejected,
    Message,
    Model,
    ModelError,
    ModelMessage,
    Reasoning,
    Request,
    Text,
    ToolCall,
    ToolSpec,
    Usage,
)
from harness.agent.prices import cost_of
from harness.agent.streaming import Deltas
from harness.agent.toolbox import Described, Toolbox
from harness.define.context import Context
from harness.define.redaction import redact
from harness.define.values import storable

# Usage that reaches a cap may be the last word of a whole answer, which gets this long to close.
_CLOSING_SECONDS = 0.2
# How far off the estimate of instructions and tools may be before a provider has counted them.
_ROUGH_TOKENS = 500
_ADDED_CHARS_MAX = 20_000
_NO_USAGE = Usage()


class Line:
    """For one phase. `agent` is the one whose turn it is, and `toolbox` what that one offers."""

    def __init__(self, ctx: Context, log: Log, agent: Any, limited: Any = None) -> None:
        self._limited = limited  # The run, if its agent has limits.
        self.ctx, self.h, self.log, self.agent = ctx, ctx.harness, log, agent
        self.toolbox: Toolbox | None = None
        self.model: Model = agent.model  # That of the last request.
        self.offered: Sequence[ToolSpec] = ()  # The tools of the last request, after the hooks.
        self.reply: ModelMessage | None = None  # The model's own reply to it, if that was whole.
        self.ledger, self._deltas = Ledger(ctx, log), Deltas(ctx, log, self.h.now_ms)
        self._failure: ModelError | None = None
        self._output_chars = 0

    async def ask(self, request: Request, new: Sequence[Message] = ()) -> ModelMessage:
        """Make one attempt with each model in turn, until one replies. `new` is for the hooks."""
        errors: list[ModelError] = []
        for model in self.agent.models:
            exchange = Exchange(self.log.id, self.agent.name, model, request, _NO_USAGE)
            self.model, self.reply, self.offered = model, None, request.tools
            try:
                if hooks := hooks_of(self.h.registry):
                    return await self._through_hooks(hooks, exchange, new)
                return await self._send(exchange, request)
            except ModelError as error:
                if not self.from_model(error):
                    self.log.requesting = True
                    self.close(_kind_of(error), str(error), billed=False)
                    raise
                if isinstance(error, ContextOverflow):
                    raise
                errors.append(error)
        # Waiting may help, or else leaving input out.
        self._failure = max(errors, key=lambda e: (e.retryable, isinstance(e, InputRejected)))
        raise self._failure

    def from_model(self, error: ModelError) -> bool:
        """Whether a model raised this, as opposed to a hook."""
        return error is self._failure

    async def _through_hooks(
        self, hooks: list[RequestHook], exchange: Exchange, new: Sequence[Message]
    ) -> ModelMessage:
        request = exchange.request
        send: Send = functools.partial(self._send, exchange, request)
        exchange.request = request.replace(messages=[*request.messages], tools=[*request.tools])
        exchange.new = new
        for hook in reversed(hooks):
            send = functools.partial(hook, self.ctx, exchange, send)
        requests = self.log.requests
        try:
            reply = _whole(await send())
        except Exception:
            if self.reply is not None:
                self._deltas.retract()
            raise
        if self.log.requests == requests:
            self.offered = exchange.request.tools
        replaced = self.reply is None or _words(reply) != _words(self.reply)
        if request.turn is not None and (replaced or not exchange.stream):
            self._deltas.retract()
            self._deltas.write_whole(reply.text)
        return reply

    async def _send(self, exchange: Exchange, unhooked: Request) -> ModelMessage:
        log, request = self.log, exchange.request
        if log.requesting:
            self._deltas.retract()
            self.close("cut_off", "a hook set its reply aside")
        self.model, self.reply, self.offered = exchange.model, None, tuple(request.tools)
        if unhooked.turn is not None:
            log.history.unvetted = 0
        if request.force_tool == ANSWER and all(each.name != ANSWER for each in request.tools):
            request.force_tool = False  # A hook has hidden it.
        input_tokens = self.input_tokens(request)
        output_max = getattr(self.model, "output_tokens_max", None)
        if asked_max := request.output_tokens_max:
            output_max = min(asked_max, output_max or asked_max)
        for shares in (True, False):
            async with nullcontext() if self._limited is None else self.ctx.limited(self._limited):
                allowed, a_share = await self.ledger.reserve(
                    self.model, input_tokens, output_max, shares=shares
                )
                try:
                    await self._note_sending(request, unhooked, input_tokens[0])
                    reply = await self._respond(exchange, allowed)
                finally:
                    self.ledger.release()
            if not a_share or reply.stop != "length" or log.usage.output_tokens < (allowed or 0):
                break
            self._deltas.retract()
            self.close("cut_off", "its reply needs more than its share of the budget")
        self.reply = reply
        return reply

    async def _note_sending(self, request: Request, unhooked: Request, input_tokens: int) -> None:
        if not (for_summary := unhooked.turn is None):
            if (tools := self._describe(request)) is not self.log.offered.described:
                await self._store_specs(tools)
                self.log.offered.described = tools
            self._note_offer(request, unhooked, tools)
        sent = Sent(
            self.agent.name, self.model.name, len(request.messages), input_tokens, for_summary
        )
        self.log.add(self.ctx, sent)
        if self.log.records_first:
            await self.ctx.flush()

    async def _store_specs(self, tools: Described) -> None:
        """As the host's entries, since they outlast this run and must not hold its id."""
        h = self.h
        stored = logs_of(h).tools_stored
        for digest, text in tools.texts.items():
            if digest not in stored:
                stored.add(digest)
                stream = stream_of_tool(digest)
                if not await h.read(methodcaller("latest", stream=stream)):
                    await h.append(stream, msgspec.json.decode(text))

    def _describe(self, request: Request) -> Described:
        if self.toolbox is not None and self.toolbox.specs == request.tools:
            return self.toolbox.described
        return Described(request.tools)

    def input_tokens(self, request: Request) -> tuple[int, int]:
        """An estimate of a request's input, and the least that it is likely to be."""
        history = self.log.history
        if history.measured is not None and request.turn is not None:
            least = max(1, history.tokens + history.measured)
            return least + history.unseen_output, least
        own = request.messages is history.messages
        tokens = history.tokens if own else sum(map(estimate, request.messages))
        fixed = (len(request.instructions) + self._describe(request).chars) // CHARS_PER_TOKEN
        # Or a rough estimate could keep a small budget from being used at all.
        doubt = min(fixed, _ROUGH_TOKENS) if self.ledger.is_untouched() else 0
        return tokens + fixed, tokens + fixed - doubt

    def _note_offer(self, request: Request, unhooked: Request, tools: Described) -> None:
        """Store what this request has that the last one didn't."""
        ctx, before = self.ctx, self.log.offered
        changes: dict[str, Any] = {}
        written = unhooked.instructions if callable(self.agent.instructions) else None
        if request.instructions != before.instructions or written not in (None, before.written):
            changes["instructions"] = storable(request.instructions)
            changes["written"] = None if written == request.instructions else written
        if tools.digests != before.tools:
            changes["tools"] = tools.digests
        if request.messages != unhooked.messages:
            own = set(map(id, unhooked.messages))
            texts = (_clipped(each) for each in request.messages if id(each) not in own)
            if added := tuple(text for text in texts if text and text not in before.added):
                changes["added"] = added
        if changes:
            self.log.add(ctx, Offer(**changes))

    async def _respond(self, exchange: Exchange, allowed: int | None) -> ModelMessage:
        log, request = self.log, exchange.request
        self._streams = exchange.stream and request.turn is not None
        self._output_chars = 0
        self._closing: Ended | None = None
        self._stop_after: Callable[[float], None] | None = None
        reply: ModelMessage | None
        try:
            try:
                if allowed is None:
                    reply = await self.model.respond(request, self._emit)
                else:
                    reply = await stoppable(functools.partial(self._capped, request, allowed))
                if reply is None and self._closing:
                    raise Unanswered(self._closing)
            finally:
                self._deltas.flush()
            reply = _whole(reply)
            if not log.counted:
                self._estimate(_chars_written(reply))
            return reply
        except ModelError as error:
            self._report(exchange)
            # A request that was refused outright isn't billed.
            billed = error.billed or log.counted or self._output_chars > 0
            self.close(_kind_of(error), str(error), billed=billed)
            self._failure = error
            raise
        finally:
            if log.requesting:
                self._report(exchange)

    async def _capped(
        self, request: Request, allowed: int, stop_after: Callable[[float], None]
    ) -> ModelMessage:
        self._stop_after = stop_after
        limited = attrs.evolve(request, output_tokens_max=allowed)
        return await self.model.respond(limited, self._emit)

    def _report(self, exchange: Exchange) -> None:
        exchange.usage = self.log.usage
        exchange.nanodollars = self.log.cost or cost_of(self.model, self.log.usage)

    def _emit(self, piece: Text | Reasoning | Usage) -> None:
        if isinstance(piece, Usage):
            grew = self.ledger.charge(self.agent.name, self.model, piece)
            if grew and self._stop_after and (ended := self.ledger.over_budget()):
                if self._closing:
                    raise Unanswered(ended)
                self._closing = ended
                self._stop_after(_CLOSING_SECONDS)
        elif ended := self.ledger.over_budget():
            raise Unanswered(ended)
        elif piece.text:
            self._output_chars += len(piece.text)
            if self._streams:
                self._deltas.write(piece)

    def _estimate(self, output_chars: int) -> None:
        log = self.log
        guess = log.sent.input_tokens if log.sent else log.history.size_tokens
        usage = Usage(log.usage.input_tokens or guess, output_chars // CHARS_PER_TOKEN)
        self.ledger.charge(self.agent.name, self.model, usage, estimated=True)

    def close(self, kind: SetbackKind, why: str, *, billed: bool = True) -> None:
        """Put an unfinished request on record, if there is one, with its cost and its text."""
        log = self.log
        if not log.requesting:
            return
        if log.sent is not None and log.sent.model != self.model.name:  # It was in another phase.
            known = (each for each in self.agent.models if each.name == log.sent.model)
            self.model = next(known, self.model)
        if billed:
            self._estimate(max(self._output_chars, sum(len(each.text) for each in log.streamed)))
        if is_guarded(self.h.registry):  # A guard sees only whole replies.
            self._deltas.retract()
        if log.streamed:
            text = "".join(delta.text for delta in log.streamed if not delta.reasoning)
            parts = (Text(text),) if text else ()
            log.add(self.ctx, ModelMessage(parts, "cut_off", self.model.name))
        log.add(self.ctx, Setback(kind, storable(redact(why))))
        self._output_chars = 0


def _whole(reply: object) -> ModelMessage:
    if not isinstance(reply, ModelMessage) or reply.stop == "cut_off":
        raise TypeError(f"a model or hook must return a whole ModelMessage, not {reply!r}")
    return reply


def _chars_written(reply: ModelMessage) -> int:
    chars = 0
    for part in reply.parts:
        if isinstance(part, ToolCall):
            chars += len(part.arguments)
        elif isinstance(part, Text):
            chars += len(part.text)
    return chars


def _kind_of(error: ModelError) -> SetbackKind:
    return "overflow" if isinstance(error, ContextOverflow) else "error"


def _words(reply: ModelMessage) -> tuple[str, list[str]]:
    return reply.text, [part.text for part in reply.parts if isinstance(part, Reasoning)]


def _clipped(message: Message) -> str:
    return storable(clip(message.text, _ADDED_CHARS_MAX))
