"""Child processes that are never left running, and never given a secret by accident."""

from harness_ext.process.secrets import REDACTED, Redactor, child_environment, looks_secret

__all__ = ["REDACTED", "Redactor", "child_environment", "looks_secret"]
