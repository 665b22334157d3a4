"""What an owner remembers is what the server has, whatever is written, fetched or forgotten."""

import random
from weakref import WeakSet

import pytest
from msgspec import Raw
from msgspec.structs import replace

from harness.journal import Batch, Event, Queued, Record, Wanted, open_store
from harness.rules.records import Ending
from harness_ext.postgres import memory, recall

IDS = [f"{root}{below}" for root in "ab" for below in ("", "/1", "/1/x", "/2")]
STREAMS = ["s", "t"]


class Author:
    """Makes commits such as a runner could."""

    def __init__(self, store, rng):
        self.store, self.rng, self.seq = store, rng, 0
        self.records, self.signals, self.events = {}, {}, []

    def commit(self):
        rng, batch = self.rng, Batch()
        id = rng.choice(IDS)
        if id in self.records and rng.random() < 0.15:
            batch.forgotten.append(id)
            self.records = {k: r for k, r in self.records.items() if not k.startswith(id)}
            self.signals = {k: s for k, s in self.signals.items() if not s.task.startswith(id)}
        if self.signals and rng.random() < 0.3:
            signal = self.signals.pop(rng.choice([*self.signals]))
            rng.choice([batch.dropped, batch.consumed]).append(signal.seq)
        if self.events and rng.random() < 0.3:
            batch.erased.append(self.events.pop(rng.randrange(len(self.events))))
        for id in rng.sample(IDS, 2):
            self.seq += 1
            batch.events.append(Event(self.seq, 0, id, "entry", "1", 0, rng.choice(STREAMS)))
            self.events.append(self.seq)
            if id not in self.records and id.rpartition("/")[0] in ("", *self.records):
                record = Record(self.seq, id, "tool", "work", Raw(b"{}"), 0)
                self.records[id] = batch.inserted[id] = record
            elif id in self.records and rng.random() < 0.5:
                ended = {"ending": Ending("completed"), "ended_ms": self.seq}
                self.records[id] = batch.updated[id] = replace(self.records[id], **ended)
            elif id in self.records:
                self.signals[self.seq] = Queued(self.seq, id, "Go", f"{self.seq % 5}", "{}")
                if self.store.signalled(id, self.signals[self.seq].key):
                    self.signals[self.seq] = replace(self.signals[self.seq], key=None)
                batch.signals.append(self.signals[self.seq])
        self.store.stage(batch)
        self.store.commit()


def answers(store, id, key, stream, number):
    return (
        store.record(id),
        store.records_by_id(IDS),
        [*store.below(id)],
        sorted(store.unfinished_below(id)),
        store.signals_to(id),
        store.signalled(id, key),
        store.events(number * 10, 3, stream=stream),
        store.latest(number, stream=stream),
        store.latest(),
    )


@pytest.mark.parametrize("seed", range(3))
def test_memory_gives_the_answers_of_the_server(url, monkeypatch, seed):
    monkeypatch.setattr(memory, "_RESTING_BYTES_MAX", 6000)
    monkeypatch.setattr(memory, "_BUSY_BYTES_MAX", 9000)
    monkeypatch.setattr(memory, "_TAIL_BYTES_MAX", 3000)
    monkeypatch.setattr(memory, "_TURNS_SPARED", seed)
    monkeypatch.setattr(recall, "_SMALL", (2, 10**6))
    monkeypatch.setattr(recall, "_LARGE", (6, 10**6))
    rng = random.Random(seed)
    with open_store(url) as store:
        author, rows = Author(store, rng), store.rows

        def read_as_commits_pass(sql, given):
            found = rows(sql, given)
            for _ in range(rng.randrange(3) if "harness.fetch" in sql else 0):
                author.commit()
            return found

        store.rows = read_as_commits_pass
        for _ in range(60):
            id, key, stream = rng.choice(IDS), f"{rng.randrange(5)}", rng.choice(STREAMS)
            number = rng.randrange(9)
            author.commit()
            wants = Wanted([id]), Wanted(below=[id]), Wanted(keys={(id, key)})
            store.fetch(rng.choice([*wants, Wanted(streams={stream: number})]))
            remembered = answers(store, id, key, stream, number)
            with store.snapshot():
                assert remembered == answers(store, id, key, stream, number)


def test_memory_stays_within_its_bounds(url, monkeypatch):
    monkeypatch.setattr(memory, "_BUSY_BYTES_MAX", 2**20)
    large = Raw(b'"' + b"x" * 10_000 + b'"')
    with open_store(url) as store:
        store.fetch(Wanted(streams={"s": 1}))
        for first in range(1, 1000, 50):
            seqs = range(first, first + 50)
            records = [
                Record(n, f"r/{n}" if n % 2 else f"{n}", "tool", "t", large, 0) for n in seqs
            ]
            events = [Event(n, 0, "", "entry", bytes(large).decode(), 0, "s") for n in seqs]
            store.stage(Batch({record.id: record for record in records}, events=events))
            store.commit()
        kept = store._memory
        records = sum(len(tree.records) for tree in kept.trees.values())
        assert records + sum(len(tail.entries) for tail in kept.tails.values()) < 250
        assert len([*store.below("r")]) == 500


def stored_with_large_inputs(store, count, size, **more):
    large = Raw(b'"' + b"x" * size + b'"')
    records = {
        f"{n}": Record(n, f"{n}", "tool", "t", large, 0, **more) for n in range(1, count + 1)
    }
    store.stage(Batch(records))
    store.commit()
    return records


def test_a_backlog_of_large_arguments_is_not_read_back_to_be_run(url, monkeypatch):
    monkeypatch.setattr(memory, "_BUSY_BYTES_MAX", 2**20)
    monkeypatch.setattr(memory.Memory, "_all", WeakSet())
    with open_store(url) as store:
        assert not store.lacks(Wanted(stored_with_large_inputs(store, 5, 500_000)))


def test_no_one_fetch_brings_a_whole_backlog(url, monkeypatch):
    monkeypatch.setattr(recall, "_LARGE", (100, 15_000))
    with open_store(url) as store:
        records = stored_with_large_inputs(store, 5, 10_000)
    with open_store(url) as store:
        sizes, rows = [], store.rows

        def counted(sql, given):
            found = rows(sql, given)
            sizes.append(sum(row[4] is not None for row in found))
            return found

        store.rows = counted
        store.fetch(Wanted([*records, "absent"]))
        assert (store.records_by_id([*records, "absent"]), sizes) == (records, [2, 2, 1])


def test_a_fetch_does_not_push_out_what_was_wanted_along_with_it(url, monkeypatch):
    monkeypatch.setattr(memory, "_RESTING_BYTES_MAX", 15_000)
    with open_store(url) as store:
        ids = stored_with_large_inputs(store, 3, 10_000, ending=Ending("completed"), ended_ms=1)
        assert not store.lacks(Wanted(["3"])) and store.lacks(Wanted(["1"]))
        store.fetch(Wanted(ids))
        assert not store.lacks(Wanted(ids))
