"""Group commit for a client: all commands that came during one commit go into the next."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

import trio

from harness.client.lookout import Sent
from harness.client.waiting import seconds_until, settle
from harness.define.errors import HarnessError
from harness.journal import Inbox, Location, Store, open_inbox
from harness.rules.commands import Command, Prune, encode_command
from harness.rules.old_commands import lacking_in_format_1
from harness.rules.partitions import EVERYWHERE


class _Letter(NamedTuple):
    text: str
    sent: Sent | None  # None for a command that isn't applied in its turn.
    lacking: str | None  # What a runner of format 1 would pass over.
    deadline: float
    stored: Future[bool]


def _refusal(letter: _Letter) -> HarnessError:
    return HarnessError(
        "the journal still has the format of Harness 0.1, whose runner would ignore "
        f"{letter.lacking}, so nothing was stored: upgrade the runner first, and open the journal "
        "with it once"
    )


class Outbox:
    """Stores commands in the order in which they are given, from any thread."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._inbox: Inbox | None = None
        self.lasts: dict[str, Sent] = {}
        """By `uid`. Once these commands have their replies, all that were stored have theirs."""
        self._last_uids: dict[int, str] = {}  # By partition.
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget every other thread, as a forked child must."""
        self.using_inbox = threading.RLock()
        self._lock = threading.Lock()
        self._letters: deque[_Letter] = deque()
        self._busy = False

    def put(self, command: Command, deadline: float, *, may_block: bool) -> Future[bool]:
        """A future that is done when the command is durable. Cancelling it may keep that back."""
        sent = None if isinstance(command, Prune) else Sent.of(command)
        lacking = lacking_in_format_1(command)
        letter = _Letter(encode_command(command), sent, lacking, deadline, Future())
        with self._lock:
            self._letters.append(letter)
            was_busy, self._busy = self._busy, True
        if not was_busy:
            try:
                if may_block:  # A lone caller is spared the hop to a thread.
                    self._store_lot()
            finally:
                if self._has_more():
                    trio.lowlevel.start_thread_soon(self._store_all, lambda _: None)
        return letter.stored

    def _has_more(self) -> bool:
        with self._lock:
            self._busy = bool(self._letters)
            return self._busy

    def _store_all(self) -> None:
        while self._has_more():
            self._store_lot()

    def _take_lot(self) -> list[_Letter]:
        lot, size = list[_Letter](), 0
        while (
            self._letters
            and len(lot) < Store.COMMANDS_AT_ONCE
            and size < Store.COMMAND_BYTES_AT_ONCE
        ):
            if (letter := self._letters.popleft()).stored.set_running_or_notify_cancel():
                lot.append(letter)
                size += len(letter.text)
        return lot

    def _store_lot(self) -> None:
        if not (lot := self._take_lot()):
            return
        try:
            with self.using_inbox:
                inbox = self._inbox = self._inbox or open_inbox(self._location)
                seconds = seconds_until(max(letter.deadline for letter in lot))
                if any(letter.lacking for letter in lot) and inbox.awaits_migration(seconds):
                    refused = [letter for letter in lot if letter.lacking]
                    lot = [letter for letter in lot if not letter.lacking]
                    settle((letter.stored, _refusal(letter)) for letter in refused)
                    if not lot:
                        return
                uids = inbox.put(*(letter.text for letter in lot), seconds=seconds)
        except Exception as error:
            settle((letter.stored, error) for letter in lot)
        except BaseException:
            settle(
                (each.stored, InterruptedError("the command may have been stored")) for each in lot
            )
            raise
        else:
            self._note_lasts([letter.sent for letter in lot if letter.sent], uids)
            settle((letter.stored, uids is not None) for letter in lot)

    def _note_lasts(self, lot: list[Sent], uids: dict[int, str] | None) -> None:
        sent = {each.uid: each for each in lot}
        # Under -1 is the last that is for all the journal.
        for_all = [uid for uid in sent if uids is None or uid.endswith(EVERYWHERE)]
        for partition, uid in (({-1: for_all[-1]} if for_all else {}) | (uids or {})).items():
            self.lasts[uid] = sent.get(uid) or Sent(uid)
            self.lasts.pop(self._last_uids.get(partition, ""), None)
            self._last_uids[partition] = uid

    def close(self) -> None:
        """Let go of the inbox, until the next command."""
        with self.using_inbox:
            inbox, self._inbox = self._inbox, None
            if inbox is not None:
                inbox.close()
