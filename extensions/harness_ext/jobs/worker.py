"""A job is a task that owns one run of an agent at a time. A restart stops the run, not the job."""

import inspect
import types
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal, cast
from weakref import WeakValueDictionary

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
    Message,
    Model,
    ModelError,
    ModelMessage,
    Send,
    Text,
    ToolResult,
    UserMessage,
    around_request,
    read_conversation,
)
from harness.extend import check_same_caller
from harness.journal import Reader
from harness_ext.jobs import briefing
from harness_ext.jobs.state import (
    Closed,
    Entry,
    Follower,
    Item,
    Iteration,
    Job,
    Opened,
    Result,
    Resumed,
    Updated,
    load,
    stream_of,
)

# While a job's run or one of its calls is running, they share what has been read of its history.
_followers: WeakValueDictionary[tuple[Harness, int], Follower] = WeakValueDictionary()


def _conversation(ctx: Context) -> str:
    return f"job {ctx.idempotency_key}"


def _job_above(ctx: Context, journal: Reader) -> str:
    """The id of the nearest job, which is further up from a script's or a subagent's call."""
    id = ctx.id
    while id := id.rpartition("/")[0]:
        record = journal.record(id)
        definition = record and ctx.harness.registry.definitions.get(record.name)
        if issubclass(getattr(definition, "cls", object), _JobTask):
            return id
    raise LookupError(f"{ctx.name} works only inside a job")


async def _current(ctx: Context) -> tuple[Job, Follower]:
    """The job that this code works for, with all that has been added to it so far."""
    h = ctx.harness
    fresh = await h.read(lambda journal: Follower(journal, _job_above(ctx, journal)))
    ctx.scratch[Follower] = follower = _followers.setdefault((h, fresh.seq), fresh)
    job = follower.take(await h.read(follower.news))
    if follower.is_behind:
        await ctx.flush()
        job = follower.take(await h.read(follower.news))
    return job, follower


async def _update_task(
    ctx: Context,
    index: int | None = None,
    done: bool | None = None,
    notes: str | None = None,
    title: str | None = None,
) -> str:
    """Change the checklist's line with this index, or give only a title to add a line.

    What you leave out stays as it is. The checklist outlives restarts.
    """
    job, follower = await _current(ctx)
    entry: Entry
    if index is None and title is not None and job.index_of(title) is None:
        entry = Item(title, bool(done), notes or "")
    else:
        index = job.index_of(title or "") if index is None else index
        if index is None or not 1 <= index <= len(job.checklist):
            lines = len(job.checklist)
            raise ValueError(f"the checklist has {lines} lines: give an `index`, or a new `title`")
        entry = Updated(index, title, done, notes)
    # At once, to learn a new line's number. A rerun finds the line, and changes nothing.
    follower.add(ctx, entry)
    job, _ = await _current(ctx)
    index = index or job.index_of(title or "") or len(job.checklist)
    return briefing.line_of(index, job.checklist[index - 1])


async def _finish(
    ctx: Context, summary: str, status: Literal["done", "failed"] = "done", report: str = ""
) -> str:
    """End the job. Call this alone, with the status `failed` unless the goal is met.

    `summary` is a sentence or two, and `report` is for a longer account.
    """
    job, _ = await _current(ctx)
    if ctx.id.rsplit("/", 2)[0] != job.id:
        raise ValueError("a script or a subagent can't end the job: its own model calls `finish`")
    last = next(entry for entry in reversed(job.history) if isinstance(entry, Iteration))
    if set(last.calls) != {"finish"}:
        raise ValueError("it came with other calls: read their results, and then call it alone")
    ctx.append(stream_of(job.id), Closed(status, summary, report))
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
        read, (outcome,) = ctx.harness.read, outcomes
        follower = await read(lambda journal: Follower(journal, ctx.id))
        job, name = follower.take(await read(follower.news)), _conversation(ctx)
        # No request has followed the run's last calls, so their results are still to be noted.
        if job.status in ("running", "aborted") and (
            chat := await read(lambda journal: read_conversation(journal, name))
        ):
            for result in _new_results(follower, chat.messages):
                ctx.append(stream_of(job.id), result)
                job.apply(result)
        if job.status == "aborted":  # It has been retried since.
            return self._go_on(ctx)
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
            return self._go_on(ctx)
        ctx.append(stream_of(ctx.id), ending)
        job.apply(ending)
        return Done(job)

    def _go_on(self, ctx: Context) -> Step[Job]:
        # Stored before the work goes on, in case it is the work that kills the process.
        ctx.append(stream_of(ctx.id), Resumed())
        return self._forget(ctx)

    def _forget(self, ctx: Context) -> Step[Job]:
        # One conversation serves all of the job's runs, so that one budget covers them.
        return Join([ctx.start(self.worker.agent.chore(_conversation(ctx), "reset"))], self.resume)

    @phase
    async def resume(self, ctx: Context, outcomes: Sequence[Outcome[None]]) -> Step[Job]:
        job = await ctx.harness.read(lambda journal: load(journal, ctx.id))
        if job.status == "aborted":
            return self._go_on(ctx)
        if outcomes[0].abort_reason == "restart":
            return self._forget(ctx)
        outcomes[0].unwrap()
        return self._run(ctx, briefing.digest(job))

    async def abort(self, ctx: Context, reason: str) -> None:
        ctx.append(stream_of(ctx.id), Closed("aborted", f"it was stopped ({reason})"))


