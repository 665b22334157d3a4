"""What a model's tokens cost, and how many it takes."""

import functools
import math
from decimal import Decimal
from typing import Any

from harness.agent.model import Model, Usage
from harness.define.errors import DefinitionError

NANO = 10**9
_MILLION = 10**6


def cost_of(model: Model, usage: Usage) -> int | None:
    """What one request costs in whole nanodollars, or None if the model has no known price."""
    counted = _cost_of_counts(model, usage)
    return max(counted or 0, usage.nanodollars_min) or counted


def _cost_of_counts(model: Model, usage: Usage) -> int | None:
    if price := model.price:
        cached = usage.cache_read_tokens + usage.cache_write_tokens
        rates = (price.input, price.output, price.cache_read, price.cache_write)
        counts = (
            max(0, usage.input_tokens - cached),
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
        )
        exact = (Decimal(str(price.input if rate is None else rate)) for rate in rates)
        return math.ceil(sum(r * n for r, n in zip(exact, counts, strict=True)) * NANO / _MILLION)
    if (listing := _listing(model.name, model.provider)) is None:
        return None
    import genai_prices

    counted = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    listed = listing.model.calc_price(counted, listing.provider, price_context=model.tier)
    dollars: Decimal = listed.total_price
    return math.ceil(dollars * NANO)


def require_price(model: Model) -> None:
    """Refuse a model whose spend a cap in dollars couldn't count."""
    if model.price is None and _listing(model.name, model.provider) is None:
        raise DefinitionError(
            f"a budget in dollars needs the price of {model.name}, which isn't known: give the "
            "model a `price=Price(input, output)`, install durable-harness[agent], or cap `tokens`"
        )


def context_tokens_of(model: Model) -> int | None:
    """How long a request the model takes, if that is known."""
    if model.context_tokens is not None:
        return model.context_tokens
    listing = _listing(model.name, model.provider)
    return None if listing is None else listing.model.context_window


@functools.lru_cache(maxsize=256)
def _listing(name: str, provider: str | None) -> Any:
    if provider is None:
        return None
    try:
        import genai_prices

        return genai_prices.calc_price(genai_prices.Usage(), name, provider_id=provider)
    except (ImportError, LookupError):
        return None
