"""OpenAI's models, or any compatible server, such as llama.cpp, Ollama or vLLM."""

from typing import Any, ClassVar, Literal, Unpack

from harness import DefinitionError
from harness.agent import Request
from harness.extend import needs_extra

with needs_extra("openai"):
    import openai

    from harness_ext._http_model import HttpModel, Json, ModelOptions, Reply
    from harness_ext.openai import _chat, _responses

__all__ = ["OpenAI"]

_RESPONSE_TOKENS_MIN = 16  # The API refuses a lower limit.


class OpenAI(HttpModel):
    """A model for an `Agent`. Without `api_key` and `base_url`, it reads `OPENAI_API_KEY`.

    `api` is `responses` at OpenAI, and `chat` (completions) at any other server, unless it is
    given. `options` are further fields of each request, such as `reasoning`.
    """

    sdk: ClassVar[Any] = openai
    maker = "openai"
    home_url = "https://api.openai.com/v1"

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

    def _client(self, **settings: Any) -> Any:
        client = openai.AsyncOpenAI(**settings)
        client.admin_api_key = None  # It reads this from the environment, and may send it.
        return client

    def _prepare(self, request: Request, tokens_max: int) -> tuple[str, Json, Reply]:
        options = dict(self.options)
        if not request.tools:  # As in a request for a summary, which these would fail.
            options.pop("tool_choice", None)
            options.pop("parallel_tool_calls", None)
        # Only the model that did some reasoning, at the same server, can take it back.
        origin = f"{self.api} {self.host} {self.name}"
        if self.api == "responses":
            limit = {"max_output_tokens": max(tokens_max, _RESPONSE_TOKENS_MIN)}
            body = _responses.body_of(request, origin) | limit | options
            return "/responses", body, _responses.ResponsesReply(origin)
        # OpenAI's reasoning models refuse the older name, and some other servers know no other.
        name = "max_completion_tokens" if self.provider in ("openai", "azure") else "max_tokens"
        body = _chat.body_of(request, origin) | {name: tokens_max} | options
        return "/chat/completions", body, _chat.ChatReply(origin)
