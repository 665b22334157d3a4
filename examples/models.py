"""The model for the examples: MODEL=anthropic:NAME or openai:NAME, and else a script."""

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
        raise SystemExit(f"MODEL must be anthropic:NAME or openai:NAME, not {provider}:{name}")
    return script
