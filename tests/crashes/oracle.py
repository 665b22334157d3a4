"""The promises, checked against the ledger of effects once all work has ended."""

import itertools
from collections import Counter, defaultdict

import msgspec

from tests.crashes import oracle_gates, oracle_upkeep
from tests.crashes.cast import ENDLESS
from tests.crashes.history import History
from tests.crashes.ledger import require
from tests.crashes.programs import ATTEMPTS

CODE = ("began", "tick", "got", "returned", "handler began", "handler ended")


class Oracle(History):
    """Each method that `check` calls is a promise. The `oracle_*` modules have more."""

    def silent_after(self, at, nodes, whats, promise, subject):
        for node in nodes:
            late = [note for when, note in self.of(node, *whats) if when > at]
            require(not late, promise, subject.label, late)

    def check(self):
        self.every_run_ends()
        self.nothing_acknowledged_is_lost()
        self.a_refusal_leaves_nothing()
        self.a_cursor_only_moves_on()
        self.each_signal_is_consumed_once()
        self.a_drain_lets_unsafe_calls_finish()
        oracle_gates.check(self)
        oracle_upkeep.check(self)
        for node in self.nodes.values():
            self.check_node(node)

    def check_node(self, node):
        self.every_attempt_has_the_hooks_arguments(node)
        self.code_runs_inside_its_lifespan(node)
        self.no_unsafe_body_begins_twice(node)
        record = self.records.get(node.label)
        if record is None:
            self.only_harmless_work_goes_unrecorded(node)
        else:
            self.an_effect_is_had_once_and_never_denied(node, record)
        if not self.may_run_again(node):
            self.a_rerun_sees_the_same(node)
            self.no_abandoned_work_runs(node)
            self.handlers_run_bottom_up(node)
            if record is not None:
                self.the_outcome_is_true(node, record)
                self.the_outcome_has_a_cause(node, record)
        elif record is not None and record.parent is None and record.status != "completed":
            handled = record.compensated or record.cleanup_error or record.began_ms is None
            require(handled or not node.has("handler"), "a retry is owed its handler", record)

    def an_effect_is_had_once_and_never_denied(self, node, record):
        if node.replay == "safe" or node.form == "task":
            return
        effects = self.of(node, "effect")
        require(len(effects) <= 1, "no effect is had twice", effects, record)
        known = record.effect == "certain" or record.status == "completed"
        require(record.in_doubt or known == bool(effects), "doubt is told", effects, record)
        keys = {note.detail[2] for _, note in self.of(node, "began")}
        require(len(keys) <= 1, "the idempotency key stays", node.label)
        unsettled = record.in_doubt and node.has("find") and not node.inline and not node.after
        excused = self.retirements or self.uninstalls
        require(not unsettled or excused, "a call that can be reconciled is", record)

    def every_run_ends(self):
        unfinished = [record for record in self.stored.records.values() if record.ended_ms is None]
        require(not unfinished, "every run ends", unfinished)

    def nothing_acknowledged_is_lost(self):
        promise = "nothing acknowledged is lost"
        signals, events = self.stored.signals, self.stored.events
        for note in self.notes:
            if note.what in ("start stored", "abort stored", "outcome seen"):
                require(note.label in self.records, promise, note)
            if note.what == "signal stored":
                require(tuple(note.detail) in signals, promise, note)
            elif note.what == "answer stored":
                id, value = note.detail
                record = self.stored.records.get(id)
                stored = record and record.ending.value
                require(stored and msgspec.json.decode(stored) == value, promise, note, record)
            elif note.what == "event seen":
                event = events.get(note.detail[0])
                # A deletion blanks the entries that it must leave.
                forms = [[event.task, event.kind], ["", "entry"]] if event else []
                require(note.detail[1:] in forms[: 1 + bool(event and event.stream)], promise, note)
            elif note.what == "outcome seen":
                ending = self.records[note.label].ending
                final = [ending.status, ending.code]
                if ending.code is None:
                    require(
                        note.detail[2] in (None, msgspec.json.decode(ending.value)), promise, note
                    )
                changeable = note.detail[1] and self.may_run_again(self.nodes[note.label])
                require(note.detail[:2] == final or changeable, promise, note, ending)
            elif note.what == "sent":
                number, said = note.detail
                count = list(self.stored.values.values()).count(number)
                queued = said in ("delivered", "unexpected", "kept")
                require(count == queued, "running code sends exactly once", note, count)
        entries = Counter(
            tuple(msgspec.json.decode(event.detail))
            for event in events.values()
            if event.stream == "entries"
        )
        for note in self.notes:
            if note.what == "appended":
                count = entries[note.label, *note.detail]
                done = note.label in self.records and self.records[note.label].status == "completed"
                done = done and not self.of(self.nodes[note.label], "found")
                require(done <= count <= 1, "an entry commits once, with its code", note, count)

    def a_refusal_leaves_nothing(self):
        """Whatever the host gives in a refused operation has this word in it."""
        stored = self.stored
        texts = [*stored.records, *(key or "" for _, key in stored.signals)]
        texts += [event.detail for event in stored.events.values() if event.kind == "entry"]
        texts += [bytes(each.ending.value).decode() for each in stored.records.values()]
        traces = [text for text in (*texts, *self.by_label) if "refused" in text]
        require(not traces, "a refused operation leaves no change", traces)

    def a_cursor_only_moves_on(self):
        seen = [note for note in self.notes if note.what == "event seen"]
        for last, this in itertools.pairwise(seen):
            require(last.detail[0] < this.detail[0], "a seq is given once", last, this)

    def a_drain_lets_unsafe_calls_finish(self):
        for at, drained in self.of_host("drained"):
            for node in self.nodes.values():
                story = [note for when, note in self.of(node, "began", "left") if when < at]
                if story and node.replay == "unsafe" and node.form != "task":
                    done = story[-1].what == "left" or story[-1].life < drained.life
                    require(done, "a drain waits for unsafe calls", story, drained)
        for _, asked in self.of_host("drain asked"):
            for root in self.roots:
                for _, note in self.of(root, "began")[:1]:
                    late = note.life == asked.life and note.ms > asked.ms
                    late &= oracle_gates.is_timed(root, note)
                    require(not late, "a drain begins no root", asked, note)

    def every_attempt_has_the_hooks_arguments(self, node):
        for _, note in self.of(node, "given"):
            require(note.detail == [node.mark], "a hook's arguments hold", node.kind, note)

    def code_runs_inside_its_lifespan(self, node):
        if not node.has("lifespan"):
            return
        spans = self.by_label[node.kind.name]
        for at, note in self.of(node, "began", "left", "handler began", "handler ended"):
            so_far = [each.what for when, each in spans if when < at and each.life == note.life]
            require(so_far[-1:] == ["connected"], "code runs inside its lifespan", note, so_far)

    def each_signal_is_consumed_once(self):
        places = defaultdict(set)
        for note in self.notes:
            if note.what == "got" and str(note.detail[1]).startswith("ping"):
                places[note.detail[1]].add((note.label, note.detail[0]))
        for signal, found in places.items():
            require(len(found) == 1, "each signal is consumed once", signal, found)

    def no_unsafe_body_begins_twice(self, node):
        if node.replay == "safe":
            return
        promise = "no unsafe body begins twice"
        story = [note for _, note in self.of(node, "began", "flaked", "cleared")]
        if node.form == "task" and self.may_run_again(node):
            return  # Its phases' effects are those of their calls.
        for last, this in itertools.pairwise(story):
            if this.what == "began":
                next_phase = last.what == "began" and this.detail[0] > last.detail[0]
                # Being unsafe keeps a task from restarts, but not its phase from retries.
                timed_out = node.form == "task" and node.has("retry") and node.has("timeout")
                require(last.what != "began" or next_phase or timed_out, promise, story)
                require(node.form != "task" or this.life == last.life, promise, story)
        began = [tuple(note.detail[:2]) for note in story if note.what == "began"]
        require(len(began) == len(set(began)) or self.may_run_again(node), promise, story)

    def a_rerun_sees_the_same(self, node):
        began = [note.detail[:3] for _, note in self.of(node, "began")]
        # A tool without a Context isn't given its key, so it may run ahead of its record.
        one_key = node.form == "bare" or len({key for *_, key in began}) <= 1
        require(one_key, "the idempotency key stays", node.label)
        steps = [(index, attempt) for index, attempt, _ in began]
        for last, this in itertools.pairwise([(0, 1), *steps]):
            allowed = last, (last[0], last[1] + 1), (last[0] + 1, 1)
            # A crash can come between a retry's checkpoint and its first line, but not skip it.
            kept = this in allowed or (node.has("retry") and last < this)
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
            # The hooks that see what was found start work of their own.
            for each in self.owned(node, ("body",) if self.of(node, "found") else ("body", "hook")):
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
        harmless = (node.form, node.replay) == ("bare", "safe") and not node.has("handler")
        ran = self.of(node, "began", "handler began")
        require(harmless or not ran, "no unrecorded effect begins", ran)

    def the_outcome_is_true(self, node, record):
        began, handled = self.of(node, "began"), self.of(node, "handler ended")
        require(record.began_ms or not began, "work that ran is stored as begun", began, record)
        if record.status == "completed":
            require(self.of(node, "returned", "found"), "a result comes from the body", record)
            require(msgspec.json.decode(record.ending.value) == node.label, "it is its own", record)
            require(not self.of(node, "handler began"), "success is not compensated", record)
            kept = node.form == "thread" or self.of(node, "found")
            for at, _ in self.of(node, "abort stored")[:1] if not kept else ():
                self.silent_after(at, [node], ["returned"], "an abort sticks", node)
        elif node.has("handler") and began:
            excuse = record.cleanup_error or ""
            excused = (self.retirements and "restart_limit" in excuse) or (
                self.uninstalls and (record.status == "orphaned" or "never ran" in excuse)
            )
            require(handled or excused, "a handler runs when begun work doesn't succeed", record)
        error = record.cleanup_error
        planned = ("Boom", "Failed", "restart_limit", "never ran")
        require(not error or self.explains(node, error, planned), "cleanup works", record)

    def explains(self, node, message, words):
        """Whether the program gives a reason for this error of its code."""
        if self.of(node, "raised oddly") or any(word in message for word in words):
            return True
        return ENDLESS in message and oracle_gates.could_wait_for_a_cycle(self, node)

    def the_outcome_has_a_cause(self, node, record):
        owners, ending = self.owners(node), record.ending
        refusable = node.before or node.has("approval") or node.impatient
        causes = {
            None: True,
            "error": self.explains(node, ending.message, ("Boom", "Flaky", "Failed")),
            "unknown_tool": self.uninstalls,
            "missing_task": self.uninstalls,
            "restart_limit": self.retirements,
            "blocked": refusable
            or (ending.code == "blocked" and oracle_gates.on_cycle(self, node)),
            "timeout": node.has("timeout") or node.label in self.parents,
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
        # Other reasons come from above: from an owner, or from a `Join` that has its answer.
        replaced = record.abort_reason == "leftover" and record.id.startswith("replace@")
        above = self.waiters(node) or replaced
        require(reasons.get(record.abort_reason, above), "nor is it aborted without one", record)
