"""What a request used and cost, by genai-prices. Where reports differ, the higher counts."""

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from msgspec.structs import replace

from harness.agent import Model, Usage, cost_of

Protocol = Literal["anthropic", "chat", "responses"]

_TIER_FIELDS = ("service_tier", "speed")
_REQUIRED = ("input_tokens", "output_tokens", "prompt_tokens", "completion_tokens")
_PLAIN_COUNTS = {"input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"}
_XAI_TICKS_PER_DOLLAR = 10**10


def provider_at(url: str) -> str | None:
    """The provider whose address this is, if genai-prices knows it."""
    with suppress(LookupError):
        return get_snapshot().find_provider(None, None, url).id
    return None


def provider_named(name: str) -> str:
    """genai-prices' id for a provider, whose name may end in an API's, as in `azure-responses`."""
    for each in (name, name.rpartition("-")[0]):
        with suppress(LookupError):
            return get_snapshot().find_provider(None, each, None).id
    return name


def tier_of(fields: Mapping[str, Any]) -> dict[str, str]:
    """Those fields of a request or a reply that choose among a model's prices."""
    return {name: fields[name] for name in _TIER_FIELDS if isinstance(fields.get(name), str)}


def count(counts: Any, *path: str) -> int:
    """A number from a report, of which any part may be missing or wrong."""
    return int(_number(counts, *path))


def _number(found: Any, *path: str) -> Decimal:
    for name in path:
        found = found.get(name) if isinstance(found, Mapping) else None
    with suppress(ArithmeticError):
        if 0 < (number := Decimal(str(found))) < 2**53:
            return number
    return Decimal(0)


def reported(model: Model, protocol: Protocol, reply: Mapping[str, Any]) -> Usage | None:
    """The usage in a reply's `usage`, at its `model` and tier. None if it tells nothing."""
    if not isinstance(report := reply.get("usage"), dict):
        return None
    counts = _extracted(model.provider, protocol, report)
    for step in report.get("iterations") or ():  # Anthropic's totals leave out all but messages.
        if isinstance(step, dict) and step.get("type") != "message":
            for name, more in _extracted(model.provider, protocol, step).items():
                counts[name] = counts.get(name, 0) + more
    # Google and xAI leave reasoning out of the output, but not out of the total.
    output, reasoning = counts.get("output_tokens", 0), counts.get("output_reasoning_tokens", 0)
    unlisted = count(report, "total_tokens") - counts.get("input_tokens", 0)
    counts["output_tokens"] = max(output + reasoning * (reasoning > output), unlisted)
    bill = _number(report, "cost") + _number(report, "cost", "total_cost")
    if report.get("is_byok"):  # OpenRouter's `cost` is then only its fee.
        bill += _number(report, "cost_details", "upstream_inference_cost")
    bill = max(bill, _number(report, "cost_in_usd_ticks") / _XAI_TICKS_PER_DOLLAR)
    return priced(model, counts, reply.get("model"), tier_of(reply) | tier_of(report), bill)


def _extracted(provider: str | None, protocol: Protocol, report: dict[str, Any]) -> dict[str, int]:
    maker = ("anthropic", "default") if protocol == "anthropic" else ("openai", protocol)
    whole = {"usage": _counts_only(report) | {name: count(report, name) for name in _REQUIRED}}
    counts: dict[str, int] = {}
    for id, flavor in {maker, (provider or maker[0], protocol)}:
        with suppress(LookupError, ValueError):  # The provider has no extractor for this protocol.
            source = get_snapshot().find_provider(None, id, None)
            for name, value in vars(source.extract_usage(whole, api_flavor=flavor)[1]).items():
                counts[name] = max(counts.get(name, 0), int(value))
    return counts


def _counts_only(report: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _counts_only(value) if isinstance(value, dict) else count(value)
        for name, value in report.items()
    }


def priced(
    model: Model, counts: Mapping[str, Any], served: Any, tier: Mapping[str, str], bill: Decimal
) -> Usage | None:
    """The usage for counts by genai-prices' names, given the model that `served` the request."""
    read, written = count(counts, "cache_read_tokens"), count(counts, "cache_write_tokens")
    usage = Usage(
        max(count(counts, "input_tokens"), read + written),
        count(counts, "output_tokens"),
        read,
        written,
        count(counts, "output_reasoning_tokens"),
    )
    if not usage.tokens:  # Some servers send zeros, and then the agent's estimate is better.
        return None
    if model.price is None and model.provider is not None:
        is_plain = _PLAIN_COUNTS.issuperset(name for name, value in counts.items() if value)
        for name in {model.name, served if isinstance(served, str) else model.name}:
            with suppress(LookupError, ValueError):
                if is_plain and _has_usual_prices(model, name, tier or model.tier):
                    continue  # The agent will come to the same sum.
                listed = genai_prices.calc_price(
                    {**counts, "input_tokens": usage.input_tokens},
                    name,
                    provider_id=model.provider,
                    price_context=tier or model.tier,
                )
                bill = max(bill, listed.total_price)
    nanodollars = math.ceil(bill * 10**9)
    if nanodollars and nanodollars > (cost_of(model, usage) or 0):
        return replace(usage, nanodollars_min=nanodollars)
    return usage


def _has_usual_prices(model: Model, name: str, tier: Mapping[str, str] | None) -> bool:
    """Whether this name and tier are priced as the model's own are."""
    find, now = get_snapshot().find_provider_model, datetime.now(UTC)
    _, listed = find(name, None, model.provider, None)
    with suppress(LookupError):
        if listed is find(model.name, None, model.provider, None)[1]:
            return vars(listed.get_prices(now, tier)) == vars(listed.get_prices(now, model.tier))
    return False
