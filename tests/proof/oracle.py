"""The promises, checked against the ledger of effects once all work has ended."""

import itertools
from collections import Counter, defaultdict

import msgspec

from tests.proof.programs import ATTEMPTS

CODE = ("began", "tick", "got", "returned", "handler began", "handler ended")


class Broken(AssertionError):
    """A promise that wasn't kept."""


def require(held, promise, *evidence):
    if not held:
        raise Broken(f"{promise}: {', '.join(map(str, evidence))}")


def label_of(record):
    return msgspec.json.decode(record.input)["node"]["label"]


class Oracle:
    """Takes the shape of each tree from its program, and what ran from the ledger."""

    def __init__(self, roots, notes, journal, *, uninstalls=False, retirements=False):
        self.notes, self.journal = notes, journal
        self.uninstalls, self.retirements = uninstalls, retirements
        self.nodes, self.parents = {}, {}
        for root in roots:
            self.learn(root)
        self.all_records = list(journal.records())
        coded = [record for record in self.all_records if record.has_code]
        self.records = {label_of(record): record for record in coded}
        require(len(coded) == len(self.records), "a rerun finds the same work", coded)
        self.by_label = defaultdict(list)
        for at, note in enumerate(notes):
            self.by_label[note.label].append((at, note))

    def learn(self, node):
        self.nodes[node.label] = node
        for tie, child in node.children():
            self.parents[child.label] = tie, node
            self.learn(child)

    def of(self, node, *whats):
        return [(at, note) for at, note in self.by_label[node.label] if note.what in whats]

    def owned(self, node, first=("body", "hook"), then=("body", "hook")):
        for tie, child in node.children():
            if tie in first:
                yield child
                yield from self.owned(child, then, then)

    def owners(self, node):
        tie, parent = self.parents.get(node.label, ("background", None))
        return [] if tie == "background" else [parent, *self.owners(parent)]

    def silent_after(self, at, nodes, whats, promise, subject):
        for node in nodes:
            late = [note for when, note in self.of(node, *whats) if when > at]
            require(not late, promise, subject.label, late)

    def check(self):
        self.every_run_ends()
        self.nothing_acknowledged_is_lost()
        self.each_signal_is_consumed_once()
        self.exclusive_work_never_overlaps()
        for node in self.nodes.values():
            self.no_unsafe_body_begins_twice(node)
            self.a_rerun_sees_the_same(node)
            self.no_abandoned_work_runs(node)
            self.handlers_run_bottom_up(node)
            if record := self.records.get(node.label):
                self.the_outcome_is_true(node, record)
                self.the_outcome_has_a_cause(node, record)
            else:
                self.only_harmless_work_goes_unrecorded(node)

    def every_run_ends(self):
        unfinished = [record for record in self.all_records if record.ended_ms is None]
        require(not unfinished, "every run ends", unfinished)

    def nothing_acknowledged_is_lost(self):
        promise = "nothing acknowledged is lost"
        signals = {(each.task, each.key) for each in self.journal.signals(pending=False)}
        events = {event.seq: event for event in self.journal.events(limit=10**9)}
        for note in self.notes:
            if note.what in ("start stored", "abort stored", "outcome seen"):
                require(note.label in self.records, promise, note)
            if note.what == "signal stored":
                require(tuple(note.detail) in signals, promise, note)
            elif note.what == "answer stored":
                id, value = note.detail
                record = self.journal.record(id)
                stored = record and record.ending.value
                require(stored and msgspec.json.decode(stored) == value, promise, note, record)
            elif note.what == "event seen":
                event = events.get(note.detail[0])
                require(event and note.detail[1:] == [event.task, event.kind], promise, note, event)
            elif note.what == "outcome seen":
                ending = self.records[note.label].ending
                final = [ending.status, ending.code, msgspec.json.decode(ending.value)]
                require(note.detail == final, promise, note, ending)
            require(note.what != "broke its limit", "a limit holds", note)
        entries = Counter(
            tuple(msgspec.json.decode(event.detail))
            for event in events.values()
            if event.stream == "entries"
        )
        for note in self.notes:
            if note.what == "appended":
                count = entries[note.label, *note.detail]
                done = note.label in self.records and self.records[note.label].status == "completed"
                require(done <= count <= 1, "an entry commits once, with its code", note, count)

    def each_signal_is_consumed_once(self):
        places = defaultdict(set)
        for note in self.notes:
            if note.what == "got" and str(note.detail[1]).startswith("ping"):
                places[note.detail[1]].add((note.label, note.detail[0]))
        for signal, found in places.items():
            require(len(found) == 1, "each signal is consumed once", signal, found)

    def exclusive_work_never_overlaps(self):
        spans = defaultdict(list)
        for node in self.nodes.values():
            if node.lock and (began := self.of(node, "began")):
                last = self.of(node, "began", "returned", "handler began", "handler ended")[-1]
                spans[node.lock[0]].append((began[0][0], last[0], node.label))
        for held in spans.values():
            for one, other in itertools.pairwise(sorted(held)):
                require(one[1] < other[0], "one holder has an exclusive key", one, other)

    def no_unsafe_body_begins_twice(self, node):
        if node.replay == "safe":
            return
        promise = "no unsafe body begins twice"
        story = [note for _, note in self.of(node, "began", "flaked")]
        for last, this in itertools.pairwise(story):
            if this.what == "began":
                next_phase = last.what == "began" and this.detail[0] > last.detail[0]
                require(last.what == "flaked" or next_phase, promise, story)
                require(node.form != "task" or this.life == last.life, promise, story)
        began = [tuple(note.detail) for note in story if note.what == "began"]
        require(len(began) == len(set(began)), promise, story)

    def a_rerun_sees_the_same(self, node):
        began = [note.detail for _, note in self.of(node, "began") if note.detail[1]]
        require(len({key for *_, key in began}) <= 1, "the idempotency key stays", node.label)
        steps = [(index, attempt) for index, attempt, _ in began]
        for last, this in itertools.pairwise([(0, 1), *steps]):
            allowed = last, (last[0], last[1] + 1), (last[0] + 1, 1)
            # A crash can come between a retry's checkpoint and its first line, but not skip it.
            kept = this in allowed or (node.policy == "retry" and last < this)
            require(kept and this[1] <= ATTEMPTS, "a checkpoint is kept", node.label, steps)
        first = {}
        for _, note in self.of(node, "got"):
            site, value = note.detail
            require(first.setdefault(site, value) == value, "a rerun sees the same", note, first)

    def no_abandoned_work_runs(self, node):
        promise = "no abandoned work runs"
        story = self.of(node, "began", "flaked")
        # After `Flaky`, a tool may be pausing for its retry, which a restart doesn't interrupt.
        if node.replay == "unsafe" and story and story[-1][1].what == "began":
            for each in self.owned(node):
                late = [note for _, note in self.of(each, "began") if note.life > story[-1][1].life]
                require(not late, promise, node.label, late)
        for at, _ in self.of(node, "abort stored")[:1]:
            # A thread that was handed its body in time may get to its first line later.
            below = [each for each in (node, *self.owned(node)) if each.form != "thread"]
            self.silent_after(at, below, ["began"], "an abort sticks", node)
        for at, _ in self.of(node, "outcome seen")[:1]:
            ties = ("body", "hook", "abort")
            below = [node, *self.owned(node, ties, ties)]
            self.silent_after(at, below, CODE, "work is over once its outcome is seen", node)

    def handlers_run_bottom_up(self, node):
        handler = self.of(node, "handler began")
        for at, _ in handler[:1]:
            below = self.owned(node, then=("body", "hook", "abort"))
            self.silent_after(at, below, CODE, "handlers run bottom-up", node)
            self.silent_after(at, [node], ["began", "returned"], "a handler comes last", node)
        reasons = {note.detail[0] for _, note in handler}
        require(len(reasons) <= 1, "a rerun sees the same", node.label, reasons)
        lives = [note.life for _, note in handler]
        require(len(lives) == len(set(lives)), "only a restart reruns a handler", handler)

    def only_harmless_work_goes_unrecorded(self, node):
        harmless = (node.form, node.replay, node.handler) == ("bare", "safe", None)
        ran = self.of(node, "began", "handler began")
        require(harmless or not ran, "no unrecorded effect begins", ran)

    def the_outcome_is_true(self, node, record):
        began, handled = self.of(node, "began"), self.of(node, "handler ended")
        require(record.began_ms or not began, "work that ran is stored as begun", began, record)
        if record.status == "completed":
            require(self.of(node, "returned"), "a result comes from the body", record)
            require(msgspec.json.decode(record.ending.value) == node.label, "it is its own", record)
            require(not self.of(node, "handler began"), "success is not compensated", record)
            for at, _ in self.of(node, "abort stored")[:1] if node.form != "thread" else ():
                self.silent_after(at, [node], ["returned"], "an abort sticks", node)
        elif node.handler is not None and began:
            excuse = record.cleanup_error or ""
            excused = (self.retirements and "restart_limit" in excuse) or (
                self.uninstalls and (record.status == "orphaned" or "never ran" in excuse)
            )
            require(handled or excused, "a handler runs when begun work doesn't succeed", record)
        error = record.cleanup_error
        planned = ("Boom", "Failed", "restart_limit", "never ran")
        require(not error or any(word in error for word in planned), "cleanup works", record)

    def the_outcome_has_a_cause(self, node, record):
        owners, ending = self.owners(node), record.ending
        causes = {
            None: True,
            "error": any(word in ending.message for word in ("Boom", "Flaky", "Failed")),
            "unknown_tool": self.uninstalls,
            "missing_task": self.uninstalls,
            "restart_limit": self.retirements,
            "blocked": node.before or node.policy == "approval" or node.lock == "a, or fail",
            "timeout": node.policy == "timeout" or node.label in self.parents,
            "interrupted": node.replay == "unsafe" or record.abort_reason == "restart",
            "abandoned": record.abort_reason == "restart",
            "aborted": record.abort_reason is not None,
        }
        reasons = {
            None: True,
            "requested": any(self.of(each, "abort asked") for each in (node, *owners)),
            "restart": self.retirements or any(each.replay == "unsafe" for each in (node, *owners)),
        }
        require(causes.get(ending.code), "nothing fails without a cause", record)
        require(reasons.get(record.abort_reason, owners), "nor is it aborted without one", record)
