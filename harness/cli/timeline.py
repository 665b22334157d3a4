"""Places times on an axis along which long quiet stretches are cut short."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

# Without the cuts, a day's wait for an approval would shrink every call to nothing.
_QUIET_MS = 60_000


class Axis:
    """Maps times to percentages. `marks` are the times at which something happened."""

    def __init__(self, marks: Iterable[int]) -> None:
        times = sorted(set(marks))
        self.times = times if len(times) > 1 else [times[0], times[0] + 1]
        gaps = [later - earlier for earlier, later in pairwise(self.times)]
        self.cuts = [pair for pair in pairwise(self.times) if pair[1] - pair[0] > _QUIET_MS]
        busy = sum(gap for gap in gaps if gap <= _QUIET_MS)
        cut = max(busy, 1) / max(8, 2 * len(self.cuts))
        places = [0, *accumulate(gap if gap <= _QUIET_MS else cut for gap in gaps)]
        self._places = [100 * place / places[-1] for place in places]

    def place(self, at_ms: int) -> float:
        """How far along the axis a time is."""
        return _interpolate(at_ms, self.times, self._places)

    def time(self, place: float) -> int:
        """The time at a place on the axis."""
        return round(_interpolate(place, self._places, self.times))


def _interpolate(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    at = min(max(bisect_right(xs, x), 1), len(xs) - 1)
    share = (x - xs[at - 1]) / (xs[at] - xs[at - 1])
    return ys[at - 1] + min(max(share, 0), 1) * (ys[at] - ys[at - 1])
