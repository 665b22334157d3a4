"""The promises that outlast the restore of a backup, which takes the journal back in time."""

from itertools import chain, pairwise

from tests.crashes.ledger import require
from tests.crashes.oracle import Oracle


class RestoredOracle(Oracle):
    """Work that was started after the last restore still has every promise of its own."""

    def check(self):
        self.every_run_ends()
        restored_at, _ = self.of_host("restored")[-1]
        clock_hides = self.was_set_back_unseen()
        for node in self.nodes.values():
            root = [node, *self.owners(node, cut=())][-1]
            self.every_attempt_has_the_hooks_arguments(node)
            if node.replay == "unsafe" and node.form != "task" and not clock_hides:
                self.a_restore_repeats_no_effect(node)
            if any(at > restored_at for at, _ in self.of(root, "start asked")):
                self.check_node(node)

    def was_set_back_unseen(self):
        """A restore tells by the clock how far the original can have come since the backup."""
        lost = (self.notes[note.detail[0] : at] for at, note in self.of_host("restored"))
        return any(each.what == "clock set" and each.detail[0] < 0 for each in chain(*lost))

    def a_restore_repeats_no_effect(self, node):
        story = [note for _, note in self.of(node, "began", "flaked", "cleared", "effect")]
        effects = [note for note in story if note.what == "effect"]
        require(len(effects) <= 1, "a restore repeats no effect", story)
        for last, this in pairwise(story):
            again = this.what == "began" and last.what in ("began", "effect")
            require(not again, "no unsafe body begins twice after a restore", story)
