"""The model for the examples: MODEL=PROVIDER:NAME, such as openai:gpt-5, and else a script."""

import os

from harness.agent import Model


def model_or(script: Model) -> Model:
    provider, _, name = os.environ.get("MODEL", "").partition(":")
    if provider == "anthropic":
        from harness_ext.anthropic import Anthropic

        return Anthropic(name)
    if provider == "openai":
        from harness_ext.openai import OpenAI

        return OpenAI(name)  # For a local server, set OPENAI_BASE_URL too.
    if provider:
        from harness_ext.pydantic_ai import PydanticAI

        return PydanticAI(os.environ["MODEL"])
    return script
