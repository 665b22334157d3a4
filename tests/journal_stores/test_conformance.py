"""What every store must do. Each test runs on SQLite and on PostgreSQL."""

import random
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec import Raw
from msgspec.structs import replace

from harness import JournalBusy, JournalError
from harness.journal import Batch, Event, Queued, Record, Store, open_inbox, open_reader, open_store
from harness.journal.outlines import Outlines
from harness.rules.records import NEVER_MS, Ending, Wait

AWKWARD = "'\"\\ ? $1 %s _ \n é 🫖 \\u0000"


@pytest.fixture
def store(location):
    with open_store(location) as opened:
        yield opened


def record(seq, id, name="work", **fields):
    return Record(seq, id, "tool", name, Raw(b"{}"), 1000 * seq, **fields)


def ended(record, status="completed"):
    return replace(
        record, ending=Ending(status, code=None if status == "completed" else "error"), ended_ms=1
    )


def entry(seq, stream="log", detail="1"):
    return Event(seq, seq, "", "entry", detail, 0, stream)


def commit(store, *inserted, updated=(), **changes):
    store.stage(Batch({r.id: r for r in inserted}, {r.id: r for r in updated}, **changes))
    store.commit()


def ids(records):
    return [each.id for each in records]


def test_a_commit_is_read_back_by_the_runner_a_reader_and_the_next_runner(location):
    call = record(1, "a", output=AWKWARD + "\0", details=Raw(b'{"b": 1.0, "a": 1e400}'))
    event, signal = entry(2, AWKWARD, AWKWARD), Queued(3, "a", "Go", AWKWARD, AWKWARD)

    def seen(journal):
        assert journal.signalled("a", AWKWARD)
        return journal.record("a"), journal.events(stream=AWKWARD), journal.signals()

    with open_store(location) as store:
        commit(store, call, events=[event], signals=[signal])
        with open_reader(location) as reader:
            assert seen(store) == seen(reader) == (call, [event], [signal])
    with open_store(location, "normal") as store:
        assert seen(store) == (call, [event], [signal])
        commit(store, updated=[ended(call)])
        assert store.record("a").status == "completed"


def test_dormant_rows_are_found_by_name_and_time_until_they_wake(store):
    def dormant(name, after=None, limit=9):
        return [(until_ms, id) for until_ms, _, id in store.dormant(name, after, limit)]

    def awake():
        return ids(store.records(status="unfinished", dormant=False))

    a, b, c = (record(seq, "_abc"[seq], wait=Wait(ms)) for seq, ms in enumerate((9, 5, 9), 1))
    d, busy = record(4, "d", "other", wait=Wait(signals=("Go",))), record(5, "busy")
    commit(store, a, b, c, d, busy, record(6, "busy/1", wait=Wait(1)))
    assert list(store.dormant_names()) == ["other", "work"]
    assert (dormant("other"), dormant("work", limit=1)) == ([(NEVER_MS, "d")], [(5, "b")])
    assert dormant("work", (5, 2, "b")) == [(9, "a"), (9, "c")]
    assert dormant("work", (9, 1, "a")) == [(9, "c")]
    assert awake() == ["busy/1", "busy"]
    assert ids(store.records(status="unfinished")) == ["busy/1", "busy", *"dcba"]

    moved = [replace(a, wait=None), replace(busy, output="."), replace(b, wait=Wait(20))]
    commit(store, updated=[*moved, ended(d, "failed")])
    assert list(store.dormant_names()) == ["work"]
    assert (dormant("work"), awake()) == ([(9, "c"), (20, "b")], ["busy/1", "busy", "a"])
    assert [store.record(each.id) for each in moved] == moved


def test_the_parts_of_a_batch_make_one_commit(store, location):
    commit(store, record(1, "old"), kept := record(2, "kept"))
    batch = Batch(
        {id: record(seq, id) for seq, id in enumerate(["old", "b", "c"], 3)},
        {"kept": ended(kept)},
        [entry(seq) for seq in (6, 7, 8)],
        [Queued(seq, "b", "Go", None, "{}") for seq in (9, 10, 11)],
        consumed=[9, 11],
        forgotten=["old"],
    )
    for part in batch.parts(2):
        assert part.rows <= 2
        store.stage(part)
    with open_reader(location) as reader:
        assert ids(reader.records(status="unfinished")) == ["kept", "old"]
        store.commit()
        assert ids(reader.records(status="unfinished")) == ["c", "b", "old"]
        assert (reader.events(), reader.signals()) == (batch.events, batch.signals[1:2])


def test_nothing_is_seen_before_its_commit(store, location):
    store.stage(Batch({"a": record(1, "a")}))
    with open_reader(location) as reader:
        assert store.record("a") is reader.record("a") is None
        with ThreadPoolExecutor() as thread:
            thread.submit(store.commit).result()
        assert store.record("a") == reader.record("a") == record(1, "a")


def test_a_batch_that_fails_stores_none_of_itself(location):
    with open_store(location) as store:
        commit(store, events=[entry(1)])
        with pytest.raises(JournalError):
            commit(store, record(2, "a"), events=[entry(3), entry(1)])
    with open_store(location) as store:
        assert (store.record("a"), store.events()) == (None, [entry(1)])


