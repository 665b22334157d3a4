"""Elicitation: what a server asks of a person, as a question of the call that it is for."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, Literal

import msgspec

from harness import Context, Failed
from harness.extend import needs_extra

with needs_extra("mcp"):
    import anyio
    from mcp import types

_KINDS = {"string": str, "integer": int, "number": float, "boolean": bool}
_BOUNDS = {
    "string": {"minLength": "min_length", "maxLength": "max_length"},
    "array": {"minItems": "min_length", "maxItems": "max_length"},
    "integer": {"minimum": "ge", "maximum": "le"},
    "number": {"minimum": "ge", "maximum": "le"},
}


class Asker:
    """Puts a server's questions for one call. A rerun finds each by its words, and its answer."""

    def __init__(self, ctx: Context, server: str) -> None:
        self.ctx, self._server = ctx, server
        self._times = Counter[str]()

    async def ask(self, params: types.ElicitRequestParams) -> types.ElicitResult:
        """Wait for a person to fill in the form, or agree to visit the address, or decline."""
        prompt, schema = f"{self._server} asks: {params.message}", {}
        if isinstance(params, types.ElicitRequestURLParams):
            prompt += f"\nOpen {params.url} and answer true when you have finished there."
        else:
            schema = params.requested_schema
        form = json.dumps(schema)
        digest = hashlib.sha256(f"{prompt} {form}".encode()).hexdigest()[:8]
        self._times[digest] += 1
        key = f"ask-{digest}-{self._times[digest]}"
        answer = await self.ctx.ask(_answer_type(form), prompt, key=key)
        if answer is False:
            return types.ElicitResult(action="decline")
        if params.mode == "url":
            return types.ElicitResult(action="accept")
        fields = (schema.get("properties") or {}).items()
        defaults = {k: f["default"] for k, f in fields if f.get("default") is not None}
        given = {} if answer is True else msgspec.to_builtins(answer)
        return types.ElicitResult(action="accept", content=defaults | given)


@functools.lru_cache(maxsize=1024)
def _answer_type(form: str) -> Any:
    """The form as a type, so that a wrong answer is refused while the person can still mend it."""
    schema = json.loads(form)
    fields, names = [], {}
    for number, (name, field) in enumerate((schema.get("properties") or {}).items()):
        needed = name in (schema.get("required") or ()) and field.get("default") is None
        names[f"field{number}"] = name
        fields.append(
            (f"field{number}", _type_of(field), msgspec.NODEFAULT if needed else msgspec.UNSET)
        )
    if not fields:
        return bool
    cls = msgspec.defstruct("Form", fields, rename=names, kw_only=True, forbid_unknown_fields=True)
    return cls | (Literal[False] if any(f[2] is msgspec.NODEFAULT for f in fields) else bool)


def _type_of(field: dict[str, Any]) -> Any:
    kind, bounds = str(field.get("type")), dict[str, Any]()
    titled = field.get("oneOf") or field.get("anyOf") or ()
    choices = field.get("enum") or [each.get("const") for each in titled]
    base: Any = _KINDS.get(kind, Any)
    if choices and all(isinstance(each, str | int) for each in choices):
        base = Literal[tuple(choices)]
    else:
        bounds = {ours: field[key] for key, ours in _BOUNDS.get(kind, {}).items() if key in field}
        if kind == "array":
            base = list[_type_of(field.get("items") or {})]  # type: ignore[misc]
        if kind != "number":
            bounds = {name: int(bound) for name, bound in bounds.items()}
    return Annotated[base, msgspec.Meta(**bounds, extra_json_schema=field)]


class _Flight(Asker):
    """A call that a server has been sent."""

    over = answered = False
    questions = 0

    @property
    def audience(self) -> object:
        """Calls with the same one may see each other's questions."""
        return self.ctx.metadata, self.ctx.caller and self.ctx.id.partition("/")[0]


_sending: ContextVar[_Flight | None] = ContextVar("sending", default=None)


class Flights:
    """The calls in flight on one connection. Before 2026, a server asks in the middle of one."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._flights: dict[_Flight, None] = {}
        self._unplaced = 0
        self._news = anyio.Event()

    @contextmanager
    def during(self, ctx: Context) -> Iterator[None]:
        """Around the sending of a call, and the wait for its reply."""
        flight = _Flight(ctx, self._server)
        self._flights[flight], token = None, _sending.set(flight)
        try:
            yield
            flight.answered = True
        finally:
            _sending.reset(token)
            flight.over = True
            del self._flights[flight]
            self._tell()

    async def landed(self) -> None:
        """Wait until there are none."""
        while self._flights:
            await self._news.wait()

    async def elicit(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        """The SDK's callback. Over HTTP, it runs in the context of the call that it is for."""
        suspects = [flight] if (flight := _sending.get()) else [*self._flights]
        while flight := await self._place(suspects):
            flight.questions += 1
            try:
                return await flight.ask(params)
            except Failed:
                if not flight.over:
                    return types.ElicitResult(action="cancel")
            finally:
                flight.questions -= 1
        why = "the client can't tell which of its calls this question is for: make the call again"
        return types.ErrorData(code=types.INVALID_REQUEST, message=why)

    async def _place(self, suspects: list[_Flight]) -> _Flight | None:
        """Who may be asked. On stdio nothing says so, but the calls that aren't asking will end."""
        self._unplaced += 1
        try:
            while all(each.answered or not each.over for each in suspects):
                left = [each for each in suspects if not each.over]
                if all(each.audience == left[0].audience for each in left):
                    return min(left, key=lambda each: each.questions, default=None)
                if self._unplaced >= len(left):  # Each of them is waiting for an answer.
                    break
                await self._news.wait()
            return None
        finally:
            self._unplaced -= 1

    def _tell(self) -> None:
        self._news.set()
        self._news = anyio.Event()
