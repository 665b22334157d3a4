"""What a piece of work does next. The scheduler asks until the answer is to rest or to run code."""

from collections.abc import Callable, Sized
from typing import Literal, Protocol

from harness.define.definition import Definition
from harness.define.tool import Tool
from harness.rules import doubt, loading
from harness.rules.records import Doubt, Record

Action = Literal[
    "rest",  # Nothing is due.
    "time_out",  # Its deadline has passed: abort it.
    "load",  # Read its values with today's code, or block it.
    "interrupt",  # Its code came back after the restart, and is unsafe.
    "wait",  # See whether its wait is over.
    "defer",  # The runner is draining: let go of what it has queued for.
    "vet",  # Run its hooks, and ask for its approval.
    "suspect",  # It may have been made by the original of this backup.
    "begin",  # Pass the gates, store that it has begun, and run it.
    "run",  # Pass the gates, and run a later phase or a rerun.
    "doubt",  # An abort cut off an unsafe body that can be reconciled.
    "delay",  # Set the pause before `reconcile`.
    "reconcile",
    "hold",  # Block it until a person settles it.
    "give_up",  # End it in doubt.
    "compensate",  # Run its abort handler.
    "orphan",  # End it without its code.
    "finish",
]
# What a drain needs some work for: nothing, safe code that is running, or an unsafe body.
Need = Literal[0, 1, 2]


class Facts(Protocol):
    """What a runner knows of one piece of work, beyond its record."""

    @property
    def attempt(self) -> object:
        """Its code that is running or about to, if any is."""

    @property
    def children(self) -> Sized | None:
        """The unfinished work that it owns..."""

    @property
    def helpers(self) -> Sized | None:
        """...and that its cleanup does."""

    @property
    def definition(self) -> Definition | None: ...
    @property
    def value(self) -> object:
        """Its fields or arguments, once `definition` has read them."""

    @property
    def unfit(self) -> bool:
        """Whether today's code has been found missing, or unable to read them."""

    @property
    def vetted(self) -> object:
        """Its arguments after hooks, once those have run."""

    @property
    def awaits_code(self) -> bool:
        """Whether it was recovered in flight, and without its code."""

    @property
    def needed(self) -> Need: ...


class Conditions(Protocol):
    """What holds for all of a runner's work."""

    @property
    def now_ms(self) -> Callable[[], int]: ...
    @property
    def draining(self) -> bool: ...
    @property
    def has_hooks(self) -> bool: ...
    @property
    def restored_seq(self) -> int: ...


def next_action(record: Record, facts: Facts, conditions: Conditions) -> Action:
    """The one step that is due."""
    if record.ended_ms is not None:
        return "rest"
    stopping = record.ending is not None or record.abort_reason is not None
    if (
        record.deadline_ms is not None
        and not stopping
        and record.deadline_ms <= conditions.now_ms()
    ):
        return "time_out"
    if facts.attempt is not None:
        return "rest"
    if stopping or record.doubt is not None:
        return _winding_up(record, facts)
    if record.kind != "tool" and record.kind != "task":
        return "wait"
    if (definition := facts.definition) is None or facts.value is None:
        return "rest" if facts.unfit else "load"
    if facts.awaits_code and doubt.cut_off(record, definition):
        return "interrupt"
    if record.held or record.blocked_by == "rerun":
        return "rest"
    # A parked task that is retried takes its exclusive key again before it goes on waiting.
    if record.wait is not None and not (record.reopened and record.phase is not None):
        return "wait"
    if conditions.draining and facts.needed < (2 if definition.replay == "unsafe" else 1):
        return "defer"
    if record.replay is not None:
        return "run"
    if isinstance(definition, Tool):
        hooked = definition.approval or (conditions.has_hooks and not record.unhooked)
        # Other code may have put it to a person, whose answer this code must still hear.
        if (hooked or record.in_hooks) and facts.vetted is None and record.unbegun:
            return "vet"
        if definition.has_effect and doubt.is_suspect(record, conditions.restored_seq):
            return "suspect"
    return "begin"


def _winding_up(record: Record, facts: Facts) -> Action:
    """Children end first, then the doubt is settled, and then the handler runs."""
    if facts.children:
        return "rest"
    if record.settles and record.effect == "possible" and record.doubt is None:
        return "doubt"
    # A requested abort looks for the code even if it needn't, to say that it is missing.
    wants_code = record.forced and record.ending is None and record.has_code
    if wants_code or loading.needs_code(record):
        if facts.unfit and record.inline and record.stopping:  # Its owner isn't coming back.
            return "finish" if record.doubt is None else "give_up"
        if facts.unfit:
            return "orphan" if record.forced else "rest"
        if facts.value is None or loading.lacks_handler(record, facts.definition):
            return "load"
        if record.blocked_by == "rerun":
            return "rest"
    if record.doubt is not None and isinstance(facts.definition, Tool):
        return _in_doubt(record, record.doubt, facts.definition)
    if record.handler:
        return "compensate"
    return "rest" if facts.helpers else "finish"


def _in_doubt(record: Record, pending: Doubt, tool: Tool[..., object]) -> Action:
    reconciler = tool.reconciler
    if reconciler and pending.failures < reconciler.retry.attempts and not pending.by_hand:
        if not pending.delayed or record.blocked is not None:
            return "delay"
        return "reconcile" if record.wait is None else "wait"
    # With no reconciler, the code is older than what began the call, and mustn't fail it.
    holds = tool.on_doubt == "hold" or reconciler is None or doubt.is_suspicion(pending)
    if holds and not record.stopping:
        return "rest" if record.blocked_by == "doubt" else "hold"
    return "give_up"
