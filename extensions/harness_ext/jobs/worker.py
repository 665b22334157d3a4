"""A job is a task that owns one run of an agent at a time. A restart stops the run, not the job."""

import types
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, cast

import attrs
import msgspec

from harness import (
    Context,
    Done,
    Extension,
    Handle,
    Harness,
    Join,
    Outcome,
    Step,
    Task,
    Tool,
    phase,
)
from harness.agent import (
    Agent,
    Budget,
    Exchange,
    Model,
    ModelError,
    ModelMessage,
    Send,
    Text,
    UserMessage,
    around_request,
)
from harness.journal import Reader
from harness_ext.jobs import briefing
from harness_ext.jobs.state import Closed, Entry, Item, Job, Opened, Resumed, load, stream_of


def _conversation(ctx: Context) -> str:
    return f"job {ctx.idempotency_key}"


def _job_above(ctx: Context, levels: int) -> str:
    return ctx.id.rsplit("/", levels)[0]


async def _update_task(ctx: Context, title: str, done: bool = False, notes: str = "") -> str:
    """Add a line to the checklist, or change the one with this title. It outlives restarts."""
    ctx.append(stream_of(_job_above(ctx, 2)), Item(title, done, notes))
    return "Noted."


async def _finish(ctx: Context, summary: str) -> str:
    """End the job, once its goal is met."""
    ctx.append(stream_of(_job_above(ctx, 2)), Closed("done", summary))
    return summary


_TOOLS: list[Tool[..., str]] = [
    Tool(_update_task, name="update_task", replay="safe", callers="model"),
    Tool(_finish, name="finish", replay="safe", callers="model", ends_run=True),
]


class _JobTask(Task[Job]):
    worker: ClassVar[Any]
    goal: str
    checklist: list[str] = []
    iterations: Annotated[int, msgspec.Meta(ge=1)] = 50

    @phase
    async def open(self, ctx: Context) -> Step[Job]:
        for entry in (Opened(self.goal, self.iterations), *map(Item, self.checklist)):
            ctx.append(stream_of(ctx.id), entry)
        return self._run(ctx, briefing.BEGIN)

    def _run(self, ctx: Context, prompt: str) -> Step[Job]:
        run = ctx.start(self.worker.agent(prompt, conversation=_conversation(ctx)))
        return Join([run], then=self.review)

    @phase
    async def review(self, ctx: Context, outcomes: Sequence[Outcome[str]]) -> Step[Job]:
        job, (outcome,) = load(ctx.harness.journal, ctx.id), outcomes
        if job.status != "running":
            return Done(job)
        if job.iterations >= job.iterations_max:
            ending = Closed("out_of_iterations", f"all {job.iterations} iterations are used")
        elif outcome.status == "completed":
            return self._run(ctx, briefing.GO_ON)
        elif outcome.abort_reason != "restart":
            ending = Closed("failed", outcome.message)
        elif job.resumes >= self.worker.resumes_max:
            why = f"it was cut off again after {job.resumes} resumes, and won't be resumed again"
            ending = Closed("interrupted", why)
        else:
            # Stored before the work goes on, in case it is the work that kills the process.
            ctx.append(stream_of(ctx.id), Resumed())
            return self._forget(ctx)
        _note(ctx, job, ending)
        return Done(job)

    def _forget(self, ctx: Context) -> Step[Job]:
        # One conversation serves all of the job's runs, so that one budget covers them.
        return Join([ctx.start(self.worker.agent.chore(_conversation(ctx), "reset"))], self.resume)

    @phase
    async def resume(self, ctx: Context, outcomes: Sequence[Outcome[None]]) -> Step[Job]:
        if outcomes[0].abort_reason == "restart":
            return self._forget(ctx)
        outcomes[0].unwrap()
        return self._run(ctx, briefing.digest(load(ctx.harness.journal, ctx.id)))

    async def abort(self, ctx: Context, reason: str) -> None:
        ctx.append(stream_of(ctx.id), Closed("aborted", f"it was stopped ({reason})"))


def _note(ctx: Context, job: Job, entry: Entry, *, at_once: bool = False) -> None:
    ctx.append(stream_of(job.id), entry, at_once=at_once)
    job.apply(entry)


class Worker:
    """Works on jobs with one model and one set of tools. Add it to an extension with `ext.add`.

    `budget` caps each job over all its resumes, of which it gets `resumes_max`.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model,
        instructions: str = "",
        tools: Iterable[Any] = (),
        budget: Budget | None = None,
        resumes_max: int = 3,
    ) -> None:
        self.name, self.resumes_max = name, resumes_max
        self.agent = Agent(
            f"{name}_agent",
            model=model,
            instructions=instructions,
            tools=[*tools, *_TOOLS],
            budget=budget,
            turns_max=2**31,
            on_restart="stop",
        )
        self._task: Any = types.new_class(
            "Job", (_JobTask,), {}, lambda body: body.update(worker=self)
        )

    def declare(self, extension: Extension) -> None:
        """Called by `Extension.add`."""
        for tool in _TOOLS:
            if extension.definitions.get(tool.name) is not tool:
                extension.add(tool)
        extension.add(self.agent)
        extension.task(name=self.name)(self._task)
        around_request(extension)(self._iterate)

    def __call__(
        self, goal: str, *, checklist: Iterable[str] = (), iterations: int = 50
    ) -> Task[Job]:
        """Describe a job that may take this many replies from the model."""
        return cast("Task[Job]", self._task(goal, list(checklist), iterations))

    async def start(
        self, h: Harness, id: str, goal: str, *, checklist: Iterable[str] = (), iterations: int = 50
    ) -> Handle[Job]:
        """Start a job or, if this worker has one with the id, give that one as it is stored."""
        record = h.record(id)
        if record is not None and record.name == self.name and (handle := await h.handle(id)):
            return handle
        return await h.start(self(goal, checklist=checklist, iterations=iterations), id=id)

    def running(self, reader: Reader) -> list[Job]:
        """This worker's unfinished jobs, oldest first."""
        records = reader.records(status="unfinished", name=self.name)
        return [load(reader, record.id) for record in records][::-1]

    async def _iterate(self, ctx: Context, exchange: Exchange, send: Send) -> ModelMessage:
        request = exchange.request
        if ctx.name != self.agent.name or request.turn is None:
            return await send()
        if Job not in ctx.scratch:
            job = load(ctx.harness.journal, _job_above(ctx, 1))
            # The brief stays as it was at the run's start, which keeps the provider's cache warm.
            ctx.scratch[Job] = job, UserMessage((Text(briefing.brief(job)),), note=True)
        job, brief = ctx.scratch[Job]
        if job.iterations >= job.iterations_max:
            raise ModelError("the job's iterations are used up")
        exchange.request = attrs.evolve(request, messages=[brief, *request.messages])
        reply = await send()
        _note(ctx, job, briefing.iteration_of(reply), at_once=True)
        return reply
