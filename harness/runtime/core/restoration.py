"""Whether a journal is a restored backup, and since when it has been let run."""

import msgspec

from harness.define.errors import HarnessError, JournalError
from harness.journal import Store
from harness.rules.commands import Command, Retry, Settle, headings
from harness.rules.records import BACKUP, RESTORED, Record, Wait
from harness.runtime.io.writer import Writer


class Restoration:
    """Work whose `vouched` is below `seq` is older, so the original may have gone on with it."""

    def __init__(self, store: Store, writer: Writer) -> None:
        self._store, self._writer = store, writer
        self.seq = self.at_ms = 0
        self._awaits_operator = False
        self._commands: set[str] = set()  # Those that were queued in the backup, by `uid`.
        entries = [*store.entries(RESTORED)]
        self._backups = [entry.seq for entry in entries if entry.detail == BACKUP]
        for entry in entries[-1:]:
            self._awaits_operator = entry.detail == BACKUP
            if not self._awaits_operator:
                self.seq, self.at_ms = entry.seq, entry.at_ms
                self._commands = store.decoded(entry, set[str])

    def check(self) -> None:
        """Raise unless work may run."""
        if self._awaits_operator:
            raise JournalError(
                f"{self._store.name} is a backup, and runs nothing until you say that its original "
                "has stopped for good: use `harness restore`, or `h.restore()` while paused"
            )

    def confirm(self, now_ms: int) -> bool:
        """Let a backup run. False if this is none."""
        if not self._awaits_operator:
            return False
        uids = [each.uid for _, each in headings(enumerate(self._store.pending_commands()))]
        self.seq = self._writer.entry(RESTORED, msgspec.json.encode(uids).decode())
        self._commands = set(uids)
        self.at_ms, self._awaits_operator = now_ms, False
        return True

    def check_command(self, command: Command) -> None:
        """Refuse a word that lets calls begin unchecked, if the original may have acted on it."""
        frees = (isinstance(command, Settle) and command.no_effect) or (
            isinstance(command, Retry) and (command.ignore_unaccounted or command.ignore_restore)
        )
        if frees and command.uid in self._commands:
            raise HarnessError(
                "this was queued in a backup, and the original may have gone on to make the call: "
                "find out again"
            )

    def vouching_for(self, uid: str | None) -> int:
        """The `vouched` of a root that is started now, by the host or by a command."""
        return 0 if uid in self._commands else self.seq

    def is_outwaited(self, record: Record, waiter: Record, wait: Wait) -> bool:
        """Whether the original was still in this wait when it stopped, whatever it was sent.

        Only a wait that was in the backup tells. A later one counts from the copy's own time, and
        that goes for a copy of a copy too. An answer could have ended a question at any time.
        """
        return (
            0 <= record.vouched < self.seq
            and waiter.last_event < min(seq for seq in self._backups if seq > record.vouched)
            and waiter.kind not in ("question", "request")
            and wait.is_pause
            and (wait.until_ms or 0) > self.at_ms
        )
