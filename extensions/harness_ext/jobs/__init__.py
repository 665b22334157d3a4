"""Jobs: a goal that an agent works on over many turns, and over restarts."""

from harness_ext.jobs.state import Item, Job, read_job
from harness_ext.jobs.worker import Worker

__all__ = ["Item", "Job", "Worker", "read_job"]
