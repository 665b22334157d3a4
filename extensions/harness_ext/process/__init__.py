"""Child processes that are never left running, and never given a secret by accident."""

from harness.extend import REDACTED, looks_secret, needs_extra

with needs_extra("process"):
    from harness_ext.process.child import CannotStart
    from harness_ext.process.ledger import supervise, survivor_mark
    from harness_ext.process.output import BackstopWarning, ProcessEvent, Summary
    from harness_ext.process.runner import stream_process
    from harness_ext.process.secrets import Redactor, child_environment
    from harness_ext.process.tool import process_tool, processes, run_process

__all__ = [
    "REDACTED",
    "BackstopWarning",
    "CannotStart",
    "ProcessEvent",
    "Redactor",
    "Summary",
    "child_environment",
    "looks_secret",
    "process_tool",
    "processes",
    "run_process",
    "stream_process",
    "supervise",
    "survivor_mark",
]
