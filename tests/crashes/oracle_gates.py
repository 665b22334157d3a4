"""The promises about limits, rates and exclusive keys. Each function takes a `History`."""

import itertools
from collections import defaultdict

from tests.crashes.ledger import require


def check(history):
    exclusive_work_never_overlaps(history)
    no_limit_is_exceeded(history)
    no_rate_is_exceeded(history)
    the_oldest_begins_first(history)


def exclusive_work_never_overlaps(history):
    spans = defaultdict(list)
    for node in history.nodes.values():
        if node.lock and (began := history.of(node, "began")) and not history.may_run_again(node):
            last = history.of(node, "began", "returned", "handler began", "handler ended")[-1]
            spans[node.lock].append((began[0][0], last[0], node.label))
    for held in spans.values():
        for one, other in itertools.pairwise(sorted(held)):
            require(one[1] < other[0], "one holder has an exclusive key", one, other)


def no_limit_is_exceeded(history):
    """Code holds its slot until it returns, and lends it to one piece of the work below it.

    So the holders form at most `count` chains, each of which ends in one that lends to nobody.
    """
    holders = defaultdict(dict)
    for note in history.notes:
        if note.what not in ("began", "left"):
            continue
        node = history.nodes[note.label]
        for name, gate in node.limits().items():
            inside = holders[note.life, name]
            if note.what == "left":
                del inside[node.label]
                continue
            inside[node.label] = {each.label for each in history.waiters(node)}
            ends = set(inside).difference(*inside.values())
            require(len(ends) <= gate.count, "a limit holds", name, sorted(ends), note)


def no_rate_is_exceeded(history):
    """Each attempt of a tool counts, and a task once. Periods in which the clock was set don't."""
    beginnings = defaultdict(list)
    for node in history.nodes.values():
        began = [note for _, note in history.of(node, "began")]
        for note in began[:1] if node.form == "task" else began:
            if is_timed(node, note) and not is_rerun(note):
                for name, gate in node.gates().items():
                    if gate.every_ms:
                        beginnings[name, gate].append(note)
    set_ms = [note.ms for _, note in history.of_host("clock set")]
    for (name, gate), notes in beginnings.items():
        notes.sort(key=lambda note: (note.ms, note.life))
        for at, (first, last) in enumerate(zip(notes, notes[gate.count :], strict=False)):
            excused = any(first.ms <= ms <= last.ms for ms in set_ms)
            # A runner that opens without a definition can't know that it shared this rate.
            earlier = (n for n in notes[at : at + gate.count] if n.life < last.life)
            gone = any(history.nodes[n.label].kind.name in history.uninstalls for n in earlier)
            excused = excused or (gate.shared and gone)
            spaced = last.ms - first.ms >= gate.every_ms
            require(spaced or excused, "a rate holds", name, first, last)


def is_timed(node, began):
    """Whether its first line ran in the instant in which it passed the gates."""
    return began.ms is not None and node.form != "thread"


def is_rerun(began):
    return began.detail[3]


def the_oldest_begins_first(history):
    if history.retirements:  # Suspects run alone, ahead of older work.
        return
    queues = defaultdict(list)
    for label in sorted(history.records, key=lambda label: history.records[label].seq):
        node = history.nodes[label]
        queued = (node.lock or node.gates()) and not history.may_run_again(node)
        if queued and history.of(node, "began"):
            queues[node.lock, frozenset(node.gates())].append(node)
    for queue in queues.values():
        for older, newer in itertools.combinations(queue, 2):
            if history.records[older.label].priority < history.records[newer.label].priority:
                continue
            wrong = overtook(history, newer, older) and not may_overtake(history, newer)
            require(not wrong, "the oldest begins first", older.label, newer.label, newer.kind)


def overtook(history, newer, older):
    """Whether `newer` surely got through the gates while `older` was queued at them."""
    (older_at, late), (newer_at, early) = (history.of(n, "began")[0] for n in (older, newer))
    if older_at < newer_at or late.life != early.life:
        return False
    # Two that pass together reach their first lines in any order, though in the same instant.
    single_file = older.lock or any(gate.count == 1 for gate in older.limits().values())
    if not single_file and not (is_timed(older, late) and early.ms < late.ms):
        return False
    if older.delay or older.inline or older.has("approval") or history.of(older, "hold asked"):
        return False
    if older.kind.name in history.uninstalls:
        return False
    if older.form == "task" or not history.hooks:
        return True
    if (
        older.lock or older.has("cap")
    ) and older.gates():  # The newer may have taken the key long before it began.
        return False
    passed = [note for _, note in history.of(older, "passed its hook") if note.life == early.life]
    return bool(passed) and is_timed(newer, early) and passed[-1].ms < early.ms


def may_overtake(history, node):
    at, began = history.of(node, "began")[0]
    drains = history.of_host("drain asked")
    draining = any(when < at and note.life == began.life for when, note in drains)
    borrows = any(node.limits().keys() & each.limits().keys() for each in history.waiters(node))
    return draining or borrows or is_rerun(began)


def needs(node):
    return {*node.limits(), *([f"key {node.lock}"] if node.lock else [])}


def on_cycle(history, node):
    """Whether the work that lived beside `node` could form a cycle through one of its gates."""
    mine = history.records[node.label]
    wanted = defaultdict(set)  # For each gate, those that its holders may wait for.
    for label, record in history.records.items():
        if record.seq > mine.last_event or record.last_event < mine.seq:
            continue
        other = history.nodes[label]
        if other.lock:
            wanted[f"key {other.lock}"] |= other.limits().keys()
        for cap in (name for name, gate in other.limits().items() if gate.unfinished):
            wanted[cap] |= other.limits().keys() - {cap}
        for held in set().union(*map(needs, history.waiters(other))):
            wanted[held] |= needs(other) - ({held} & other.limits().keys())  # That one is lent.
    for gate in needs(node):
        reached, new = set(), wanted[gate]
        while new:
            reached |= new
            new = set().union(*(wanted[each] for each in new)) - reached
        if gate in reached:
            return True
    return False


def could_wait_for_a_cycle(history, node):
    """Whether a wait in the code of `node` could have been refused as one that never ends."""
    ties = ("body", "hook", "abort", "awaited")
    below = (each for each in history.owned(node, ties, ties) if each.label in history.records)
    return any(on_cycle(history, each) for each in below)
