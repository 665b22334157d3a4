"""OpenAI's models, or any compatible server, such as llama.cpp, Ollama or vLLM."""

from collections.abc import Collection
from typing import Literal, Unpack

from harness import DefinitionError
from harness.agent import Request
from harness.extend import needs_extra

with needs_extra("openai"):
    from harness_ext._models.http import OUTPUT_TOKENS_MAX, HttpModel, ModelOptions, Post
    from harness_ext._models.plans import Quirk
    from harness_ext.openai import _chat, _chat_reply, _responses

__all__ = ["OpenAI"]

_RESPONSE_TOKENS_MIN = 16  # The API refuses a lower limit.


class OpenAI(HttpModel):
    """A model for an `Agent`. Without `api_key` and `base_url`, it reads `OPENAI_API_KEY`.

    `api` is `responses` at OpenAI, and `chat` (completions) at any other server, unless it is
    given. `options` are further fields of each request, such as `reasoning`.
    """

    maker = "openai"
    home_url = "https://api.openai.com/v1"
    header_variables = {
        "openai-organization": "OPENAI_ORG_ID",
        "openai-project": "OPENAI_PROJECT_ID",
    }

    def __init__(
        self,
        model: str,
        *,
        api: Literal["responses", "chat"] | None = None,
        **given: Unpack[ModelOptions],
    ) -> None:
        super().__init__(model, **given)
        if api not in ("responses", "chat", None):
            raise DefinitionError(f"`api` of {self!r} must be 'responses' or 'chat', not {api!r}")
        self.api = api or ("responses" if self.at_home else "chat")

    def _protocol_headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def _compose(self, request: Request, quirks: Collection[Quirk]) -> Post:
        options, tokens_max = dict(self.options), request.output_tokens_max or OUTPUT_TOKENS_MAX
        if not request.tools:  # As in a request for a summary, which these would fail.
            options.pop("tool_choice", None)
            options.pop("parallel_tool_calls", None)
        elif request.force_tool:
            options.pop("tool_choice", None)
        # Only the model that did some reasoning, at the same server, can take it back.
        origin = f"{self.api} {self.host} {self.name}"
        taken_back = None if Quirk.NO_REASONING in quirks else origin
        if self.api == "responses":
            body = _responses.body_of(request, taken_back)
            body["max_output_tokens"] = max(tokens_max, _RESPONSE_TOKENS_MIN)
            if not self.at_home and Quirk.NO_EXTRAS not in quirks:  # OpenAI sends it unasked.
                body["include"] = ["reasoning.encrypted_content"]
            return Post("/responses", body | options, _responses.ResponsesReply(self, origin))
        # OpenAI's reasoning models refuse the older name, and some other servers know no other.
        newer = (self.provider in ("openai", "azure")) != (Quirk.OTHER_LIMIT_NAME in quirks)
        body = _chat.body_of(request, taken_back, quirks)
        body["max_completion_tokens" if newer else "max_tokens"] = tokens_max
        return Post("/chat/completions", body | options, _chat_reply.ChatReply(self, origin))
