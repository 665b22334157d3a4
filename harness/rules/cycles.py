"""Finds waits that would never end, in a graph of what waits for what."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

N = TypeVar("N", bound=Hashable)


class Search(Generic[N]):
    """A node is free if all the nodes of one of its ways are. Whatever never comes free is stuck.

    Each node that can be reached is visited once, so the whole search takes linear time.
    """

    def __init__(self, starts: Iterable[N], ways: Callable[[N], Iterable[list[N]]]) -> None:
        self._to_visit, self._ways = [*starts], ways
        self._free: set[N] = set()
        self._needed_by: defaultdict[N, list[tuple[N, dict[N, None]]]] = defaultdict(list)
        self.stuck: dict[N, list[dict[N, None]]] = {}
        """The nodes that aren't known to be free, with what each of their ways still lacks."""
        self.cost = 0
        """How many nodes and edges it has looked at."""

    def go_on(self, budget: float = float("inf")) -> bool:
        """Search for about this much more `cost`. True once `stuck` is final."""
        most = self.cost + budget
        while self._to_visit and self.cost < most:
            self.cost += 1
            if (node := self._to_visit.pop()) not in self._free and node not in self.stuck:
                self._visit(node)
        return not self._to_visit

    def _visit(self, node: N) -> None:
        ways = []
        for way in self._ways(node):
            self.cost += len(way)
            if not (lacking := {each: None for each in way if each not in self._free}):
                self._set_free(node)
                return
            ways.append(lacking)
        self.stuck[node] = ways
        for lacking in ways:
            self._to_visit += lacking
            for each in lacking:
                self._needed_by[each].append((node, lacking))

    def _set_free(self, first: N) -> None:
        freed = [first]
        for node in freed:
            self._free.add(node)
            for other, lacking in self._needed_by.pop(node, ()):
                del lacking[node]
                if not lacking and self.stuck.pop(other, None) is not None:
                    freed.append(other)

    def cycles(self) -> Iterator[list[N]]:
        """Cycles of stuck nodes that share none. There is one at least, if any node is stuck."""
        seen: set[N] = set()
        for node in self.stuck:
            path = []
            while node not in seen:
                seen.add(node)
                path.append(node)
                node = next(iter(self.stuck[node][0]))
            if node in path:
                yield path[path.index(node) :]
