"""The names under which a server's tools are installed."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

_NAME_CHARS_MAX = 64  # What every provider of models accepts.


def fitted(name: str) -> str:
    """A name that a model can call."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if len(name) <= _NAME_CHARS_MAX else _with_digest(name, name)


def _with_digest(name: str, of: str) -> str:
    return f"{name[: _NAME_CHARS_MAX - 9]}_{hashlib.sha256(of.encode()).hexdigest()[:8]}"


class Names:
    """No two tools get one name, even if a call is described before the server has listed them.

    A tool gets its fitted name unless that could stand for another, and else one with a digest.
    """

    def __init__(self, prefix: str, reserved: Iterable[str]) -> None:
        self._prefix = prefix
        self._listed: dict[str, set[str]] = {}
        self._given: dict[str, str | None] = dict.fromkeys(reserved)

    def recall(self, given: Mapping[str, str]) -> None:
        """Keep names for the tools that had them before. One that two have had is nobody's."""
        for name, tool in given.items():
            if self._given.setdefault(name, tool) != tool:
                self._given[name] = None

    def learn(self, tools: Iterable[str]) -> None:
        """Take note of all that the server lists, installed or not."""
        listed = defaultdict[str, set[str]](set)
        for tool in tools:
            listed[fitted(self._prefix + tool)].add(tool)
        self._listed = listed

    def of(self, tool: str) -> str:
        """The installed name for one of the server's own."""
        name = fitted(self._prefix + tool)
        alone = tool.isascii() and self._listed.get(name, {tool}) == {tool}
        unchanged = name == self._prefix + tool
        if name and (unchanged or alone) and self._given.setdefault(name, tool) == tool:
            return name
        return _with_digest(name, tool)
