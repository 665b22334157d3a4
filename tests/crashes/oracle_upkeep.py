"""The promises about schedules, pruning and deleting. Each function takes a `History`."""

import itertools
from collections import Counter, defaultdict

from tests.crashes.ledger import require


def check(history):
    work_is_started_once(history)
    firings_keep_their_times(history)
    firings_overlap_only_if_allowed(history)
    a_paused_schedule_is_silent(history)


def starts(history):
    return [event for event in history.stored.events.values() if event.kind == "started"]


def work_is_started_once(history):
    """So a firing happens once, and a prune has taken nothing that a rerun asked for."""
    again = [id for id, count in Counter(e.task for e in starts(history)).items() if count > 1]
    require(not again, "work is started once", *again)


def firings(history):
    """The root record of each firing, with its schedule and its time, oldest first."""
    for label, record in sorted(history.records.items(), key=lambda item: item[1].seq):
        for _, note in history.of(history.nodes[label], "scheduled")[:1]:
            yield record, *note.detail


def firings_keep_their_times(history):
    fired = set()
    for record, name, at_ms in firings(history):
        require(record.created_ms >= at_ms, "no firing is early", record)
        fired.add((name, at_ms))
    for _, note in history.of_host("firing due"):
        require(tuple(note.detail) in fired, "a firing that is due happens", note)


def firings_overlap_only_if_allowed(history):
    ends = defaultdict(list)
    for event in history.stored.events.values():
        if event.kind == "ended":
            ends[event.task].append(event.seq)
    in_turn = sorted(firings(history), key=lambda firing: firing[1])
    for (last, name, _), (this, other, _) in itertools.pairwise(in_turn):
        apart = name != other or name == "allow" or min(ends[last.id]) < this.seq
        require(apart, "firings don't overlap", last.id, this.id)


def a_paused_schedule_is_silent(history):
    paused, retried = set(), set()
    for note in history.notes:
        if note.what == "pause stored":
            paused.add(note.detail[0])
        elif note.what == "firings asked":
            paused.discard(note.detail[0])
        elif note.what == "retry asked":  # A firing that had no work asks its schedule again.
            retried.add(note.label)
        elif note.what == "scheduled" and note.label not in retried:
            require(note.detail[0] not in paused, "a paused schedule doesn't fire", note)


def retention_takes_nothing_young(history, retain_ms):
    """Unless the host has removed work itself, or has set the clock back."""
    set_back = any(note.detail[0] < 0 for _, note in history.of_host("clock set"))
    if not (set_back or history.of_host("prune") or history.of_host("delete asked")):
        for id, gone_ms in history.stored.gone_ms.items():
            record = history.stored.records[id]
            old = record.ended_ms is not None and record.ended_ms + retain_ms <= gone_ms
            require(old, "retention takes nothing young", record, gone_ms)


def rows_of(journal, root):
    """The ids of a run's records, and its signals and events."""

    def within(id):
        return id.partition("/")[0] == root

    records = [record.id for record in journal.records() if within(record.id)]
    others = [*journal.signals(pending=False), *journal.events(limit=10**9)]
    return records, [each for each in others if within(each.task)]


def a_deleted_run_is_nowhere(journal, root, label, files):
    records, others = rows_of(journal, root)
    # Other work may name it in an error. Only its own arguments have it in this form.
    text = f'"label":"{label.rpartition(".")[0]}.'.encode()
    holding = [file.name for file in files if text in file.read_bytes()]
    require(
        not (records or others or holding), "a deleted run is nowhere", records, others, holding
    )


def a_deletion_leaves_no_half(journal, root, before, may_be_pruned):
    """`before` is what `rows_of` gave as the host asked. A prune takes a run's history last."""
    (records, others), (had_records, had_others) = rows_of(journal, root), before
    whole = {*had_records} <= {*records} and len(had_others) <= len(others)
    gone = not records and not others
    pruned = may_be_pruned and (not records or root in records)
    require(whole or gone or pruned, "a deletion leaves no half", had_records, records, others)
