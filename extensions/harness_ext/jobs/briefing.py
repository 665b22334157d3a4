"""What a job's model is told in place of a transcript."""

from harness.agent import ModelMessage, ToolResult
from harness.extend import storable
from harness_ext.jobs.state import Item, Iteration, Job, Result

BEGIN = "Begin. Keep the checklist current with update_task, and call finish when you are through."
GO_ON = "The job is still open. Go on, or call finish if the goal is met or can't be."
_LAST_STEPS = 5
_PART_CHARS_MAX = 400


def line_of(index: int, item: Item) -> str:
    """One line of the checklist."""
    notes = f" — {item.notes}" if item.notes else ""
    return f"[{'x' if item.done else ' '}] {index}. {item.title}{notes}"


def brief(job: Job) -> str:
    """The goal and the checklist."""
    lines = [line_of(index, item) for index, item in enumerate(job.checklist, 1)]
    return "\n".join([f"Goal: {job.goal}", "", "Checklist:", *(lines or ["(empty so far)"])])


def digest(job: Job) -> str:
    """What the model needs in order to go on after a restart."""
    steps: list[str] = []
    for entry in job.history:
        if isinstance(entry, Iteration):
            steps.append(f"- {entry.summary}")
        elif isinstance(entry, Result) and steps:
            steps[-1] += f"\n  {entry.name} {'failed' if entry.error else 'gave'}: {entry.text}"
    return "\n".join(
        [
            f"[Resumed] This job was cut off. This is resume {job.resumes}, and "
            f"{job.iterations} of {job.iterations_max} iterations are used. Your last steps:",
            *(steps[-_LAST_STEPS:] or ["- (none)"]),
            "A call that was cut off may or may not have taken effect: check before you repeat it.",
        ]
    )


def iteration_of(reply: ModelMessage) -> Iteration:
    """A reply as one line."""
    calls = [f"called {call.name}({call.arguments})" for call in reply.calls]
    parts = [_one_line(part) for part in (reply.text, *calls) if part]
    names = tuple(storable(call.name) for call in reply.calls)
    return Iteration(_one_line("; ".join(parts), 3 * _PART_CHARS_MAX), names)


def result_of(result: ToolResult) -> Result:
    """A call's result as one line."""
    return Result(result.call_id, result.name, _one_line(result.text) or "a file", result.error)


def _one_line(text: str, chars_max: int = _PART_CHARS_MAX) -> str:
    """Both ends are kept, since a command's failure is often its last words."""
    line, half = storable(" ".join(text.split())), chars_max // 2
    return line if len(line) <= chars_max else f"{line[:half]} [...] {line[-half:]}"
