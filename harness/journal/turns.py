"""Turns among the threads of one process, for the two things that SQLite can't share.

SQLite has one mapping of a `-shm` file in a process, so a writer that opened while a reader had it
mapped read-only couldn't write. And a child that is forked while another thread is inside SQLite
inherits its mutexes locked.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path


class _Turns:
    """A lock for each key, which many threads can share or one can have alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharing: list[tuple[Path | None, int]] = []
        self._alone: dict[Path | None, int] = {}

    @contextmanager
    def shared(self, key: Path | None) -> Iterator[None]:
        mine = key, threading.get_ident()
        with self._changed:
            self._changed.wait_for(
                lambda: self._alone.get(key) in (None, mine[1]) or mine in self._sharing
            )
            self._sharing.append(mine)
        try:
            yield
        finally:
            with self._changed:
                self._sharing.remove(mine)
                self._changed.notify_all()

    @contextmanager
    def alone(self, key: Path | None) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: key not in self._alone)
            self._alone[key] = me  # From here on, no more begin to share it.
        try:
            with self._changed:
                self._changed.wait_for(
                    lambda: all(held != key or thread == me for held, thread in self._sharing)
                )
            yield
        finally:
            with self._changed:
                del self._alone[key]
                self._changed.notify_all()

    def forget_other_threads(self) -> None:
        me = threading.get_ident()
        self._changed = threading.Condition()
        self._sharing = [(key, thread) for key, thread in self._sharing if thread == me]
        self._alone = {key: thread for key, thread in self._alone.items() if thread == me}


_turns = _Turns()
_forks = threading.local()


def reading(path: Path) -> AbstractContextManager[None]:
    """Keep this process from opening one file for writing."""
    return _turns.shared(path)


def opening(path: Path) -> AbstractContextManager[None]:
    """Wait until no other thread reads or opens one file, and keep it so."""
    return _turns.alone(path)


def without_forks() -> AbstractContextManager[None]:
    """Make a fork wait. Hold this for one short piece of work in SQLite."""
    return _turns.shared(None)


def _before_fork() -> None:
    _forks.turn = ExitStack()
    _forks.turn.enter_context(_turns.alone(None))


def _after_fork() -> None:
    _forks.turn.close()


def _in_child() -> None:
    _turns.forget_other_threads()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
