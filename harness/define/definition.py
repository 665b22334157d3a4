"""What tasks and tools have in common."""

import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

from harness.define.errors import DefinitionError
from harness.define.policies import Limit
from harness.define.values import Codec

Replay = Literal["safe", "unsafe"]
Limits = int | Limit | Sequence[Limit] | None
Exclusive = Callable[[Any], str | None] | None


class Definition:
    """A named kind of work. `input` is the codec of a task's fields or a tool's arguments."""

    kind: Literal["task", "tool"]
    input: Codec
    result: Codec
    description: str
    version = 1
    in_thread = False
    needs_no_record = False
    """Whether it may begin before its record is durable, since a crash leaves nothing to do."""

    def __init__(self, name: str, replay: Replay, limit: Limits, exclusive: Exclusive) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise DefinitionError(f"a {self.kind}'s name must be printable text, not {name!r}")
        if replay not in ("safe", "unsafe"):
            raise DefinitionError(f"`replay` of {name} must be 'safe' or 'unsafe', not {replay!r}")
        if exclusive is not None and not callable(exclusive):
            raise DefinitionError(
                f"`exclusive` of {name} takes a function of the arguments that returns a key"
            )
        given = () if limit is None else limit if isinstance(limit, Sequence) else (limit,)
        self.name = name
        self.replay = replay
        self.exclusive = exclusive
        self.limits = tuple(each if isinstance(each, Limit) else Limit(each) for each in given)
        self.gated = bool(self.limits or exclusive)
        """Whether it may have to queue before it begins."""

    @property
    def has_handler(self) -> bool:
        """Whether there is an abort handler."""
        raise NotImplementedError

    def declare(self, extension: Any) -> None:
        """Called by `Extension.add`."""
        if self.name in extension.definitions:
            raise DefinitionError(
                f"extension {extension.name!r} already has a {self.name!r}: pass another `name=`"
            )
        extension.definitions[self.name] = self

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"


def hints_of(fn: Callable[..., Any], subject: str) -> dict[str, Any]:
    """The evaluated annotations of `fn`."""
    try:
        return typing.get_type_hints(fn, include_extras=True)
    except NameError as error:
        raise DefinitionError(
            f"the annotations of {subject} can't be read ({error}): define or import each type "
            "at the top level of the module, before it is used"
        ) from error


def refuse_foreign_constraints(hint: Any, subject: str) -> None:
    """Outside a pydantic model nothing enforces pydantic's constraints, so they can't be let by."""
    foreign = type(hint).__module__.partition(".")[0] in ("pydantic", "annotated_types")
    if foreign and not isinstance(hint, type) and not hasattr(hint, "model_dump"):
        raise DefinitionError(
            f"{subject} has {type(hint).__name__} from pydantic, which would be ignored here: "
            "write `Annotated[T, msgspec.Meta(gt=0, description=...)]`, or take a model"
        )
    for part in typing.get_args(hint):
        refuse_foreign_constraints(part, subject)