def _new_results(follower: Follower, messages: Sequence[Message]) -> list[Result]:
    """The results since the model's last call that the job's history lacks."""
    latest = takewhile(lambda each: not getattr(each, "calls", ()), reversed(messages))
    results = [briefing.result_of(each) for each in latest if isinstance(each, ToolResult)]
    return [result for result in reversed(results) if result.call_id not in follower.results]


def _with_own_tools(tools: Any) -> Any:
    if isinstance(tools, Iterable):
        return [*tools, *_TOOLS]

    async def choose(ctx: Context) -> list[Any]:
        chosen = await made if inspect.isawaitable(made := tools(ctx)) else made
        return [*chosen, *_TOOLS]

    return choose


class Worker:
    """Works on jobs with one model and one set of tools. Add it to an extension with `ext.add`.

    `budget` caps each job over all its resumes, of which it gets `resumes_max`.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model | Sequence[Model],
        instructions: str | Callable[[Context], str | Awaitable[str]] = "",
        tools: Iterable[Any] | Callable[[Context], Any] = (),
        budget: Budget | None = None,
        resumes_max: int = 3,
    ) -> None:
        self.name, self.resumes_max = name, resumes_max
        self.agent = Agent(
            f"{name}_agent",
            model=model,
            instructions=instructions,
            tools=_with_own_tools(tools),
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
        self._task.__definition__.keeps_own_record = True
        around_request(extension, guards=False)(self._iterate)

    def __call__(
        self, goal: str, *, checklist: Iterable[str] = (), iterations: int = 50
    ) -> Task[Job]:
        """Describe a job that may take this many replies from the model."""
        return cast("Task[Job]", self._task(goal, list(checklist), iterations))

    async def start(
        self,
        h: Harness,
        id: str,
        goal: str,
        *,
        checklist: Iterable[str] = (),
        iterations: int = 50,
        metadata: Mapping[str, Any] | None = None,
    ) -> Handle[Job]:
        """Start a job or, if this worker has one with the id, give that one as it is stored."""
        record = await h.read(lambda _: h.record(id))
        if record is not None and record.name == self.name and (handle := await h.handle(id)):
            check_same_caller(record, metadata)
            return handle
        return await h.start(
            self(goal, checklist=checklist, iterations=iterations), id=id, metadata=metadata
        )

    def running(self, reader: Reader) -> list[Job]:
        """This worker's unfinished jobs, oldest first."""
        records = reader.records(status="unfinished", name=self.name)
        return [load(reader, record.id) for record in records][::-1]

    async def _iterate(self, ctx: Context, exchange: Exchange, send: Send) -> ModelMessage:
        request = exchange.request
        if ctx.name != self.agent.name or request.turn is None:
            return await send()
        job, follower = await _current(ctx)
        for result in _new_results(follower, exchange.new):
            follower.add(ctx, result)
        if job.iterations >= job.iterations_max:
            raise ModelError("the job's iterations are used up")
        # The brief changes only when the first message does, which keeps the provider's cache warm.
        first, brief = ctx.scratch.get(UserMessage, (None, None))
        if first is not request.messages[0]:
            brief = UserMessage((Text(briefing.brief(job)),), note=True)
            ctx.scratch[UserMessage] = request.messages[0], brief
        exchange.request = attrs.evolve(request, messages=[brief, *request.messages])
        reply = await send()
        follower.add(ctx, briefing.iteration_of(reply))
        return reply
