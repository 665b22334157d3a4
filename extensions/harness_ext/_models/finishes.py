"""The reasons that servers give for the end of a reply."""

from typing import Literal

from harness_ext._models.failures import Failure, window_filled

Stop = Literal["end", "length", "refusal"]

_REASONS: dict[Stop, str] = {
    "end": "stop end_turn stop_sequence eos eos_token completed tool_calls tool_use function_call",
    "length": "length max_tokens max_output_tokens",
    "refusal": "refusal content_filter content_filtered guardrail_intervened sensitive safety "
    "recitation prohibited_content blocklist spii",
}
_STOPS = {reason: stop for stop, reasons in _REASONS.items() for reason in reasons.split()}


def stop_of(reason: str, otherwise: Stop | None = None) -> Stop:
    """What a reason means. One that isn't known fails the attempt: the reply may be partial."""
    if (key := reason.lower().partition(":")[0]) in (
        "model_context_window_exceeded",
        "model_length",
    ):
        raise window_filled()
    if stop := _STOPS.get(key, otherwise):
        return stop
    raise Failure(f"the reply ended unfinished ({reason or 'no reason given'})", retryable=True)
