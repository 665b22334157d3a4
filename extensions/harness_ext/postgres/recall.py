"""Answers an owner's reads from its `Memory`, and fills that ahead of them."""

import abc
import bisect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from harness.journal import FORMAT, Event, Queued, Record, Store, Wanted, read_records
from harness_ext.postgres.memory import Memory, Tail, Tree, lineage

T = TypeVar("T")
# A tree comes whole with any of its records if it is small. More must be asked for by name.
_SMALL = 200, 2**18
_LARGE = 50_000, 32 * 2**20
_FETCH = "SELECT * FROM harness.fetch({0}, {1})"


class Recalling(Store):
    """Any read that memory can't answer goes to the server, as does each in a snapshot."""

    _memory: Memory

    @abc.abstractmethod
    def _in_snapshot(self) -> bool: ...

    def _recall(self, id: str, answer: Callable[[Tree], T | None]) -> T | None:
        with self._memory.lock:
            tree = self._memory.trees.get(id.partition("/")[0])
            return None if tree is None or self._in_snapshot() else answer(tree)

    def _known(self, id: str) -> list[Record | None] | None:
        return self._recall(id, lambda tree: [tree.records.get(id)] if tree.knows(id) else None)

    def record(self, id: str) -> Record | None:
        return known[0] if (known := self._known(id)) else super().record(id)

    def records_by_id(self, ids: Sequence[str]) -> dict[str, Record]:
        known = {id: found[0] for id in ids if (found := self._known(id))}
        read = super().records_by_id([id for id in ids if id not in known])
        return read | {id: record for id, record in known.items() if record is not None}

    def _below(self, id: str) -> list[Record] | None:
        def answer(tree: Tree) -> list[Record] | None:
            found = (
                each for each in tree.records.values() if each and each.id.startswith(id + "/")
            )
            return sorted(found, key=operator.attrgetter("id")) if tree.is_whole(id) else None

        return self._recall(id, answer)

    def below(self, id: str) -> Iterator[Record]:
        return super().below(id) if (found := self._below(id)) is None else iter(found)

    def unfinished_below(self, id: str) -> list[str]:
        if (found := self._below(id)) is None:
            return super().unfinished_below(id)
        return [record.id for record in found if record.ended_ms is None]

    def signals_to(self, task: str) -> list[Queued]:
        def answer(tree: Tree) -> list[Queued] | None:
            found = (each for _, each in sorted(tree.signals.items()) if each.task == task)
            return [*found] if tree.is_whole(task) else None

        return super().signals_to(task) if (found := self._recall(task, answer)) is None else found

    def signalled(self, task: str, key: str) -> bool:
        sent = self._recall(task, lambda tree: _was_sent(tree, task, key))
        return super().signalled(task, key) if sent is None else sent

    def _tail(self, stream: str | None) -> Tail | None:
        if (tail := self._memory.tails.get(stream or "")) is None or self._in_snapshot():
            return None
        self._memory.note_use(tail)
        return tail

    def events(self, after: int = 0, limit: int = 500, *, stream: str | None = None) -> list[Event]:
        with self._memory.lock:
            if (tail := self._tail(stream)) and max(after, 0) >= tail.floor:
                start = bisect.bisect_right(tail.entries, after, key=operator.attrgetter("seq"))
                return tail.entries[start : start + limit]
        return super().events(after, limit, stream=stream)

    def latest(self, count: int = 1, *, stream: str | None = None) -> list[Event]:
        with self._memory.lock:
            last = self._memory.last_event
            if stream is None and count == 1 and last is not None and not self._in_snapshot():
                return [*last]
            if (tail := self._tail(stream)) and (not tail.floor or count <= len(tail.entries)):
                return tail.entries[max(0, len(tail.entries) - count) :]
        return super().latest(count, stream=stream)

    def lacks(self, wanted: Wanted) -> bool:
        if not (wanted.below or wanted.keys or wanted.streams):
            trees = (self._memory.trees.get(id.partition("/")[0]) for id in wanted.ids)
            # As for nearly every attempt. A busy tree is kept anyway.
            if all(tree and tree.awake and tree.name in tree.whole for tree in trees):
                return False
        return any(self._missing(wanted).values())

    def _missing(self, wanted: Wanted) -> dict[str, Any]:
        """What `harness.fetch` must be asked for. The rest is kept a while longer."""
        memory, ids, tops = self._memory, set[str](), dict[str, tuple[int, int]]()
        keys, streams = [], []

        def tree_of(id: str) -> Tree:
            if (tree := memory.trees.get(root := id.partition("/")[0])) is None:
                tree = Tree(root)
            else:
                memory.note_use(tree)
            if not tree.surveyed:
                tops.setdefault(root, _SMALL)
            ids.update(each for each in lineage(id) if not tree.knows(each))
            return tree

        with memory.lock:
            for id in filter(self.partition.has, wanted.ids):
                tree_of(id)
            for id in filter(self.partition.has, wanted.below):
                if not (tree := tree_of(id)).is_whole(id) and id not in tree.too_large:
                    tops[id] = _LARGE
            for id, key in wanted.keys:
                if self.partition.has(id) and _was_sent(tree_of(id), id, key) is None:
                    keys.append((id, key))
            for name, count in wanted.streams.items():
                rows, tail = min(count, _LARGE[0]), self._tail(name)
                if not tail or (tail.floor and len(tail.entries) < rows and not tail.too_large):
                    streams.append((name, rows))
        trees = [(id, *most) for id, most in tops.items()]
        return {"ids": [*ids.union(tops)], "trees": trees, "keys": keys, "streams": streams}

    def fetch(self, wanted: Wanted) -> None:
        with self._memory.fetching() as missed:
            if not any((asked := self._missing(wanted)).values()):
                return
            asked |= {"bytes_max": _LARGE[1], "last": self._memory.last_event is None}
            self._memory.spare(wanted.ids | wanted.below)
            found: dict[str, list[Any]] = {kind: [] for kind in "rsel"}
            for kind, *row in self._fetch_rows(asked):
                found[kind].append(row)
            rows = [(seq, id, text) for _, seq, id, text, *_ in found["r"] if text is not None]
            records = read_records(self.name, FORMAT, rows)
            with self._memory.lock:
                fetched: list[Tree | Tail] = [
                    *self._keep_trees(asked, found, records),
                    *self._keep_tails(asked, found),
                ]
                if asked["last"]:
                    self._memory.last_event = [_event_of(row) for row in found["l"]]
                self._memory.take_in(missed, fetched)

    def _fetch_rows(self, asked: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        """The server says nothing until it has all the rows, so a lot takes several trips."""
        while True:
            rows, later = self.rows(_FETCH, (msgspec.json.encode(asked).decode(),)), []
            for row in rows:
                kind, top, _, id, text, *_ = row
                if (kind, top, text) == ("r", None, None):
                    later.append(id)
                else:
                    yield row
            if not later:
                return
            asked = asked | {"ids": later, "trees": [], "keys": [], "streams": [], "last": False}

    def _keep_trees(
        self, asked: dict[str, Any], found: dict[str, list[Any]], records: list[Record]
    ) -> Iterator[Tree]:
        memory = self._memory
        yield from map(memory.put_record, records)
        yield from map(memory.put_absent, asked["ids"])
        for _, seq, task, value, name, key, number in found["s"]:
            if value is not None:
                sent_ms, pending = divmod(number, 2)
                yield memory.put_signal(Queued(seq, task, name, key, value, bool(pending), sent_ms))
        for task, key in asked["keys"]:
            (tree := memory.tree(task)).keys.setdefault((task, key), False)
            tree.bytes += len(task) + len(key)
            yield tree
        cut = {top for top, _, _, text, *_ in (*found["r"], *found["s"]) if text is None}
        for id, *most in asked["trees"]:
            yield (tree := memory.tree(id))
            tree.surveyed |= id == tree.name
            if id not in cut:
                tree.whole.add(id)
            elif (*most,) == _LARGE:
                tree.too_large.add(id)

    def _keep_tails(self, asked: dict[str, Any], found: dict[str, list[Any]]) -> Iterator[Tail]:
        memory, floors = self._memory, {name: 0 for name, _ in asked["streams"]}
        counts = dict.fromkeys(floors, 0)
        for name, seq, _, detail, *_ in found["e"]:
            floors[name] = max(floors[name], seq if detail is None else 0)
            counts[name] += detail is not None
        for name, rows in asked["streams"]:
            yield (tail := memory.tails.setdefault(name, Tail(name, floors[name])))
            tail.floor = min(tail.floor, floors[name])
            tail.too_large = counts[name] < rows or rows == _LARGE[0]
        for row in reversed(found["e"]):
            if row[1] > floors[row[0]]:
                memory.put_entry(memory.tails[row[0]], _event_of(row))


def _was_sent(tree: Tree, task: str, key: str) -> bool | None:
    return tree.keys.get((task, key), False if tree.is_whole(task) else None)


def _event_of(row: Sequence[Any]) -> Event:
    stream, seq, task, detail, kind, previous, at_ms = row
    return Event(seq, at_ms, task, kind, detail, int(previous), stream)
