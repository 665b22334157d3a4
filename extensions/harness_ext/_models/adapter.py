"""The base of the adapters: it puts each request in a form that the server takes."""

import abc
import json
import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Generic, TypeVar

import anyio.to_thread
import attrs
from msgspec.structs import replace

from harness import DefinitionError
from harness.agent import Emit, Message, Model, ModelMessage, Request
from harness_ext._models import media
from harness_ext._models.failures import Failure, error_of, is_refusal
from harness_ext._models.plans import LEFT_OUT_AT_REFUSALS, Plan, Quirk, other_plans
from harness_ext._models.tools import Offer, with_ids

Composed = TypeVar("Composed")
BETWEEN_RESULTS_AND_INPUT = "[I have the results.]"
_FORMS_MAX = 12
_log = logging.getLogger("harness.models")


@attrs.frozen
class _Form(Generic[Composed]):
    plan: Plan
    offer: Offer
    request: Request
    composed: Composed


class Adapter(Model, Generic[Composed]):
    """A subclass composes a request, in a form that can be compared, and sends it."""

    host: str
    output_tokens_max: int | None
    _plan = Plan()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def _limit_output(self, tokens: int | None) -> None:
        if tokens is not None and (type(tokens) is not int or tokens < 1):
            raise DefinitionError(f"`output_tokens_max` of {self!r} must be a whole number from 1")
        self.output_tokens_max = tokens

    @abc.abstractmethod
    def _compose(self, request: Request, quirks: Collection[Quirk]) -> Composed:
        """What to send for a request whose tools, files, ids and limit have been fitted."""

    @abc.abstractmethod
    async def _send(self, composed: Composed, emit: Emit) -> ModelMessage:
        """Send it once, and raise `Failure` unless a whole reply comes."""

    @abc.abstractmethod
    def _secrets(self) -> Iterable[str]:
        """What no error may quote."""

    async def respond(self, request: Request, emit: Emit) -> ModelMessage:
        first = form = await self._form(request, self._plan)
        for _ in range(_FORMS_MAX + LEFT_OUT_AT_REFUSALS * len(request.tools)):
            try:
                reply = await self._send(form.composed, emit)
            except Failure as caught:
                failure = caught
            else:
                if form is not first:
                    self._learn(form.plan)
                return _storable(form.offer.renamed(reply, for_server=False))
            if not is_refusal(failure) or not (other := await self._other(request, form, failure)):
                break
            form = other
        # Out here it has no context, in which a traceback could show the key.
        raise error_of(failure, self.name, self.host, self._secrets())

    async def _other(
        self, request: Request, refused: _Form[Composed], failure: Failure
    ) -> _Form[Composed] | None:
        for plan in other_plans(refused.plan, failure, refused.request):
            if (form := await self._form(request, plan)).composed != refused.composed:
                return form
        return None

    def _learn(self, plan: Plan) -> None:
        for name, refusals in plan.tools.items():
            if refusals >= LEFT_OUT_AT_REFUSALS > self._plan.tools.get(name, 0):
                _log.warning("%r leaves out the tool %s, which its server refuses", self, name)
        self._plan = plan.lasting()

    async def _form(self, request: Request, plan: Plan) -> _Form[Composed]:
        offer = Offer(request.tools, plan.tools)
        messages: Sequence[Message] = [
            offer.renamed(each, for_server=True) if isinstance(each, ModelMessage) else each
            for each in with_ids(request.messages, self.name, short=Quirk.SHORT_IDS in plan.quirks)
        ]
        if media.has_media(whole := messages):
            strict = Quirk.NO_UNREADABLE_PICTURES in plan.quirks
            messages = await anyio.to_thread.run_sync(
                lambda: media.fit(whole, strict=strict), abandon_on_cancel=True
            )
        limits = (self.output_tokens_max, request.output_tokens_max, plan.tokens_max, plan.room)
        forced = request.force_tool
        can_force = Quirk.UNFORCED not in plan.quirks and any(
            forced in (True, tool.name) for tool in offer.specs
        )
        request = attrs.evolve(
            request,
            messages=messages,
            tools=offer.specs,
            output_tokens_max=min(filter(None, limits), default=None),
            force_tool=can_force and forced,
        )
        return _Form(plan, offer, request, self._compose(request, plan.quirks))


def _storable(reply: ModelMessage) -> ModelMessage:
    """JSON can hold half a surrogate pair, and the journal can't. The agent mends only text."""
    parts = [
        replace(part, data=json.loads(encoded(part.data))) if part.data else part
        for part in reply.parts
    ]
    return replace(reply, parts=tuple(parts))


def encoded(value: object) -> bytes:
    """JSON without lone surrogates, which servers refuse too."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
