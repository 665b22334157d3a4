"""Runs the hooks around a tool's body, and asks for its approval."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Raw

from harness.define.errors import BadValue, Blocked, DefinitionError, KeyConflict
from harness.define.outcome import Code, FinalStatus, Outcome
from harness.define.questions import Approval
from harness.define.tool import Call, Tool
from harness.define.values import codec_of, storable
from harness.rules import failures, keys, loading, transitions
from harness.rules.failures import clip
from harness.rules.records import NULL, Asked, Effect, Ending, Space
from harness.runtime.code.context import RunningContext
from harness.runtime.code.services import Services
from harness.runtime.core.node import Node

H = TypeVar("H")
Entries = list[tuple[str, str]] | None
_CLOSING_SECONDS_MAX = 5
_YES_OR_NO: dict[str, object] = {"type": "boolean"}


class _Hooks(RunningContext):
    space: Space = "hook"
    definition: Tool[..., Any]

    def each(self, hooks: Sequence[H], when: str) -> Iterator[H]:
        """The hooks in turn, each with a key space that other hooks' coming and going leaves be."""
        names: list[str] = []
        space = keys.key_space(when, self.node.record.round)
        for hook in () if self.node.record.unhooked else hooks:
            names.append(name := keys.escape(getattr(hook, "__name__", "hook")))
            self.prefix, self.position = f"{space}{name}.{names.count(name)}.", 0
            yield hook


class BeforeHooks(_Hooks):
    """Its result is the final arguments, as JSON and decoded."""

    async def code(self) -> tuple[Raw, Any]:
        tool, node = self.definition, self.node
        data, arguments = node.record.input, self.value
        granted, asked = None, self._asked_before() if node.restarted else []
        for edits in itertools.count():
            # A person's changes go through the hooks too. If those alter them, it asks again.
            data, arguments = await self._hooked(data, arguments, f"before{edits or ''}", asked)
            space = keys.key_space(f"approval{edits or ''}", node.record.round)
            # Once a person has been asked, only their yes lets it run, whatever the rule is now.
            if data == granted or not (
                tool.approval is True
                or any(space in part for part in asked)
                or (tool.approval and tool.approval(tool.call_of(arguments)))
            ):
                break
            if not (changes := await self._approve(tool.input.in_full(arguments), space)):
                break
            data, arguments = self._pack(Call(tool.name, msgspec.json.decode(data) | changes))
            granted = data
        return data, arguments

    def _asked_before(self) -> list[str]:
        """The keys of the questions, open or answered, that were put before a restart."""
        id = self.node.record.id
        return [
            each.id.rpartition("/")[2]
            for each in self.services.journal.below(id)
            if each.kind == "question" and each.parent == id and each.space == "hook"
        ]

    def _pack(self, call: Call[Any]) -> tuple[Raw, Any]:
        services = self.services
        return self.definition.pack_call(call, services.bounds.value_bytes_max, services.handles)

    async def _hooked(
        self, data: Raw, arguments: Any, when: str, asked: list[str]
    ) -> tuple[Raw, Any]:
        tool, space = self.definition, keys.key_space(when, self.node.record.round)
        unheard = asked and [part for part in asked if space in part]
        for hook in self.each(self.services.registry.before_hooks, when):
            unheard = unheard and [part for part in unheard if self.prefix not in part]
            changed = await hook(self, call := tool.call_of(arguments))
            if changed is not None and not (
                isinstance(changed, Call) and changed.name == tool.name
            ):
                raise DefinitionError(
                    f"a `before_tool` hook returned {changed!r:.100}: return None or "
                    "`call.replace(...)`, or raise Blocked"
                )
            # Packed even if the hook returned nothing, since it may have changed them in place.
            data, arguments = self._pack(changed or call)
        if unheard:
            why = f"{self.id}/{unheard[0]} was asked by a `before_tool` hook that is gone"
            error = KeyConflict(f"{why}, so nothing would heed its answer: restore the hook")
            raise self.mismatch(error, False)
        return data, arguments

    async def _approve(self, data: bytes, space: str) -> dict[str, Any] | None:
        """The arguments that a person has changed, if they grant the call."""
        # The key is made from the arguments, so a yes can never pass for other ones.
        canonical = msgspec.json.encode(msgspec.json.decode(data), order="sorted")
        part = space + hashlib.sha256(canonical).hexdigest()[:16]
        for id in list(self.node.children or ()):
            last = id.rpartition("/")[2]
            stale = space in last and not last.endswith(part) and self.services.table.live(id)
            if stale:
                self.services.endings.abort(stale, "leftover")
        prompt = f"Approve {self.name}({data.decode()})?"
        asked = Asked(prompt, _YES_OR_NO, tool=self.name, arguments=msgspec.json.decode(data))
        answer = await self.ask_at(part, codec_of(bool | Approval), asked, None)
        approval = answer if isinstance(answer, Approval) else Approval(answer)
        if not approval.granted:
            raise Blocked("the approval was refused" + (approval.reason and f": {approval.reason}"))
        caller = self.services.registry.definitions.get(self.node.caller_name)
        if self.node.record.by_model and caller and caller.after_approval:
            await caller.after_approval(self)
        return approval.arguments

    def settle(self, result: Any, error: BaseException | None) -> None:
        endings, node = self.services.endings, self.node
        if self.stopped:
            return
        if error is None:
            self.commit_entries()
            if node.definition is self.definition:
                data, node.value = result
                node.vetted = NULL if data == node.record.input else data
        elif isinstance(error, Blocked):
            why = clip(storable(str(error)), 4096) or "a hook blocked it"
            endings.conclude(node, failures.failure("blocked", why))
        else:
            endings.conclude(node, failures.ending_of(error))


