"""Finds and stops all the processes that came from one command."""

import logging
import os
import signal
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anyio
import attrs
import psutil

_log = logging.getLogger("harness.process")
_POLL_SECONDS = 0.02
_KILL_SECONDS_MAX = 5
_OUT_OF_REACH = (psutil.Error, ProcessLookupError, PermissionError)


def birth_of(pid: int) -> str | None:
    """What tells a process from all others with its pid, on any machine, boot or container."""
    try:
        process = psutil.Process(pid)
        if not psutil.LINUX:
            # Of the pid and the microsecond of its start as the kernel has it. `create_time`
            # shifts that when the clock is set, and a Mac's hostname changes with its network.
            return str(hash(process))
        started = process.create_time()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Counted from the boot, so that setting the clock doesn't change it.
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {started - psutil.boot_time():.2f}"
    except (psutil.Error, OSError):
        return None


@attrs.frozen
class Mark:
    """What a command's descendants inherit: the variable `name`, and an open file.

    macOS hides the environment of its own programs, such as `/bin/sh`, but not their open files.
    Without a `token`, this stands for all the commands of one host.
    """

    name: str
    token: str = ""

    @contextmanager
    def open_file(self) -> Iterator[list[int]]:
        """The descriptor for a command to inherit, unless there is nowhere to make a file."""
        with ExitStack() as stack:
            descriptors = []
            with suppress(OSError):
                path = Path(tempfile.gettempdir(), f"{self.name}-{self.token}")
                descriptors.append(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o600))
                stack.callback(os.close, descriptors[0])
                stack.callback(path.unlink, missing_ok=True)
            yield descriptors

    def remove_files(self) -> None:
        """Clear away those that a killed host left."""
        with suppress(OSError):
            for path in Path(tempfile.gettempdir()).glob(f"{self.name}-*"):
                path.unlink(missing_ok=True)

    def is_on(self, pid: int) -> bool:
        """Whether a process has it."""
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            # psutil 7.2 raises SystemError for some of the refusals of macOS.
            with suppress(psutil.AccessDenied, SystemError):
                if environment := process.environ():
                    return self.name in environment and self.token in ("", environment[self.name])
            return any(f"/{self.name}-{self.token}" in file.path for file in process.open_files())
        return False


class Family:
    """The processes in some sessions, and those with a mark.

    A session holds the command's process group, and any that a shell or `timeout` made beside it.
    The mark finds a daemon that has left the session. Pids in `strangers` can't have the mark,
    and those in `known_sessions` belong to a command already, so neither has to be read.
    """

    def __init__(
        self,
        sessions: Collection[int],
        mark: Mark,
        strangers: Collection[int] = (),
        known_sessions: Collection[int] = (),
    ) -> None:
        self._sessions = set(sessions)
        self._mark = mark
        self._strangers, self._known_sessions = strangers, known_sessions

    async def stop(self, grace_seconds: float) -> int:
        """Send SIGTERM, then SIGKILL to what is left after the grace. Returns how many ran."""
        if not (members := self._members()):
            return 0
        count = len(members)
        try:
            self._signal(members, signal.SIGTERM)
            until = time.monotonic() + grace_seconds
            while (members := self._members()) and time.monotonic() < until:
                await anyio.sleep(_POLL_SECONDS)
        finally:
            self._signal(members, signal.SIGKILL)
        until = time.monotonic() + _KILL_SECONDS_MAX
        while members and time.monotonic() < until:
            await anyio.sleep(_POLL_SECONDS)
            self._signal(members := self._members(), signal.SIGKILL)
        if members:
            _log.error("these processes can't be killed: %s", [each.pid for each in members])
        return count

    def _members(self) -> list[psutil.Process]:
        session_of = {}
        for pid in psutil.pids():
            with suppress(*_OUT_OF_REACH):
                session_of[pid] = os.getsid(pid)
        # A host that one of the commands started has the mark too, and must not stop itself.
        own = os.getsid(0)
        session_of = {pid: session for pid, session in session_of.items() if session != own}
        # Once a session is empty, its number can be given to a stranger.
        self._sessions &= set(session_of.values())
        unknown = (
            pid for pid, session in session_of.items() if session not in self._known_sessions
        )
        marked = {pid for pid in unknown if pid not in self._strangers and self._mark.is_on(pid)}
        self._sessions |= {pid for pid in marked if session_of[pid] == pid}
        members = []
        for pid, session in session_of.items():
            if pid in marked or session in self._sessions:
                with suppress(*_OUT_OF_REACH):
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        members.append(process)
        return members

    def _signal(self, members: list[psutil.Process], number: int) -> None:
        signalled = set()
        for process in members:
            with suppress(*_OUT_OF_REACH):
                group = os.getpgid(process.pid)
                if os.getsid(process.pid) not in self._sessions:
                    process.send_signal(number)
                elif group not in signalled and process.is_running():
                    # As a group, so that a child which is being forked just now is included.
                    signalled.add(group)
                    os.killpg(group, number)
