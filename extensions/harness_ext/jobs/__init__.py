"""Jobs: a goal that an agent works on over many turns, and over restarts."""

from harness_ext.jobs.state import Item, Iteration, Job, Result, read_job
from harness_ext.jobs.worker import Worker

__all__ = ["Item", "Iteration", "Job", "Result", "Worker", "read_job"]
