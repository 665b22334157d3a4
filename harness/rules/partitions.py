"""Which partition of a journal has what. All that has one key is in one partition, for ever."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from harness.define.errors import DefinitionError
from harness.rules import keys

EVERYWHERE = "-all"
"""The end of the `uid` of a command that each partition applies, and replies to."""
_SLOT_DIGITS = 7
# A schedule's firings stay with their schedule. A store that routes in SQL says all this again.
_FIRING = re.compile(r"(@[0-9]{4}-[0-9T:.-]{14,18}Z(\+[0-9]+)?)+$")
_TAG = re.compile(rf"-([0-9a-f]{{{_SLOT_DIGITS}}})$")


def key_of(id: str) -> str:
    """The key of a stored id: its root's id, up to the first `#`."""
    key = id.partition("/")[0].partition("#")[0]
    return _FIRING.sub("", key) if "@" in key else key


def slot_of(id: str) -> int:
    """The number whose remainder, by the count of partitions, says which has this stored id."""
    return int(hashlib.sha256(key_of(id).encode()).hexdigest()[:_SLOT_DIGITS], 16)


def tagged(uid: str, id: str) -> str:
    """A command's `uid` that says where its reply will be: with the work of this stored id."""
    return f"{uid}-{slot_of(id):0{_SLOT_DIGITS}x}"


def slot_in(uid: str) -> int | None:
    """The slot that `tagged` has put into a `uid`, if it did."""
    return int(found[1], 16) if (found := _TAG.search(uid)) else None


def owner_of_conversation(conversation: str) -> str:
    """A stored id with the key of a conversation. A subagent's is `@` and the id of its run."""
    return conversation[1:] if conversation.startswith("@") else keys.escape(conversation)


class Partition(NamedTuple):
    """One of a journal's partitions. A journal that was never divided is its own only one."""

    number: int = 0
    of: int = 1

    def has(self, id: str) -> bool:
        """Whether this is the place for a stored id."""
        return self.of == 1 or slot_of(id) % self.of == self.number

    def check_together(self, id: str, others: Iterable[str], what: str, remedy: str) -> None:
        """Refuse what needs one partition, unless one key ensures that at any count."""
        for other in others if self.of > 1 else ():
            if key_of(other) != key_of(id):
                raise DefinitionError(
                    f"{id} can't {what} {other}, since the journal has partitions and their keys "
                    f"differ: {remedy}".replace("KEY", unquote(key_of(other)))
                )

    def check_wait(self, id: str, awaited: Iterable[str]) -> None:
        """Refuse a stored wait for work that may be in another partition."""
        remedy = "await its handle in a replay-safe tool and wait for that, or use ids `KEY#...`"
        self.check_together(id, awaited, "have a stored wait for", remedy)
