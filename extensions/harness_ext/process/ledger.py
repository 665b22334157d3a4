"""Records processes in the journal, and stops those that outlived their host."""

import os
import uuid
from collections.abc import AsyncIterator

import msgspec

from harness import DefinitionError, Harness
from harness_ext.process.family import Family, Mark, birth_of

GRACE_SECONDS = 5.0
STREAM = "harness_ext.process"
_ENTRIES_BETWEEN_SUMMARIES = 64


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """Commands that may be running. The last `span` entries of the stream name them all."""

    mark: str = ""  # A variable that this host gives to each command. Empty if there were none.
    journal: str = ""
    host: dict[int, str | None] = {}  # Pids, each with its `birth_of`.
    leaders: dict[int, str | None] = {}
    span: int = 1


class Ledger:
    """The commands that one open harness is running."""

    def __init__(self, h: Harness) -> None:
        self.mark = f"HARNESS_PROCESS_{uuid.uuid4().hex}"
        self._h = h
        self.running: dict[int, str | None] = {}
        self._span = 0
        self._mark_stored = False

    async def prepare(self) -> None:
        """Store the mark, which finds a command whose host died before it could record the pid."""
        if not self._mark_stored:
            await self._append({})
            self._mark_stored = True

    async def add(self, pid: int) -> None:
        """Store a command's pid, which finds it even if it clears its environment."""
        self.running[pid] = birth_of(pid)
        await self._append({pid: self.running[pid]})

    def discard(self, pid: int) -> None:
        """Leave a command out of the next summary. Until then, its entry matches no process."""
        self.running.pop(pid, None)

    async def _append(self, leaders: dict[int, str | None]) -> None:
        self._span += 1
        if self._span > _ENTRIES_BETWEEN_SUMMARIES + len(self.running):
            self._span, leaders = 1, dict(self.running)
        host = {os.getpid(): birth_of(os.getpid())}
        await self._h.append(
            STREAM, Entry(self.mark, self._h.journal.name, host, leaders, self._span)
        )


_ledgers: dict[Harness, Ledger] = {}


def ledger_of(h: Harness) -> Ledger:
    """The ledger of a harness that was opened with `supervise`."""
    if h not in _ledgers:
        raise DefinitionError(
            "nothing would stop this process after a crash: pass `harness_ext.process.processes` "
            "to `open_harness`, or call `ext.lifespan(supervise)` on your own extension"
        )
    return _ledgers[h]


async def survivor_mark(h: Harness) -> dict[str, str]:
    """Variables for a child that you start yourself, by which it is stopped after a crash."""
    await (ledger := ledger_of(h)).prepare()
    return {ledger.mark: "unmanaged"}


async def supervise(h: Harness) -> AsyncIterator[None]:
    """The lifespan that stops what the last host left running, and lets new commands start."""
    await _stop_survivors(h)
    _ledgers[h] = Ledger(h)
    try:
        yield
    finally:
        del _ledgers[h]


async def _stop_survivors(h: Harness) -> None:
    last = next(iter(await _latest(h, 1)), Entry())
    if not last.mark:
        return
    # A copy of a journal that is in use names commands that still have their host.
    if is_journal(last.journal, h) or not _alive(last.host):
        leaders = [pid for entry in await _latest(h, last.span) for pid in _alive(entry.leaders)]
        mark = Mark(last.mark)
        h.recovery.processes_stopped += await Family(leaders, mark).stop(GRACE_SECONDS)
        mark.remove_files()
    await h.append(STREAM, Entry())


def is_journal(name: str, h: Harness) -> bool:
    """Whether a name is the running journal's. A file can have many, such as `J.db` on a Mac."""
    try:
        return name == h.journal.name or os.path.samefile(name, h.journal.name)
    except OSError:
        return False


async def _latest(h: Harness, count: int) -> list[Entry]:
    events = await h.read(lambda journal: journal.latest(count, stream=STREAM))
    return [msgspec.json.decode(event.detail, type=Entry) for event in events]


def _alive(births: dict[int, str | None]) -> list[int]:
    return [pid for pid, birth in births.items() if birth is not None and birth == birth_of(pid)]
