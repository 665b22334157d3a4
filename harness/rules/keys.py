"""How callers' ids and keys become parts of a stored id, with no two of them colliding."""

import re
import uuid
from collections.abc import Iterator
from typing import TypeVar
from urllib.parse import quote

from harness.define.errors import BadValue

# A leading `@` marks the key space of a hook or handler, and a leading `=` a named key of digits.
_SPECIAL = re.compile(r"^[@=]|[%/\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")
REQUEST = "@request."
OF_HANDLER = "/@abort."  # In the id of all that an abort handler has started, at any depth.
T = TypeVar("T")


def escape(text: str) -> str:
    """`text` as one part of an id."""
    return _SPECIAL.sub(lambda found: quote(found[0], safe="", errors="surrogatepass"), text)


def checked(text: object, what: str, chars_max: int) -> str:
    """A caller's id or key, escaped."""
    if not isinstance(text, str) or not text:
        raise BadValue(f"{what} must be text that isn't empty, not {text!r}")
    if len(text) > chars_max:
        raise BadValue(
            f"{what} has {len(text):,} characters, and `key_chars_max` is {chars_max:,}: "
            "use a hash of it"
        )
    return escape(text)


def named_key(key: object, chars_max: int) -> str:
    """A named key, kept apart from the positions that serve as default keys."""
    escaped = checked(key, "a key", chars_max)
    return "=" + escaped if escaped.isdigit() else escaped


def meanings(text: str) -> list[str]:
    """The stored ids that a caller may mean: of work that was given this id, and the id itself."""
    escaped = escape(text)
    return [escaped] if text == escaped or _UNSTORABLE.search(text) else [escaped, text]


def either(text: str, given: T | None, stored: T | None = None) -> T | None:
    """Choose between the work that was given `text` as its id and the work stored under it."""
    if given is not None and stored is not None:
        raise ambiguity(text)
    return stored if given is None else given


def ambiguity(text: str) -> BadValue:
    """The refusal of an id that has both its `meanings`."""
    return BadValue(
        f"the id {text!r} fits two pieces of work: pass a Handle, or {escape(text)!r} for the "
        "one that the host started with that id"
    )


def check_stream(name: object, chars_max: int) -> None:
    """Refuse what can't name a stream, and the names of the runner's own."""
    if not isinstance(name, str) or not 0 < len(name) <= 2 * chars_max or _UNSTORABLE.search(name):
        raise BadValue(f"a stream's name must be short, valid text, not {name!r:.100}")
    if name[0] == "@":
        raise BadValue(f"streams that start with @ are the runner's own: rename {name!r}")


def key_space(name: str, round: int) -> str:
    """The start of the keys of a hook or handler, which has new ones each time its work is run."""
    return f"@{name}.r{round}." if round else f"@{name}."


def body_space(era: int) -> str:
    """The start of a body's keys, which are new once its work has started over."""
    return f"@era.{era}." if era else ""


def request_id(task: str, key: str) -> str:
    """The id of the record that holds the reply to the signal with this escaped key."""
    return f"{task}/{REQUEST}{key}"


def random_key() -> str:
    """A key for a request that was given none. No escaped key looks like it."""
    return "@" + uuid.uuid4().hex


def is_random(key: str) -> bool:
    """Whether `random_key` made it, so that nobody can send it again."""
    return key.startswith("@")


def above(id: str) -> Iterator[str]:
    """The ids of the work that started this, at any remove, nearest first."""
    while id := id.rpartition("/")[0]:
        yield id
