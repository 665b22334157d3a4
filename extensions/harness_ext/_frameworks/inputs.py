"""Describes what a run was given, in salted digests that a rerun can compare."""

import hashlib
from typing import Any, NamedTuple

import msgspec
from pydantic_core import to_json

from harness_ext._frameworks.edits import contents_of, is_declared


class Given(NamedTuple):
    """`words` are a run's prompt and history, and `session` is the id of its session."""

    words: Any = None
    deps: Any = None
    session: Any = None


class Label(msgspec.Struct):
    """What is stored of a run's input. `deps` has a digest for each declared field."""

    agent: str
    salt: str = ""
    words: str = ""
    deps: dict[str, str] = {}

    def has_deps_of(self, other: "Label") -> bool:
        """A deploy may add or remove a field, so only those that both have count."""
        return all(other.deps.get(name, each) == each for name, each in self.deps.items())

    def matches(self, other: "Label") -> bool:
        """Whether nothing stored tells the two apart."""
        return (self.agent, self.words) == (other.agent, other.words) and self.has_deps_of(other)


def _as_data(value: Any, unseen: list[Any], above: tuple[int, ...] = (), top: bool = False) -> str:
    """What may be a secret or a client goes to `unseen` instead."""
    if id(value) in above:
        return ""
    is_secret = hasattr(value, "get_secret_value")
    if not is_secret and (contents := contents_of(value, is_top=top)) is not None:
        everything = contents_of(value, is_top=top, private=True) or {}
        unseen += [each for name, each in everything.items() if name not in contents]
        above = *above, id(value)
        pairs = ([_as_data(each, unseen, above) for each in pair] for pair in contents.items())
        return hashlib.sha256(to_json(sorted(pairs))).hexdigest()
    if isinstance(value, frozenset):
        return _as_data(set(value), unseen, above)
    if isinstance(value, str | bytes):
        return ascii(value)
    if not is_secret and not hasattr(value, "__next__"):  # Reading that would use it up.
        try:
            return to_json(value, bytes_mode="base64").decode()
        except ValueError:
            pass
    unseen.append(value)
    return type(value).__name__


def label_of(agent: str, given: Given, salt: str) -> tuple[Label, list[Any]]:
    """A run's label, and the parts of its `deps` that this leaves out."""
    unseen: list[Any] = []

    def digest(value: Any, left_out: list[Any], top: bool = False) -> str:
        data = salt + _as_data(value, left_out, top=top)
        return hashlib.sha256(data.encode()).hexdigest()[:16]

    deps = {"@session": digest(given.session, []), "@whole": digest(given.deps, unseen, True)}
    if is_declared(given.deps):
        fields = contents_of(given.deps) or {}
        fields.pop("__pydantic_fields_set__", None)
        deps |= {"@whole": ""} | {name: digest(each, []) for name, each in fields.items()}
    return Label(agent, salt, digest(given.words, []), deps), unseen
