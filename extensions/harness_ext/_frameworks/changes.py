"""Decides which changes to a run's `deps` or `context` a step may store as its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from harness_ext._frameworks.edits import Snapshot, Unstorable

CHANGES, REFUSAL = "@changes", "@refusal"
_PARALLEL = (
    "another call or run was using it at the same time, so nothing tells whose change it is: run "
    "them one at a time (`sequential=True` on a tool of Pydantic AI, "
    "`max_function_tool_concurrency=1` in the SDK), or return the value as the tool's result"
)
_SETTLED = (
    "its `reconcile` or a person may complete it without that change: return the value as its "
    "result, and make the change in the framework's hook after the call"
)
_watches: dict[int, list["Watch"]] = {}  # Of the steps under way, by the parts that they can reach.


class Watch:
    """What one step does to `subject`. `step` is its id, and it `settles` if it is in doubt."""

    def __init__(self, subject: Any, step: str, *, settles: bool) -> None:
        self._before, self._step, self._settles = Snapshot(subject), step, settles
        self._shared: set[int] = set()

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Note the parts that other steps can reach meanwhile, apart from those above this one."""
        parts = [id for id, part in self._before.parts.items() if part.contents is not None]
        for id in parts:
            for other in _watches.setdefault(id, []):
                if not self._step.startswith(other._step + "/"):
                    self._shared.add(id)
                    other._shared.add(id)
            _watches[id].append(self)
        try:
            yield
        finally:
            for id in parts:
                _watches[id].remove(self)
                if not _watches[id]:
                    del _watches[id]

    def _objection(self, part: int) -> str | None:
        return _SETTLED if self._settles else _PARALLEL if part in self._shared else None

    def notes(self, name: str) -> dict[str, Any]:
        """What to store with the step: its changes so far, or why the run can't go on."""
        try:
            edits = self._before.edits(self._objection)
        except Unstorable as error:
            path, why = error.args
            field = ".".join(["deps", *map(str, path)])
            return {
                REFUSAL: f"`{field}` (or that of `context`) changed during {name}, and a restart "
                f"couldn't repeat that, since {why}. If it may be lost, keep it in an attribute "
                "whose name starts with `_`"
            }
        return {CHANGES: edits} if edits else {}
