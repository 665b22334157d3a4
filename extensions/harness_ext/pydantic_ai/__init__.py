"""Harness with Pydantic AI."""

from harness.extend import needs_extra

with needs_extra("pydantic-ai"):
    from harness_ext.pydantic_ai._model import PydanticAI

__all__ = ["PydanticAI"]
