"""Harness with the OpenAI Agents SDK."""

from harness.extend import needs_extra

with needs_extra("openai-agents"):
    from harness_ext._frameworks.ledger import BudgetReached, watch
    from harness_ext.openai_agents._runner import Runner, as_tool
    from harness_ext.openai_agents._tools import options

__all__ = ["BudgetReached", "Runner", "as_tool", "options", "watch"]
