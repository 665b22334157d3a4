"""Evaluates agents: cases by candidates by repetitions, as one run that survives a kill."""

from harness.extend import needs_extra

with needs_extra("evals"):
    from harness_ext.evals.cases import REPLY, Candidate, Case, Command, Restart, Steer
    from harness_ext.evals.results import Called, Cell, Check, Report, Spending, Trace
    from harness_ext.evals.running import as_test, run_suite
    from harness_ext.evals.suite import Suite

__all__ = [
    "REPLY",
    "Called",
    "Candidate",
    "Case",
    "Cell",
    "Check",
    "Command",
    "Report",
    "Restart",
    "Spending",
    "Steer",
    "Suite",
    "Trace",
    "as_test",
    "run_suite",
]
