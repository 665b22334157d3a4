"""Caps on what a conversation spends."""

import math

from msgspec import Struct

from harness.define.errors import DefinitionError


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
