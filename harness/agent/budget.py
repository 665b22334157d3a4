"""Caps on what a conversation spends, and its account against them."""

import math
from collections import deque
from typing import Any, Literal

from msgspec import Struct

from harness.agent.prices import NANO
from harness.define.errors import DefinitionError

Unit = Literal["tokens", "nanodollars"]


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


class Account:
    """What a conversation has spent, and what requests in flight may yet spend, in each unit."""

    def __init__(self) -> None:
        self.spent: dict[Unit, int] = {"tokens": 0, "nanodollars": 0}
        self.reserved: dict[Unit, int] = {"tokens": 0, "nanodollars": 0}
        self.waiters: deque[Any] = deque()  # The requests that wait for others' reservations.

    def add(self, line: Any) -> None:
        """Count a `Spend`."""
        self.spent["tokens"] += line.usage.tokens
        self.spent["nanodollars"] += line.nanodollars or 0

    def left(self, budget: Budget | None) -> dict[Unit, int]:
        """What each cap has left, which is negative once it is exceeded."""
        left: dict[Unit, int] = {}
        if budget is not None and budget.tokens is not None:
            left["tokens"] = budget.tokens - self.spent["tokens"]
        if budget is not None and budget.usd is not None:
            left["nanodollars"] = round(budget.usd * NANO) - self.spent["nanodollars"]
        return left
