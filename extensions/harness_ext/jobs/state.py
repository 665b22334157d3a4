"""A job's history, and the state that it adds up to."""

from typing import Literal

import msgspec
from msgspec import Struct

from harness.journal import Reader

Status = Literal["running", "done", "interrupted", "out_of_iterations", "failed", "aborted"]


class _Entry(Struct, frozen=True, tag=str.lower):
    pass


class Opened(_Entry, frozen=True):
    """The first entry."""

    goal: str
    iterations_max: int


class Item(_Entry, frozen=True):
    """A line of the checklist. In the history, it replaces the line with the same title."""

    title: str
    done: bool = False
    notes: str = ""


class Iteration(_Entry, frozen=True):
    """One reply of the model, in a line."""

    summary: str


class Resumed(_Entry, frozen=True):
    """A restart cut the job off, and it went on."""


class Closed(_Entry, frozen=True):
    """The last entry."""

    status: Status
    message: str


Entry = Opened | Item | Iteration | Resumed | Closed


class Job(Struct):
    """Where a job stands. `message` is its summary once it is done, or else why it stopped."""

    id: str
    goal: str = ""
    iterations_max: int = 0
    status: Status = "running"
    message: str = ""
    iterations: int = 0
    resumes: int = 0
    checklist: list[Item] = []
    history: list[Entry] = []

    def apply(self, entry: Entry) -> None:
        """Take in the next entry."""
        self.history.append(entry)
        match entry:
            case Opened():
                self.goal, self.iterations_max = entry.goal, entry.iterations_max
            case Item():
                items = {item.title: item for item in self.checklist} | {entry.title: entry}
                self.checklist = list(items.values())
            case Iteration():
                self.iterations += 1
            case Resumed():
                self.resumes += 1
            case Closed():
                self.status, self.message = entry.status, entry.message


def stream_of(id: str) -> str:
    """The stream that holds the history of the job with this stored id."""
    return f"job/{id}"


def read_job(reader: Reader, id: str) -> Job | None:
    """The job with this id, or None if there is none or it has yet to begin."""
    record = reader.resolve(id)
    job = record and load(reader, record.id)
    return job if job and job.history else None


def load(reader: Reader, id: str) -> Job:
    """What is committed of the job with this stored id."""
    job, record = Job(id), reader.record(id)
    # Entries from before its start are those of a pruned job that had the same id.
    for event in reader.entries(stream_of(id), record.seq if record else 0):
        job.apply(msgspec.json.decode(event.detail, type=Entry))
    return job
