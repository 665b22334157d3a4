"""Caps on what a conversation spends, and what tokens cost."""

import functools
import math
from decimal import Decimal
from typing import Any

from msgspec import Struct

from harness.agent.model import Model, Usage
from harness.define.errors import DefinitionError

NANO = 10**9
_MILLION = 10**6


class Budget(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Caps for one conversation and all below it. Once one is reached, no request is made."""

    usd: float | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        if not (self.usd is None or (type(self.usd) in (int, float) and 0 <= self.usd < math.inf)):
            raise DefinitionError(f"`usd` of Budget must be a number from 0, not {self.usd!r}")
        if not (self.tokens is None or (type(self.tokens) is int and self.tokens >= 0)):
            raise DefinitionError(
                f"`tokens` of Budget must be a whole number from 0, not {self.tokens!r}"
            )


def cost_of(model: Model, usage: Usage) -> int | None:
    """What one request costs in whole nanodollars, or None if the model has no known price."""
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
    dollars: Decimal = listing.model.calc_price(counted, listing.provider).total_price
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
