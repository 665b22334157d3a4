"""Finds waits that would never end, in a graph of what waits for what."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

N = TypeVar("N", bound=Hashable)
Edges = Callable[[N], Iterable[N]]
Ways = Callable[[N], list[list[N]]]
"""The ways in which a node can go on, each with all that must go on first."""


def closes_cycle(waiter: N, awaited: Iterable[N], ahead: Edges[N], behind: Edges[N]) -> bool:
    """Whether any of `awaited` leads back to `waiter`.

    It searches from both ends in step, so a long chain on one side costs nothing.
    """
    for forward, backward in zip(
        _reach(awaited, ahead), _reach(behind(waiter), behind), strict=False
    ):
        if forward is waiter or backward is waiter:
            return True
    return False


def _reach(first: Iterable[N], edges: Edges[N]) -> Iterator[N]:
    """The far end of each edge that can be reached."""
    stack, seen = [iter(first)], set()
    while stack:
        for node in stack[-1]:
            yield node
            if node not in seen:
                seen.add(node)
                stack.append(iter(edges(node)))
                break
        else:
            stack.pop()


def endless_cycle(start: N, ways: Ways[N]) -> list[N]:
    """A cycle that `start` can never get past, or nothing if it can go on."""
    found, reached = {}, [start]
    for node in reached:
        if node not in found:
            found[node] = ways(node)
            reached += (each for way in found[node] for each in way)
    lacking: dict[N, list[tuple[N, set[N]]]] = {node: [] for node in found}
    free = [node for node, options in found.items() if not all(options)]
    for node, options in found.items():
        for way in map(set, options):
            for each in way:
                lacking[each].append((node, way))
    stuck = found.keys() - free
    for node in free:
        for other, way in lacking[node]:
            way.discard(node)
            if not way and other in stuck:
                stuck.remove(other)
                free.append(other)
    path: dict[N, None] = {}
    while start in stuck and start not in path:
        path[start] = None
        start = next(each for each in found[start][0] if each in stuck)
    return list(path)[list(path).index(start) :] if path else []
