"""A model for an `Agent`, over Pydantic AI's model layer."""

import functools
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, cast

import anyio
import anyio.to_thread
import attrs
from pydantic_ai import messages as theirs
from pydantic_ai import models
from pydantic_ai.direct import model_request_stream
from pydantic_ai.providers import infer_provider_class
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from harness import DefinitionError
from harness.agent import Emit, ModelMessage, Price, Request
from harness_ext._models import usage
from harness_ext._models.adapter import Adapter
from harness_ext._models.kept import Kept
from harness_ext._models.plans import Quirk
from harness_ext.pydantic_ai._asyncio_thread import on_asyncio
from harness_ext.pydantic_ai._messages import history_of, parts_of
from harness_ext.pydantic_ai._sdks import ASYNCIO_ONLY, host_of, keys_of, one_attempt, stray_key
from harness_ext.pydantic_ai._stream import Listener, as_failure, ending_of

_TIER_SETTINGS = {
    "service_tier": "service_tier",
    "openai_service_tier": "service_tier",
    "anthropic_speed": "speed",
}
_entered: Kept[models.Model] = Kept()


@attrs.frozen
class _Call:
    request: Request
    reasoning: bool
    apart: bool


class PydanticAI(Adapter[_Call]):
    """Any model of Pydantic AI's: one of its `Model`s, or a name such as `google:gemini-2.5-pro`.

    `settings` are its `ModelSettings`. A named model is made at the first request, and reads its
    key from the environment then. A model that would send the environment's key to another server
    is refused, unless `share_key` is set.
    """

    def __init__(
        self,
        model: str | models.Model,
        *,
        settings: ModelSettings | None = None,
        output_tokens_max: int | None = None,
        provider: str | None = None,
        price: Price | None = None,
        context_tokens: int | None = None,
        share_key: bool = False,
    ) -> None:
        self._given = model
        self._made: models.Model | None = None
        self._key_variables: tuple[str, ...] = ()
        url = None
        if isinstance(model, models.Model):
            self.name, system, url = model.model_name, model.system, model.base_url
            if not share_key and (stray := stray_key(model)):
                raise DefinitionError(
                    f"{self!r} would send the key in {stray[0]} to {stray[1]}: give its provider "
                    "that server's own `api_key=`, or pass `share_key=True` to send this one"
                )
            settings = (model.settings or ModelSettings()) | (settings or ModelSettings())
        else:
            system, self.name = self._parsed(model)
        self.host = host_of(url) or system
        self._origin = f"pydantic-ai {self.host} {self.name}"
        system = system.removeprefix("gateway/")
        self.provider = provider or usage.provider_at(url or "") or usage.provider_named(system)
        self._needs_asyncio = system.startswith(ASYNCIO_ONLY)
        self.price, self.context_tokens = price, context_tokens
        self.settings: dict[str, Any] = dict(settings or {})
        self.tier = usage.tier_of({_TIER_SETTINGS.get(k, ""): v for k, v in self.settings.items()})
        own_limit = self.settings.pop("max_tokens", None)
        self._limit_output(own_limit if output_tokens_max is None else output_tokens_max)

    def _parsed(self, model: object) -> tuple[str, str]:
        system, _, name = model.partition(":") if isinstance(model, str) else ("", "", "")
        if not name:
            raise DefinitionError(
                "PydanticAI needs one of Pydantic AI's models, or a name such as "
                f"'google:gemini-2.5-pro', not {model!r}"
            )
        try:
            self._key_variables = infer_provider_class(system).credential_env_vars
        except (ValueError, ImportError) as error:
            raise DefinitionError(f"PydanticAI can't use {model!r}: {error}") from None
        return system, name

    def _secrets(self) -> Iterable[str]:
        found: list[object] = [os.environ.get(name) for name in self._key_variables]
        found += (self.settings.get("extra_headers") or {}).values()
        found += keys_of(self._made)
        return [each for each in found if isinstance(each, str)]

    async def _make(self) -> models.Model:
        # Making one imports an SDK, and may read files or ask for credentials.
        return await anyio.to_thread.run_sync(
            models.infer_model, self._given, abandon_on_cancel=True
        )

    def _compose(self, request: Request, quirks: Collection[Quirk]) -> _Call:
        return _Call(request, Quirk.NO_REASONING not in quirks, Quirk.NO_USER_AFTER_TOOL in quirks)

    async def _send(self, composed: _Call, emit: Emit) -> ModelMessage:
        attempt = functools.partial(self._attempt, composed)
        return await (on_asyncio(attempt, emit) if self._needs_asyncio else attempt(emit))

    async def _attempt(self, composed: _Call, emit: Emit) -> ModelMessage:
        listener = Listener(self, emit)
        try:
            key = self._given if isinstance(self._given, str) else id(self._given)
            self._made = model = await _entered.get(key, self._make)
            async with model, one_attempt(model):  # Entered, it isn't closed under this request.
                response = await self._stream(model, composed, listener)
            return ModelMessage(tuple(parts_of(response, self._origin)), ending_of(response))
        except Exception as error:
            if error is listener.interruption:
                raise
            failure = as_failure(error)
            failure.begun = listener.begun
            raise failure from None

    async def _stream(
        self, model: models.Model, call: _Call, listener: Listener
    ) -> theirs.ModelResponse:
        request = call.request
        origin = self._origin if call.reasoning else None
        instructions = [theirs.InstructionPart(request.instructions)]
        parameters = models.ModelRequestParameters(
            # Strict mode would refuse some schemas, and make optional arguments required.
            function_tools=[
                ToolDefinition(
                    name=tool.name,
                    description=tool.description or None,
                    parameters_json_schema=tool.schema,
                    strict=False,
                )
                for tool in request.tools
            ],
            instruction_parts=instructions if request.instructions.strip() else None,
        )
        async with model_request_stream(
            model,
            history_of(request.messages, origin, apart=call.apart),
            model_settings=self._settings_for(model, request),
            model_request_parameters=parameters,
        ) as stream:
            try:
                async for event in stream:
                    listener.hear(event, stream)
            except Exception as error:
                if error is not listener.interruption:
                    listener.count(stream)  # A reply that fails is paid for too.
                raise
            finally:
                with anyio.CancelScope(shield=True), suppress(NotImplementedError):
                    await stream.cancel()  # Unless it has finished, this hangs up.
            listener.count(stream, final=True)
            return stream.get()

    def _settings_for(self, model: models.Model, request: Request) -> ModelSettings:
        settings = dict(self.settings)
        if "max_retries" not in getattr(model, "unsupported_settings", ()):
            settings["max_retries"] = 0
        if request.output_tokens_max is not None:
            settings["max_tokens"] = request.output_tokens_max
        if not request.tools:
            settings["tool_choice"] = None
        elif forced := request.force_tool:
            settings["tool_choice"] = "required" if forced is True else [forced]
        # Claude caches only when it is asked to. Nothing ever follows a summary's request.
        chosen = any("cache" in name for name in settings)
        if "claude" in self.name and request.turn is not None and not chosen:
            with suppress(NotImplementedError):  # A `FallbackModel` has no one profile.
                settings["cache"] = bool(model.profile.get("supports_cache"))
        return cast("ModelSettings", settings)