class AfterHooks(_Hooks):
    """Its result is the final outcome. Until then, nothing of the body's result is stored."""

    blocks = False

    def __init__(
        self,
        services: Services,
        node: Node,
        tool: Tool[..., Any],
        ending: Ending,
        effect: Effect | None,
        entries: Entries,
    ) -> None:
        super().__init__(services, node, tool)
        self._ending, self._effect, self.entries = ending, effect, entries
        if services.life.is_over:  # A thread has returned, and its result is worth a short wait.
            self.timeout = _CLOSING_SECONDS_MAX

    async def code(self) -> Outcome[Any]:
        tool, handles, ending = self.definition, self.services.handles, self._ending
        call = tool.call_of(loading.state_of(self.node.record, tool, handles))
        record = transitions.conclude(self.node.record, ending, self._effect)
        outcome = loading.outcome_of(record, ending, tool.result, handles)
        for hook in self.each(self.services.registry.after_hooks, "after"):
            changed = await hook(self, call, outcome)
            if changed is not None and not isinstance(changed, Outcome):
                raise DefinitionError(
                    f"an `after_tool` hook returned {changed!r:.100}: return None or "
                    "`outcome.replace(...)`"
                )
            outcome = changed or outcome
        return outcome

    def settle(self, result: Any, error: BaseException | None) -> None:
        if error is None and not self.is_cancelled:
            try:
                self._keep(result)
                return
            except BadValue as refusal:
                error = refusal
        if error is not None and not self.stopped:
            self.services.endings.conclude(self.node, failures.ending_of(error), self._effect)

    def _keep(self, outcome: Outcome[Any]) -> None:
        services, node, bounds = self.services, self.node, self.services.bounds
        known = outcome.status in get_args(FinalStatus) and outcome.code in (None, *get_args(Code))
        texts = outcome.message, outcome.traceback, outcome.output
        if not known or not all(isinstance(text, str) for text in texts):
            raise BadValue(
                "an `after_tool` hook must give text as `message` and `output`, a `status` from "
                f"{get_args(FinalStatus)}, and a `code` from {get_args(Code)}"
            )
        ending = failures.reworded(self._ending, outcome)
        if outcome.status == "completed":
            result = self.definition.result
            ending = Ending(
                "completed", result.dump(outcome.value, bounds.value_bytes_max, services.handles)
            )
        details = services.pack(outcome.details)
        output = clip(storable(outcome.output), bounds.output_bytes_max)
        if (output, details) != (node.record.output, node.record.details):
            node.output = None
            services.table.save(node, transitions.report(node.record, output, details))
        if outcome.status == "completed":
            self.commit_entries()
        services.endings.conclude(node, ending, self._effect)


def end_call(
    services: Services,
    node: Node,
    tool: Tool[..., Any],
    ending: Ending,
    effect: Effect | None = None,
    entries: Entries = None,
) -> None:
    """Store how a call ends, once the `after_tool` hooks have seen that."""
    if services.registry.after_hooks and not node.record.unhooked and ending.code != "interrupted":
        if not services.writer.failed:
            hooks = AfterHooks(services, node, tool, ending, effect, entries)
            services.supervisor.schedule(node, hooks, True)
        return
    for stream, entry in entries or ():
        services.writer.entry(stream, entry, node.record.id)
    services.endings.conclude(node, ending, effect)
