"""What a job's model is told in place of a transcript."""

import textwrap

from harness.agent import ModelMessage
from harness.extend import storable
from harness_ext.jobs.state import Iteration, Job

BEGIN = "Begin. Keep the checklist current with update_task, and call finish when the goal is met."
GO_ON = "The job is still open. Go on, or call finish if the goal is met."
_LAST_STEPS = 5
_STEP_CHARS_MAX = 400


def brief(job: Job) -> str:
    """The goal and the checklist."""
    lines = [
        f"[{'x' if item.done else ' '}] {item.title}" + (f" ({item.notes})" if item.notes else "")
        for item in job.checklist
    ]
    return "\n".join([f"Goal: {job.goal}", "", "Checklist:", *(lines or ["(empty so far)"])])


def digest(job: Job) -> str:
    """What the model needs in order to go on after a restart."""
    steps = [entry.summary for entry in job.history if isinstance(entry, Iteration)]
    return "\n".join(
        [
            f"[Resumed] A restart cut this job off. This is resume {job.resumes}, and "
            f"{job.iterations} of {job.iterations_max} iterations are used. Your last steps:",
            *(f"- {step}" for step in steps[-_LAST_STEPS:] or ["(none)"]),
            "The last of them may or may not have taken effect: check before you repeat it.",
        ]
    )


def iteration_of(reply: ModelMessage) -> Iteration:
    """A reply as one line."""
    calls = [f"called {call.name}({call.arguments})" for call in reply.calls]
    parts = [" ".join(part.split())[:_STEP_CHARS_MAX] for part in (reply.text, *calls) if part]
    return Iteration(textwrap.shorten(storable("; ".join(parts)), 3 * _STEP_CHARS_MAX))
