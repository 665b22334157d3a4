"""Gives each run of an agent in one piece of code a key that a rerun gives it too.

Runs that the code makes in order are numbered, and their input is checked. Concurrent ones may
begin in another order after a restart, so they are found by their input.
"""

import itertools
from typing import Any, NamedTuple

import anyio
import msgspec

from harness import Context, DefinitionError, KeyConflict
from harness.extend import Keys
from harness_ext._frameworks.inputs import Given, Label, label_of
from harness_ext._frameworks.values import is_same

REWORDED = ".@reworded"  # After the key of a run that went on with another prompt.
_OTHERS_SECONDS_MAX = 30
_ADVICE = "give each run a `ctx.step(..., key=, replay='safe')` of its own"


class Place(NamedTuple):
    """A run that is concurrent and new has no `key` yet."""

    key: str | None
    label: str
    is_reworded: bool = False


class Places:
    """The runs of one attempt of a phase or a tool."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._keys = ctx, Keys(ctx)
        self._unclaimed = self._stored("concurrent")
        self._earlier = self._stored("run") | self._unclaimed
        self._in_order = itertools.count(1)
        self._concurrent = itertools.count(len(self._unclaimed) + 1)
        self._all_claimed = anyio.Event()
        self._salt = next((each.salt for each in self._earlier.values()), ctx.idempotency_key)
        self._claimed: list[tuple[Label, list[Any]]] = []
        self._reworded: set[str] = set()  # The agents whose only stored run had another prompt.

    def _key(self, kind: str, number: int) -> str:
        return f"{kind}{self._keys.visit}.{number}"

    def _stored(self, kind: str) -> dict[str, Label]:
        found: dict[str, Label] = {}
        while label := self._label_at(key := self._key(kind, len(found) + 1)):
            found[key] = label
        return found

    def _label_at(self, key: str) -> Label | None:
        if (ending := getattr(self._keys.record(key), "ending", None)) is None:
            return None
        return msgspec.json.decode(msgspec.json.decode(ending.value, type=str), type=Label)

    def claim(self, agent: str, given: Given, *, in_order: bool) -> Place:
        """The place of a run. It raises if the run might get what another has stored."""
        label, unseen = label_of(agent, given, self._salt)
        if agent in self._reworded:
            raise self._swapped(agent)
        for other, its_unseen in self._claimed:
            if label.matches(other) and not is_same(unseen, its_unseen):
                raise DefinitionError(
                    f"two runs of {agent!r} in {self._ctx.id} differ only in what isn't stored, "
                    f"such as a secret or a client, so a restart could swap them: {_ADVICE}"
                )
        text = msgspec.json.encode(label).decode()
        if in_order:
            key = self._key("run", next(self._in_order))
            place = Place(key, text, self._is_reworded(key, label))
        else:
            place = Place(self._find(label), text)
        self._claimed.append((label, unseen))
        return place

    def _find(self, label: Label) -> str | None:
        for key, stored in self._unclaimed.items():
            if label.matches(stored):
                del self._unclaimed[key]
                if not self._unclaimed:
                    self._all_claimed.set()
                return key
        return None

    def _is_reworded(self, key: str, label: Label) -> bool:
        """Only an agent's lone run may have another prompt than the stored one."""
        agent = label.agent
        if (before := self._label_at(key)) is None:
            return False
        if before.agent != agent:
            raise KeyConflict(
                f"{self._keys.id(key)} is a run of the agent {before.agent!r}, and the code now "
                f"runs {agent!r} in its place: restore the name, or the order of the runs"
            )
        if label.matches(before) and not self._keys.record(key + REWORDED):
            return False
        stored = sum(each.agent == agent for each in self._earlier.values())
        claimed = any(each.agent == agent for each, _ in self._claimed)
        if stored > 1 or claimed or not label.has_deps_of(before):
            raise self._swapped(agent)
        self._reworded.add(agent)
        return True

    def _swapped(self, agent: str) -> KeyConflict:
        return self._keys.misfit(
            f"a run of {agent!r} in {self._ctx.id} has other input than the one stored in its "
            "place, so runs may have changed places: restore their order, prompts and `deps` (or "
            f"`context`), and in new code {_ADVICE}"
        )

    async def new_key(self, agent: str) -> str:
        """The key of a concurrent run that matches no stored one."""
        if self._unclaimed:
            # It is new only if every stored run comes back. Or it is one of them, changed.
            with anyio.move_on_after(_OTHERS_SECONDS_MAX) as waiting:
                await self._all_claimed.wait()
            if waiting.cancelled_caught:
                raise KeyConflict(
                    f"the concurrent runs of {self._ctx.id} are known by their input, and that of "
                    f"{agent!r} has changed: restore it, and in new code {_ADVICE}"
                )
        return self._key("concurrent", next(self._concurrent))
