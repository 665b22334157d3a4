"""Finds and stops all the processes that came from one command."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import anyio
import psutil

_log = logging.getLogger("harness.process")
_POLL_SECONDS = 0.02
_KILL_SECONDS_MAX = 5
_OUT_OF_REACH = (psutil.Error, ProcessLookupError, PermissionError)


def birth_of(pid: int) -> str | None:
    """What tells a process from all others with its pid, on any machine, boot or container."""
    try:
        started = psutil.Process(pid).create_time()
        if not psutil.LINUX:
            return f"{socket.gethostname()} {started}"
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Counted from the boot, so that setting the clock doesn't change it.
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {started - psutil.boot_time():.2f}"
    except (psutil.Error, OSError):
        return None


class Family:
    """The processes in some sessions, and those with a mark in their environment.

    A session holds the command's process group, and any that a shell or `timeout` made beside it.
    The mark finds a daemon that has left the session. Pids in `strangers` can't have the mark,
    and those in `known_sessions` belong to a command already, so neither has to be read.
    """

    def __init__(
        self,
        sessions: Collection[int],
        is_marked: Callable[[dict[str, str]], bool],
        strangers: Collection[int] = (),
        known_sessions: Collection[int] = (),
    ) -> None:
        self._sessions = set(sessions)
        self._is_marked = is_marked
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
        marked = {pid for pid in unknown if pid not in self._strangers and self._has_mark(pid)}
        self._sessions |= {pid for pid in marked if session_of[pid] == pid}
        members = []
        for pid, session in session_of.items():
            if pid in marked or session in self._sessions:
                with suppress(*_OUT_OF_REACH):
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        members.append(process)
        return members

    def _has_mark(self, pid: int) -> bool:
        try:
            return self._is_marked(psutil.Process(pid).environ())
        except (psutil.Error, OSError):
            return False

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
