"""One request to a model: its hooks, its streamed text, and its lines in the ledgers."""

import functools
from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar
from weakref import WeakKeyDictionary

import attrs
from msgspec.structs import astuple

from harness.agent.entries import Delta, Ended, Setback, Spend
from harness.agent.log import CHARS_PER_TOKEN, Log, logs_of
from harness.agent.model import (
    ContextOverflow,
    Model,
    ModelError,
    ModelMessage,
    Reasoning,
    Request,
    Text,
    Usage,
)
from harness.agent.prices import cost_of, require_price
from harness.define.context import Context
from harness.define.extension import Extension
from harness.define.tool import check_async
from harness.define.values import storable

# Pieces that come sooner than this are stored together, unless one may come before a pause.
_DELTA_MS = 50
_BEFORE_A_PAUSE = tuple(".:!?\n。：！？")  # noqa: RUF001
_SAMPLE = Usage(output_tokens=1000)


@attrs.define
class Exchange:
    """A request as hooks see it. They may replace `request` or `model` before they send it.

    `usage` and `nanodollars` are those of the last sending, as far as it got.
    """

    conversation: str
    agent: str
    model: Model
    request: Request
    usage: Usage = attrs.field(factory=Usage)
    nanodollars: int | None = None


Send = Callable[[], Awaitable[ModelMessage]]
RequestHook = Callable[[Context, Exchange, Send], Awaitable[ModelMessage]]
Hook = TypeVar("Hook", bound=RequestHook)
_hooks: WeakKeyDictionary[Extension, list[RequestHook]] = WeakKeyDictionary()


def around_request(extension: Extension) -> Callable[[Hook], Hook]:
    """Declare `async def hook(ctx, exchange, send)`, which returns `await send()` or a stand-in.

    While the extension is installed, it wraps each attempt at a request, by any agent.
    """

    def declare(hook: Hook) -> Hook:
        check_async(hook, "an `around_request` hook", "ctx, exchange, send")
        _hooks.setdefault(extension, []).append(hook)
        return hook

    return declare


class Unanswered(Exception):
    """The run can't go on."""

    def __init__(self, ended: Ended) -> None:
        super().__init__(ended.message)
        self.ended = ended


