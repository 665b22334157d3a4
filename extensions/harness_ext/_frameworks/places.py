"""Gives each run of an agent in one piece of code a key that a rerun gives it too.

Runs that the code makes in order are numbered, so their prompts may change. Concurrent ones may
begin in another order after a restart, so they are known by what they were given.
"""

import hashlib
import itertools
from typing import Any

import anyio
import msgspec
from pydantic_core import to_json

from harness import Context, KeyConflict
from harness.extend import Keys

_OTHERS_SECONDS_MAX = 30


def _as_data(value: Any) -> bytes:
    try:
        return to_json(value, fallback=lambda each: type(each).__name__, bytes_mode="base64")
    except ValueError:  # It holds itself.
        return b""


class Places:
    """The runs of one attempt of a phase or a tool."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._keys = ctx, Keys(ctx)
        self._in_order = itertools.count(1)
        self._unclaimed: dict[str, list[str]] = {}  # Earlier attempts' concurrent runs, by label.
        self._all_claimed = anyio.Event()
        for number in itertools.count(1):
            if (label := self.label_at(key := self._key("concurrent", number))) is None:
                break
            self._unclaimed.setdefault(label, []).append(key)
        self._concurrent = itertools.count(number)

    def _key(self, kind: str, number: int) -> str:
        return f"{kind}{self._keys.visit}.{number}"

    def label_at(self, key: str) -> str | None:
        """The text of the memo with this key, if there is one."""
        ending = getattr(self._keys.record(key), "ending", None)
        return None if ending is None else msgspec.json.decode(ending.value, type=str)

    def claim(self, agent: str, given: Any) -> tuple[str | None, str]:
        """A run's key, unless it is concurrent and new, and the label to store under that."""
        if given is None:
            key = self._key("run", next(self._in_order))
            if (before := self.label_at(key)) not in (None, agent):
                raise KeyConflict(
                    f"{self._keys.id(key)} is a run of the agent {before!r}, and the code now runs "
                    f"{agent!r} in its place: restore the name, or the order of the runs"
                )
            return key, agent
        data = b"".join(map(_as_data, given))
        label = f"{agent} {hashlib.sha256(data).hexdigest()[:16]}"
        if keys := self._unclaimed.get(label):
            key = keys.pop(0)
            if not any(self._unclaimed.values()):
                self._all_claimed.set()
            return key, label
        return None, label

    async def new_key(self, agent: str) -> str:
        """The key of a concurrent run that matches no stored one."""
        if any(self._unclaimed.values()):
            # It is new only if every stored run comes back. Or it is one of them, changed.
            with anyio.move_on_after(_OTHERS_SECONDS_MAX) as waiting:
                await self._all_claimed.wait()
            if waiting.cancelled_caught:
                raise KeyConflict(
                    f"the concurrent runs of {self._ctx.id} are known by their input, and that of "
                    f"{agent!r} has changed: restore it, and in new code give each run a "
                    "`ctx.step(..., key=, replay='safe')` of its own"
                )
        return self._key("concurrent", next(self._concurrent))
