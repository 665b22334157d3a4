"""Harness with Pydantic AI."""

from harness.extend import needs_extra

with needs_extra("pydantic-ai"):
    from harness_ext._frameworks.ledger import BudgetReached, watch
    from harness_ext.pydantic_ai._durable import Durable
    from harness_ext.pydantic_ai._model import PydanticAI

__all__ = ["BudgetReached", "Durable", "PydanticAI", "watch"]
