"""Runs the hooks around a tool's body, and asks for its approval."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from harness.define.errors import BadValue, Blocked, DefinitionError
from harness.define.outcome import Code, FinalStatus, Outcome
from harness.define.tool import Call, Tool
from harness.define.values import storable
from harness.rules import keys, transitions
from harness.rules.records import NULL, Ending
from harness.runtime import failures
from harness.runtime.context import Running
from harness.runtime.output import clip
from harness.runtime.table import Node

if TYPE_CHECKING:
    from harness.runtime.scheduler import Scheduler

H = TypeVar("H")
_CLOSING_SECONDS_MAX = 5
_APPROVAL = "@approval."


class _Hooks(Running):
    space = "hook"
    definition: Tool[..., Any]

    def each(self, hooks: Sequence[H], when: str) -> Iterator[H]:
        """The hooks in turn, each with a key space that other hooks' coming and going leaves be."""
        names: list[str] = []
        for hook in () if self.node.record.unhooked else hooks:
            names.append(name := keys.escape(getattr(hook, "__name__", "hook")))
            self.prefix, self.position = f"@{when}.{name}.{names.count(name)}.", 0
            yield hook


class BeforeHooks(_Hooks):
    """Its result is the final arguments, as JSON and decoded."""

    async def code(self) -> tuple[Raw, Any]:
        k, tool = self.k, self.definition
        data, arguments = self.node.record.input, self.node.value
        self.node.value = None
        call = tool.call_of(arguments)
        for hook in self.each(k.registry.before_hooks, "before"):
            changed = await hook(self, call)
            if changed is not None and not (
                isinstance(changed, Call) and changed.name == tool.name
            ):
                raise DefinitionError(
                    f"a `before_tool` hook returned {changed!r:.100}: return None or "
                    "`call.replace(...)`, or raise Blocked"
                )
            # Packed even if the hook returned nothing, since it may have changed them in place.
            data, arguments = tool.pack_call(changed or call, k.bounds.value_bytes_max, k.waits)
            call = tool.call_of(arguments)
        if tool.approval is True or (tool.approval and tool.approval(call)):
            await self._approve(data)
        return data, arguments

    async def _approve(self, data: Raw) -> None:
        # The key is made from the arguments, so a yes can never pass for other ones.
        canonical = msgspec.json.encode(msgspec.json.decode(data), order="sorted")
        part = _APPROVAL + hashlib.sha256(canonical).hexdigest()[:16]
        for id in list(self.node.children or ()):
            last = id.rpartition("/")[2]
            if _APPROVAL in last and not last.endswith(part) and (stale := self.k.table.live(id)):
                self.k.abort(stale, "leftover")
        prompt = f"Approve {self.name}({bytes(data).decode()})?"
        if not await self.ask_at(part, bool, prompt, None, False):
            raise Blocked("the approval was refused")

    def settle(self, result: Any, error: BaseException | None) -> None:
        k, node = self.k, self.node
        if self.stopped:
            return
        if error is None:
            self.commit_entries()
            if node.definition is self.definition:
                data, node.value = result
                node.vetted = NULL if data == node.record.input else data
        elif isinstance(error, Blocked):
            why = clip(storable(str(error)), 4096) or "a hook blocked it"
            k.conclude(node, transitions.failure("blocked", why))
        else:
            k.conclude(node, failures.ending_of(error))


class AfterHooks(_Hooks):
    """Its result is the final ending. Until then, nothing of the body's result is stored."""

    def __init__(
        self,
        k: "Scheduler",
        node: Node,
        tool: Tool[..., Any],
        ending: Ending,
        entries: list[tuple[str, str]] | None,
    ) -> None:
        super().__init__(k, node, tool)
        self._ending = ending
        if k.closing:  # A thread has returned, and its result is worth a short wait.
            self.timeout = _CLOSING_SECONDS_MAX
        self.entries = entries if ending.status == "completed" else None

    async def code(self) -> Outcome[Any]:
        k, tool, record = self.k, self.definition, self.node.record
        call = tool.call_of(transitions.load(record, tool, k.waits))
        outcome = transitions.outcome_of(replace(record, ending=self._ending), tool, k.waits)
        for hook in self.each(k.registry.after_hooks, "after"):
            changed = await hook(self, call, outcome)
            if changed is not None and not isinstance(changed, Outcome):
                raise DefinitionError(
                    f"an `after_tool` hook returned {changed!r:.100}: return None or "
                    "`outcome.replace(...)`"
                )
            outcome = changed or outcome
        return outcome

    def settle(self, result: Any, error: BaseException | None) -> None:
        if error is None and not self.cancelled:
            try:
                self._store(result)
                return
            except BadValue as refusal:
                error = refusal
        if error is not None and not self.stopped:
            self._conclude(failures.ending_of(error))

    def _conclude(self, ending: Ending) -> None:
        if ending.status != "completed" and self._ending.code != "error":
            self.k.table.save(self.node, replace(self.node.record, in_doubt=True))
        self.k.conclude(self.node, ending)

    def _store(self, outcome: Outcome[Any]) -> None:
        k, node, bytes_max = self.k, self.node, self.k.bounds.value_bytes_max
        known = outcome.status in get_args(FinalStatus) and outcome.code in (None, *get_args(Code))
        texts = outcome.message, outcome.traceback, outcome.output
        if not known or not all(isinstance(text, str) for text in texts):
            raise BadValue(
                "an `after_tool` hook must give text as `message` and `output`, a `status` from "
                f"{get_args(FinalStatus)}, and a `code` from {get_args(Code)}"
            )
        ending = transitions.failure(outcome.code or "error", outcome.message, outcome.traceback)
        if outcome.status == "completed":
            data, _ = self.definition.result.pack(outcome.value, bytes_max, k.waits)
            ending = Ending("completed", data)
        details = k.pack(outcome.details)
        output = clip(storable(outcome.output), k.bounds.output_bytes_max)
        if (output, details) != (node.record.output, node.record.details):
            node.output = None
            k.table.save(node, replace(node.record, output=output, details=details))
        if outcome.status == "completed":
            self.commit_entries()
        self._conclude(ending)