class Line:
    """A run's way to its model, for one phase."""

    def __init__(self, ctx: Context, log: Log, agent: str, model: Model, fixed_chars: int) -> None:
        self._fixed_tokens = fixed_chars // CHARS_PER_TOKEN  # The instructions and the tools.
        self.ctx, self.log, self.agent, self.model = ctx, log, agent, model
        above = log.began.above if log.began else ()
        self.payers: list[tuple[Log, str | None]] = [(log, None)]
        self.payers += [(logs_of(ctx.harness).load(ctx.harness, id), tool) for id, tool in above]
        self._held: list[str] = []
        self._held_is_reasoning = False
        self._stored_ms = 0
        self._closed_by: BaseException | None = None

    def over_budget(self) -> Ended | None:
        """The stop that a budget calls for, if one does."""
        caps = [(left, unit, log.id) for log, _ in self.payers for unit, left in log.left()]
        if not caps or min(caps)[0] > 0:
            return None
        left, unit, id = min(caps)
        cap = f"the budget of {id} in {'tokens' if unit == 'tokens' else 'dollars'}"
        if left < 0:
            return Ended("unanswered", "budget_exceeded", f"{cap} is exceeded: raise it to go on")
        return Ended("unanswered", "budget_reached", f"{cap} is used up: raise it to go on")

    async def ask(self, request: Request) -> ModelMessage:
        """Make one attempt at a request, through the hooks."""
        exchange = Exchange(self.log.id, self.agent, self.model, request)
        send: Send = functools.partial(self._send, exchange)
        if _hooks:
            for extension in reversed(self.ctx.harness.registry.extensions.values()):
                for hook in reversed(_hooks.get(extension, ())):
                    send = functools.partial(hook, self.ctx, exchange, send)
        reply = await send()
        if not isinstance(reply, ModelMessage) or reply.stop == "cut_off":
            raise TypeError(f"a model or hook must return a whole ModelMessage, not {reply!r}")
        return reply

    async def _send(self, exchange: Exchange) -> ModelMessage:
        self.close("cut_off", "a hook set its reply aside")
        if stop := self.over_budget():
            raise Unanswered(stop)
        self.model, request, log = exchange.model, exchange.request, self.log
        for payer, _ in self.payers:
            for unit, left in payer.left():
                if unit == "nanodollars":
                    require_price(self.model)
                    sample = cost_of(self.model, _SAMPLE)
                    left = max(1, left * _SAMPLE.output_tokens // sample) if sample else 2**31
                request.output_tokens_max = min(left, request.output_tokens_max or left)
        self._streams = request.turn is not None
        log.requesting = True
        try:
            try:
                reply = await self.model.respond(request, self._emit)
            finally:
                self._store_held()
            if not log.counted:
                chars = len(reply.text) + sum(len(call.arguments) for call in reply.calls)
                self._estimate(chars)
            return reply
        except ModelError as error:
            self._report(exchange)
            # A request that was refused outright isn't billed.
            billed = error.billed or log.counted or bool(log.streamed)
            kind: Literal["error", "overflow"] = "error"
            if isinstance(error, ContextOverflow):
                kind = "overflow"
            self.close(kind, str(error), billed=billed)
            self._closed_by = error
            raise
        finally:
            if log.requesting:
                self._report(exchange)

    def reported(self, error: ModelError) -> bool:
        """Whether this error is on record already."""
        return error is self._closed_by

    def _report(self, exchange: Exchange) -> None:
        exchange.usage = self.log.usage
        exchange.nanodollars = self.log.cost or cost_of(self.model, self.log.usage)

    def _emit(self, piece: Text | Reasoning | Usage) -> None:
        if isinstance(piece, Usage):
            self._charge(piece)
            return
        # Only more content interrupts: usage that reaches a cap may be the end of a whole answer.
        if stop := self.over_budget():
            raise Unanswered(stop)
        if not self._streams or not piece.text:
            return
        if self._held_is_reasoning != isinstance(piece, Reasoning):
            self._store_held()
            self._held_is_reasoning = isinstance(piece, Reasoning)
        self._held.append(piece.text)
        waited_ms = abs(self.ctx.harness.now_ms() - self._stored_ms)
        if waited_ms >= _DELTA_MS or piece.text.endswith(_BEFORE_A_PAUSE):
            self._store_held()

    def _store_held(self) -> None:
        if self._held:
            text, self._held = storable("".join(self._held)), []
            self.log.add(self.ctx, Delta(text, self._held_is_reasoning))
            self._stored_ms = self.ctx.harness.now_ms()

    def _charge(self, total: Usage, *, estimated: bool = False) -> None:
        """Add to each payer's ledger what this request has used beyond what is there."""
        log, more = self.log, total
        if log.counted:
            pairs = zip(astuple(total), astuple(log.usage), strict=True)
            more = Usage(*(max(0, now - before) for now, before in pairs))
            if not any(astuple(more)):
                return
            total = log.usage + more
        cost = cost_of(self.model, total)
        cost = None if cost is None else max(0, cost - log.cost)
        requests = int(not log.counted)
        for payer, tool in self.payers:
            line = Spend(self.agent, self.model.name, more, cost, requests, estimated, tool)
            payer.add(self.ctx, line)

    def _estimate(self, output_chars: int) -> None:
        log = self.log
        input_tokens = log.usage.input_tokens or max(
            log.size_tokens, self._fixed_tokens + log.message_tokens
        )
        self._charge(Usage(input_tokens, output_chars // CHARS_PER_TOKEN), estimated=True)

    def close(
        self, kind: Literal["error", "overflow", "cut_off"], why: str, *, billed: bool = True
    ) -> None:
        """Put an unfinished request on record, if there is one, with its cost and its text."""
        log = self.log
        if not log.requesting:
            return
        if billed:
            self._estimate(sum(len(delta.text) for delta in log.streamed))
        if log.streamed:
            text = "".join(delta.text for delta in log.streamed if not delta.reasoning)
            parts = (Text(text),) if text else ()
            log.add(self.ctx, ModelMessage(parts, "cut_off", self.model.name))
        log.add(self.ctx, Setback(kind, storable(why)))
