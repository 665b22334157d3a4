"""What the author of an extension may need beyond `harness` itself."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from harness.define.closures import StepOptions
from harness.define.context import Caller, Context
from harness.define.definition import Definition
from harness.define.errors import KeyConflict
from harness.define.policies import Duration, seconds_of
from harness.define.questions import Approval
from harness.define.redaction import REDACTED, URL_PASSWORD, looks_secret, redact
from harness.define.registry import Registry
from harness.define.schema import schema_of
from harness.define.tool import Work
from harness.define.values import Codec, codec_of, storable
from harness.rules import orders
from harness.rules.cycles import Search
from harness.rules.keys import escape
from harness.rules.records import Asked, Record
from harness.rules.recovery import Decision, Recovery
from harness.runtime.code.context import RunningContext
from harness.runtime.code.handles import current

__all__ = [
    "REDACTED",
    "URL_PASSWORD",
    "Caller",
    "Codec",
    "Decision",
    "Definition",
    "Duration",
    "Keys",
    "Record",
    "Recovery",
    "Registry",
    "Search",
    "StepOptions",
    "Work",
    "ask_approval",
    "check_same_caller",
    "codec_of",
    "current_context",
    "escape",
    "looks_secret",
    "needs_extra",
    "redact",
    "root_of",
    "schema_of",
    "seconds_of",
    "storable",
]


def current_context() -> Context | None:
    """The context of the phase, tool, hook or handler that is running, if any is."""
    return cast("Context | None", current.get())


def root_of(ctx: Context) -> Record:
    """The record of the root above running code, committed or not. Its status may be old."""
    return cast(RunningContext, ctx).node.root


class Keys:
    """What code that makes up named keys for others must know of their context."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = cast(RunningContext, ctx)

    @property
    def visit(self) -> int:
        """A number that differs from phase to phase of a task, as their keys must."""
        return self._ctx.node.record.visit

    @property
    def on_loop(self) -> bool:
        """Whether this is the thread of the harness's event loop."""
        return threading.get_ident() == self._ctx.services.loop.thread

    @property
    def in_order(self) -> bool:
        """Whether this is the code's own task, which a rerun takes through the same order."""
        return self._ctx.services.loop.current_task() is self._ctx.home

    def id(self, key: str) -> str:
        """The id that the operation with this key has, or will have."""
        return f"{self._ctx.id}/{self._ctx.prefix}{self._ctx.named(key)}"

    def record(self, key: str) -> Record | None:
        """What is stored under this key, by this run of the code or an earlier one."""
        return self._ctx.services.table.record(self.id(key))

    def misfit(self, why: str) -> KeyConflict:
        """The error for code that doesn't fit what is stored. It blocks the work, caught or not."""
        return self._ctx.cannot_read(KeyConflict(why))


async def ask_approval(ctx: Context, tool: str, arguments: dict[str, Any], *, key: str) -> Approval:
    """Ask what `approval=True` asks, about a call that something else will make."""
    running, shown = cast(RunningContext, ctx), bytes(codec_of(Any).show(arguments)).decode()
    running.check_wait(running.services.handles)
    asked = Asked(f"Approve {tool}({shown})?", {"type": "boolean"}, tool=tool, arguments=arguments)
    answer = await running.ask_at(running.key(key), codec_of(bool | Approval), asked, None)
    return answer if isinstance(answer, Approval) else Approval(answer)


def check_same_caller(root: Record, metadata: Mapping[str, Any] | None) -> None:
    """Raise the `KeyConflict` that a start would, if this work was started with other metadata."""
    orders.check_same_caller(root, orders.pack_metadata(metadata, 2**62))


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports: if one fails, say which extra installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: run `pip install 'durable-harness[{extra}]'`",
            name=error.name,
        ) from None
