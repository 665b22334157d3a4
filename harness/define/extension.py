"""A named set of tasks, tools and hooks."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    contextmanager,
)
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, overload

from harness.define.context import Context
from harness.define.definition import Definition, Exclusive, Limits, Replay
from harness.define.errors import DefinitionError
from harness.define.outcome import Outcome
from harness.define.questions import Question
from harness.define.schedule import Schedule
from harness.define.task import Migrate, Task, TaskDefinition
from harness.define.tool import Call, Tool, ToolOptions, check_async

P = ParamSpec("P")
T = TypeVar("T")
TaskClass = TypeVar("TaskClass", bound=type[Task[Any]])
Before = Callable[[Context, Call[Any]], Awaitable[Call[Any] | None]]
After = Callable[[Context, Call[Any], Outcome[Any]], Awaitable[Outcome[Any] | None]]
OnQuestion = Callable[[Any, Question, Outcome[Any] | None], Iterable[tuple[str, Any]]]


class Locals:
    """A typed place for the state that an extension keeps on this object."""

    def __init__(self) -> None:
        self._locals: dict[type, Any] = {}

    def local(self, cls: type[T]) -> T:
        """This object's one instance of `cls`, made by `cls()` at first use, and not stored."""
        if cls not in self._locals:
            self._locals[cls] = cls()
        return self._locals[cls]  # type: ignore[no-any-return]


class Declarable(Protocol):
    """Anything that `Extension.add` takes: a tool, an agent, or a bundle of them."""

    def declare(self, extension: "Extension") -> None: ...


D = TypeVar("D", bound=Declarable)


class ToolDecorator(Protocol):
    """What `ext.tool(...)` returns."""

    @overload
    def __call__(
        self, fn: Callable[Concatenate[Context, P], Coroutine[Any, Any, T]], /
    ) -> Tool[P, T]: ...
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, T]], /) -> Tool[P, T]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Context, P], T], /) -> Tool[P, T]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Tool[P, T]: ...


class Extension(Locals):
    """Tasks, tools and hooks that are installed together."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise DefinitionError(f"an extension's name must be text, not {name!r}")
        super().__init__()
        self.name = name
        self.definitions: dict[str, Definition] = {}
        self.schedules: dict[str, Schedule] = {}
        self.before_hooks: list[Before] = []
        self.after_hooks: list[After] = []
        self.question_hooks: list[OnQuestion] = []
        self.lifespans: list[Callable[[Any], AsyncIterator[None]]] = []
        self.wrappers: list[Callable[[Context], AbstractContextManager[None]]] = []

    def __repr__(self) -> str:
        return f"Extension({self.name!r})"

    def add(self, definition: D) -> D:
        """Add a tool, an agent or a schedule that was made elsewhere, and return it."""
        if not hasattr(definition, "declare"):
            raise DefinitionError(f"can't add {definition!r}: use `ext.tool` or `ext.task` on it")
        definition.declare(self)
        return definition

    @overload
    def task(self, cls: TaskClass, /) -> TaskClass: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        version: int = 1,
        migrate: Migrate | None = None,
        limit: Limits = None,
        exclusive: Exclusive = None,
        replay: Replay = "safe",
    ) -> Callable[[TaskClass], TaskClass]: ...
    def task(self, cls: Any = None, /, **options: Any) -> Any:
        """Declare a `Task` class.

        `migrate(state, from_version)` upgrades stored fields to `version`. `exclusive` gives a key
        that one task holds at a time. With `replay="unsafe"`, a restart ends a begun task.
        """

        def declare(cls: Any) -> Any:
            self.add(TaskDefinition(cls, **options))
            return cls

        return declare if cls is None else declare(cls)

    @overload
    def tool(
        self, fn: Callable[Concatenate[Context, P], Coroutine[Any, Any, T]], /
    ) -> Tool[P, T]: ...
    @overload
    def tool(self, fn: Callable[P, Coroutine[Any, Any, T]], /) -> Tool[P, T]: ...
    @overload
    def tool(self, fn: Callable[Concatenate[Context, P], T], /) -> Tool[P, T]: ...
    @overload
    def tool(self, fn: Callable[P, T], /) -> Tool[P, T]: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> ToolDecorator: ...
    def tool(self, fn: Any = None, /, **options: Any) -> Any:
        """Declare a function as a tool. Unless `replay="safe"`, each call begins at most once."""

        def declare(fn: Any) -> Any:
            return self.add(Tool(fn, **options))

        return declare if fn is None else declare(fn)

    def before_tool(self, hook: Before) -> Before:
        """Run `hook(ctx, call)` before every tool. It can return a changed call, or block it."""
        check_async(hook, "a `before_tool` hook", "ctx, call")
        self.before_hooks.append(hook)
        return hook

    def after_tool(self, hook: After) -> After:
        """Run `hook(ctx, call, outcome)` after every tool's body. It can return a new outcome."""
        check_async(hook, "an `after_tool` hook", "ctx, call, outcome")
        self.after_hooks.append(hook)
        return hook

    def on_question(self, hook: OnQuestion) -> OnQuestion:
        """Call the plain `hook(h, question, outcome)` as a question is asked, and as it ends.

        `outcome` is None at first. It gives (stream, entry) pairs, which go into the same commit.
        """
        self.question_hooks.append(hook)
        return hook

    def lifespan(self, fn: Callable[[Any], AsyncIterator[None]]) -> None:
        """Run an async generator `fn(h)` to its `yield` before any work runs, and on at the close.

        Recovery has been recorded by then. Until the `yield`, a wait for a result is refused.
        """
        self.lifespans.append(fn)

    def around(self, fn: Callable[[Context], Iterator[None]]) -> None:
        """Run a generator `fn(ctx)` around all running code, to observe it. Errors are logged."""
        self.wrappers.append(contextmanager(fn))