def test_there_is_one_runner_at_a_time(location):
    with open_store(location) as first:
        with pytest.raises(JournalBusy, match="stop it first"):
            open_store(location)
        commit(first, record(1, "a"))
    with open_store(location) as second:
        assert second.record("a")


def test_a_reader_creates_no_journal(location):
    for _ in range(2):
        with pytest.raises(JournalError, match="there is no journal"):
            open_reader(location)


def test_records_are_filtered_and_come_newest_first(store):
    a, child, b, c = record(1, "a"), record(2, "a/1", "step"), record(3, "b"), record(4, "c")
    commit(store, a, child, ended(b, "failed"), c)
    commit(store, updated=[ended(child), replace(c, held=True)])
    assert ids(store.records()) == ["c", "b", "a/1", "a"]
    assert ids(store.records(status="unfinished")) == ["c", "a"]
    assert ids(store.records(status=["held", "failed"])) == ["c", "b"]
    assert ids(store.records(status="completed")) == ids(store.records(name="step")) == ["a/1"]
    assert ids(store.records(roots=True, since_ms=1000, until_ms=4000)) == ["b", "a"]


def test_long_lists_cross_pages(store):
    children = [record(n, f"a/{n}") for n in range(1, 1202)]
    commit(store, *children, events=[entry(n) for n in range(1, 1202)])
    assert list(store.records()) == children[::-1]
    assert ids(store.below("a")) == sorted(ids(children))
    assert [each.seq for each in store.entries("log", after=1)] == list(range(2, 1202))


@pytest.mark.parametrize("length", [1, 498, 499, 500, 4096])
def test_ids_of_any_length_are_found_ordered_and_forgotten_exactly(store, length):
    chance = random.Random(length)  # Text that doesn't compress.
    root = "".join(chr(chance.randrange(0x10000, 0x20000)) for _ in range(length))
    tree = [root + end for end in ("/B", "/_", "/a", "/a-", "/a/1", "/é", f"/{root}")]
    others = [root + end for end in ("-", ".x/1", "0", "0/1", "%")]
    everyone = [root, *tree[::-1], *others]
    commit(
        store,
        *(record(seq, id) for seq, id in enumerate(everyone, 1)),
        events=[entry(seq, id) for seq, id in enumerate(everyone, 1)],
        signals=[Queued(seq, id, "Go", id, "{}") for seq, id in enumerate(everyone, 1)],
    )
    assert ids(map(store.record, everyone)) == everyone
    assert ids(store.below(root)) == tree
    assert store.events(stream=root) == store.latest(9, stream=root) == [entry(1, root)]
    assert store.signalled(root, root) and not store.signalled(root, root + "-")
    commit(store, forgotten=[root])
    assert ids(store.records())[::-1] == [each.task for each in store.signals()] == others


def test_a_forgotten_id_can_be_used_again_in_the_same_commit(store):
    commit(store, ended(record(1, "a")), record(2, "a/1"), events=[entry(3), entry(4)])
    commit(store, record(5, "a"), forgotten=["a"], erased=[3])
    while store.release_space():
        pass
    assert (list(store.records()), store.events()) == ([record(5, "a")], [entry(4)])


def test_single_records_and_signals_are_dropped_ahead_of_the_rest_of_a_commit(store):
    signals = [Queued(seq, "a", "Go", f"k{seq}", "{}") for seq in (3, 4, 5)]
    commit(store, record(1, "a"), record(2, "a/1"), signals=signals, events=[entry(2), entry(3)])
    commit(store, dropped=[2, 3, 4], signals=[blank := replace(signals[1], value="null")])
    assert ids(store.records()) == ["a"]
    assert store.signals_between(3, 4) == [blank]
    assert store.events() == [entry(2), entry(3)]


def test_outlines_page_through_rows_with_their_sizes(store):
    def seqs(pages):
        return [row.seq for page in pages for row in page]

    below = [ended(record(seq, f"a/{seq:04}")) for seq in range(10, 1200)]
    others = record(1, "a"), ended(record(2, "a-"), "failed"), record(3, "a/9"), record(4, "a0")
    signals = [Queued(seq, id, "Go", None, '"é"') for seq, id in enumerate(("a", "a/9", "a0"), 5)]
    commit(store, *others, *below, signals=signals, events=[entry(8), entry(9, "other")])
    outlines, in_order = Outlines(store), [*range(10, 1200), 3]
    assert seqs(outlines.below("a")) == seqs(outlines.from_below("a"))[::-1] == in_order
    assert (seqs(outlines.unfinished()), seqs(outlines.failed())) == ([4, 3, 1], [2])
    assert seqs(outlines.roots(3)) == [2, 1]
    assert (seqs(outlines.events(8)), seqs(outlines.entries("log"))) == ([9], [8])
    assert [(row.bytes, bool(row.open)) for row in next(outlines.signals())] == [(4, True)] * 3
    assert sorted(seqs([outlines.some_signals_within("a")])) == [5, 6]
    assert seqs([outlines.by_id(["a-", "nobody"])]) == [2]
    assert store.unfinished_below("a") == ["a/9"]


