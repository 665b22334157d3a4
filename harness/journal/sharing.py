"""How the partitions of a journal share its limits, rates and exclusive keys."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct


class Place(Struct, frozen=True):
    """One slot of a limit, one beginning under a rate, or an exclusive key."""

    number: int
    """No other that this runner wants or holds has it."""
    name: str
    key: str
    sharers: list[str]
    """The names whose holders count against `most`, sorted. Its own is among them."""
    most: int
    period_ms: int


class Ask(Struct, frozen=True):
    """Some work's request for several places at once. It goes by the number of the first."""

    work: str
    rank: tuple[int, int, int]
    """The least goes first."""
    places: list[Place]
    no_wait: bool = False
    """Whether it is refused, and not queued, if its first place is taken."""


class Stall(Struct, frozen=True):
    """Work that can't go on until an ask is granted, or work in another partition ends."""

    ways: list[list[str]]
    """The ways in which it could, each with all the stalled work that must first."""
    ask: Ask | None = None
    """Its own ask, which is one more way."""
    begun: bool = False


class Stalls(Struct, frozen=True):
    """One partition's share of the graph in which a cycle would lie."""

    work: dict[str, Stall] = {}
    slots: list[tuple[Place, list[str]]] = []
    """The slots that stalled work holds, each with its stalled holders."""


class News(Struct):
    """What the commits since the last look have brought."""

    granted: list[int] = []
    refused: list[tuple[int, str]] = []
    """Asks by number, each with the reason."""
    awaited: list[str] | None = None
    """Work that the latest reports wait for and don't cover, if any reports were read."""
    again_ms: int | None = None
    """How soon another `poll` would bring more, if that is known."""


class SharedLimits(Protocol):
    """No method waits. What it is told is stored with the next commit, or not at all."""

    def begin(self, on_news: Callable[[], object], now_ms: Callable[[], int] | None) -> None:
        """Put what `hold` was told in place of all that earlier runners held or asked for.

        Any thread may call `on_news`, when a `poll` would bring some. `now_ms` is a test's clock.
        """

    def hold(self, place: Place, work: str) -> None:
        """Take a place whatever its limit says, for work that had it before a restart."""

    def ask(self, ask: Ask) -> None:
        """Join the queue."""

    def free(self, number: int, *, spent: bool = False) -> None:
        """Give up a place, granted or not. One that is `spent` comes free after its period."""

    def report(self, stalls: Stalls, *, look: bool) -> None:
        """Replace the last report. With `look`, an ask that is the newest in a cycle is refused."""

    def poll(self) -> None:
        """Have the next commit bring news, even if it tells nothing."""

    def seal(self) -> None:
        """A commit is about to be staged. What is told from now on belongs to the next."""

    def news(self) -> News:
        """Take the news."""
