"""What the oracle knows: the programs, the ledger's notes, and all that the journal ever kept."""

from collections import defaultdict

import msgspec

from tests.crashes.ledger import require


def label_of(record):
    return msgspec.json.decode(record.input)["node"]["label"]


class Stored:
    """A journal's contents. Reading it before each deletion keeps what a prune takes away."""

    def __init__(self):
        self.records, self.events, self.signals, self.values = {}, {}, set(), {}
        self.gone_ms = {}  # When each record was deleted.
        self._there, self._read_ms = {}, 0

    def read_events(self, journal):
        after = next(reversed(self.events), 0)
        self.events |= {event.seq: event for event in journal.events(after, limit=10**9)}

    def read(self, journal, now_ms):
        there = {record.id: record for record in journal.records()}
        self.gone_ms |= {id: self._read_ms for id in self._there if id not in there}
        self._there, self._read_ms = there, now_ms
        self.records |= there
        self.read_events(journal)
        signals = journal.signals(pending=False)
        self.signals |= {(each.task, each.key) for each in signals}
        whole = [each for each in signals if each.value != "null"]  # A prune can leave just a key.
        self.values |= {each.seq: msgspec.json.decode(each.value)["number"] for each in whole}


class History:
    """Takes the shape of each tree from its program, and what ran from the ledger."""

    def __init__(self, roots, notes, stored, *, hooks=False, retirements=False):
        self.roots, self.notes, self.stored = roots, notes, stored
        self.hooks, self.retirements = hooks, retirements
        self.nodes, self.parents = {}, {}
        for root in roots:
            self.learn(root)
        coded = [record for record in stored.records.values() if record.has_code]
        self.records = {label_of(record): record for record in coded}
        require(len(coded) == len(self.records), "a rerun finds the same work", coded)
        self.by_label = defaultdict(list)
        for at, note in enumerate(notes):
            self.by_label[note.label].append((at, note))
        self.uninstalls = {note.detail[0] for _, note in self.of_host("uninstalled")}

    def learn(self, node):
        self.nodes[node.label] = node
        for tie, child in node.children():
            self.parents[child.label] = tie, node
            self.learn(child)

    def of(self, node, *whats):
        """A node's notes of these sorts, each with its place in the ledger."""
        return [(at, note) for at, note in self.by_label[node.label] if note.what in whats]

    def may_run_again(self, node):
        """Whether a retry, or a doubt that was cleared, may have given it more than one life."""
        line = (node, *self.owners(node, cut=()))
        return any(self.of(each, "retry asked", "cleared") for each in line)

    def of_host(self, what):
        return [(at, note) for at, note in self.by_label[""] if note.what == what]

    def owned(self, node, first=("body", "hook"), then=("body", "hook")):
        for tie, child in node.children():
            if tie in first:
                yield child
                yield from self.owned(child, then, then)

    def owners(self, node, cut=("background", "awaited")):
        tie, parent = self.parents.get(node.label, ("root", None))
        return [] if parent is None or tie in cut else [parent, *self.owners(parent, cut)]

    def waiters(self, node):
        """The work that owns this node or may wait for it, at any remove."""
        return self.owners(node, cut=("background",))
