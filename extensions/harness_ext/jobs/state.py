"""A job's history, and the state that it adds up to."""

from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness import Context
from harness.journal import Event, Reader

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


class Updated(_Entry, frozen=True):
    """A change to the line with this number, counted from 1. None leaves a field as it is."""

    index: int
    title: str | None = None
    done: bool | None = None
    notes: str | None = None


class Iteration(_Entry, frozen=True):
    """One reply of the model, in a line, and the names of the tools that it called."""

    summary: str
    calls: tuple[str, ...] = ()


class Result(_Entry, frozen=True):
    """What came of one of the last iteration's calls, in a line. `error` is a `Failed.code`."""

    call_id: str
    name: str
    text: str
    error: str | None = None


class Resumed(_Entry, frozen=True):
    """A restart or an abort cut the job off, and it went on."""


class Closed(_Entry, frozen=True):
    """The last entry."""

    status: Status
    message: str
    report: str = ""


Entry = Opened | Item | Updated | Iteration | Result | Resumed | Closed


class Job(Struct):
    """Where a job stands. `message` is the model's summary, or else why the job stopped."""

    id: str
    goal: str = ""
    iterations_max: int = 0
    status: Status = "running"
    message: str = ""
    report: str = ""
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
                self.status, self.message = "running", ""
            case Item():
                index = self.index_of(entry.title) or len(self.checklist) + 1
                self.checklist[index - 1 : index] = [entry]
            case Updated():
                fields = {"title": entry.title, "done": entry.done, "notes": entry.notes}
                given = {name: value for name, value in fields.items() if value is not None}
                self.checklist[entry.index - 1] = replace(self.checklist[entry.index - 1], **given)
            case Iteration():
                self.iterations += 1
            case Resumed():
                self.resumes += 1
                self.status, self.message = "running", ""
            case Closed():
                self.status, self.message = entry.status, entry.message
                self.report = entry.report

    def index_of(self, title: str) -> int | None:
        """The number of the first line with this title."""
        return next((n for n, item in enumerate(self.checklist, 1) if item.title == title), None)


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
    follower = Follower(reader, id)
    return follower.take(follower.news(reader))


class Follower:
    """Keeps up with a job's committed history, and reads each entry once."""

    def __init__(self, reader: Reader, id: str) -> None:
        self._job, record = Job(id), reader.record(id)
        # Entries from before its start are those of a pruned job that had the same id.
        self.seq = self._cursor = record.seq if record else 0
        self._expected = 0
        self.results: set[str] = set()
        """The calls whose results the history has."""

    def add(self, ctx: Context, entry: Entry) -> None:
        """Put an entry into the next commit."""
        ctx.append(stream_of(self._job.id), entry, at_once=True)
        self._expected = max(self._expected, len(self._job.history)) + 1

    @property
    def is_behind(self) -> bool:
        """Whether entries that were added here may not be committed yet."""
        return len(self._job.history) < self._expected

    def news(self, reader: Reader) -> list[Event]:
        """The entries that it hasn't taken. This only reads, so any thread may call it."""
        return [*reader.entries(stream_of(self._job.id), self._cursor)]

    def take(self, news: list[Event]) -> Job:
        """The job as it stands after these. Another caller may have brought some of them first."""
        for event in [event for event in news if event.seq > self._cursor]:
            self._job.apply(entry := msgspec.json.decode(event.detail, type=Entry))
            self._cursor = event.seq
            if isinstance(entry, Result):
                self.results.add(entry.call_id)
        return self._job