def test_events_are_read_by_cursor_stream_and_task(store):
    started, done = Event(1, 1, "a", "started", ""), Event(4, 4, "a", "ended", "", previous=1)
    events = [started, entry(2), entry(3, "other"), done, entry(2**40)]
    commit(store, record(1, "a", last_event=4), events=events)
    assert store.events(after=1, limit=2) == events[1:3]
    assert store.latest(2) == events[3:]
    assert store.latest(stream="other") == [events[2]]
    assert store.history(store.record("a")) == [started, done]


def test_a_consumed_signal_is_no_longer_pending_and_keeps_its_key(store):
    first, second, third = (
        Queued(n, "a", "Go", k, "{}") for n, k in enumerate(["k", None, "z"], 1)
    )
    commit(store, signals=[first, second])
    commit(store, signals=[third], consumed=[1, 3])
    assert store.signals() == [second]
    assert [each.pending for each in store.signals(pending=False)] == [False, True, False]
    assert store.signalled("a", "k") and not store.signalled("b", "k")


def test_a_snapshot_does_not_see_later_commits(store, location):
    commit(store, record(1, "a"))
    with open_reader(location) as reader:
        with reader.snapshot(), reader.snapshot():
            assert ids(reader.records()) == ["a"]
            commit(store, record(2, "b"))
            assert ids(reader.records()) == ["a"]
        assert ids(reader.records()) == ["b", "a"]


def test_a_reader_can_tell_whether_there_is_a_runner(location):
    with open_store(location), open_reader(location) as reader:
        assert reader.has_runner()
    with open_reader(location) as reader:
        assert not reader.has_runner()


def test_commands_wait_for_a_runner_and_stay_until_they_are_dropped(location):
    with closing(open_inbox(location)) as inbox:
        assert inbox.pending() == []
        inbox.put("first")
        inbox.put(AWKWARD)
        with open_store(location) as store:
            first, second = store.commands()
            assert (first[1], second[1]) == ("first", AWKWARD)
            store.drop_commands([first[0]])
        with open_store(location) as store:
            assert store.commands() == inbox.pending() == [second]


def test_a_command_rings_the_doorbell(store, location):
    assert store.commands() == []
    with closing(open_inbox(location)) as inbox:
        inbox.put("hello")
    assert select.select([store.doorbell], [], [], 10)[0]
    assert [command for _, command in store.commands()] == ["hello"]


def test_another_thread_gets_a_reader_that_outlives_the_runner(location):
    with open_store(location) as store, closing(open_inbox(location)) as inbox:
        commit(store, record(1, "a"))
        inbox.put("waiting")
        assert store.pending_commands() == ["waiting"]
        reader = store.reopen()
    with reader, ThreadPoolExecutor() as thread:
        assert thread.submit(reader.record, "a").result() == record(1, "a")
        assert reader.pending_commands() == ["waiting"]


def test_many_records_are_found_by_their_ids_at_once(store):
    stored = [record(n, f"{AWKWARD}{n}") for n in range(1, 700)]
    commit(store, *stored)
    assert store.records_by_id([]) == {}
    assert store.records_by_id(["nobody", *ids(stored)]) == {each.id: each for each in stored}


def test_the_signals_to_one_task_are_found_consumed_or_not(store):
    tasks = ["a", "a/1", "a"]
    commit(store, signals=[Queued(n, task, "Go", None, "{}") for n, task in enumerate(tasks, 1)])
    commit(store, consumed=[1])
    assert [(each.seq, each.pending) for each in store.signals_to("a")] == [(1, False), (3, True)]


def test_a_nul_in_a_name_does_not_fail_the_commit(store):
    odd = record(1, "a", name="work\\\0")
    commit(store, odd, events=[Event(1, 1, "a", "started", odd.name), entry(2, detail=AWKWARD)])
    assert list(store.records(name=odd.name)) == [odd]
    assert store.events(stream="log") == [entry(2, detail=AWKWARD)]


def test_a_reader_that_is_opened_early_finds_the_journal_once_it_is_there(location):
    with open_reader(location, missing_ok=True) as reader:
        assert reader.poll(lambda journal: "there") is None
        with open_store(location) as store:
            assert reader.poll(lambda journal: "there") == "there"
            commit(store, record(1, "a"))
        assert reader.poll(lambda journal: journal.record("a"), 0) == record(1, "a")


def test_a_backlog_of_large_commands_comes_in_lots_that_fit_in_memory(location):
    sent = [letter * (Store.COMMAND_BYTES_AT_ONCE // 2) for letter in "ab"] + ["c", "d"]
    with closing(open_inbox(location)) as inbox:
        for command in sent:
            inbox.put(command)
    lots = []
    with open_store(location) as store:
        while lot := store.commands():
            lots.append([command[0] for _, command in lot])
            store.drop_commands([number for number, _ in lot])
    assert lots == [["a", "b"], ["c", "d"]]
