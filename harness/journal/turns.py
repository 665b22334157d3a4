"""Turns among the threads of one process, for the two things that SQLite can't share.

SQLite has one mapping of a `-shm` file in a process, so a writer that opened while a reader had it
mapped read-only couldn't write. And a child that is forked while another thread is inside SQLite
inherits its mutexes locked.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Protocol


class Idle(Protocol):
    """Has a file open between reads."""

    path: Path

    def close(self) -> None: ...


class _Turns:
    """A lock for each key, which many threads can share or one can have alone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._sharing: list[tuple[Path | None, int]] = []
        self._alone: dict[Path | None, int] = {}
        self._idle: weakref.WeakSet[Idle] = weakref.WeakSet()

    def share(self, key: Path | None) -> None:
        mine = key, threading.get_ident()
        with self._lock:
            while self._alone and self._alone.get(key) not in (None, mine[1]):
                if mine in self._sharing:
                    break
                self._changed.wait()
            self._sharing.append(mine)

    def stop_sharing(self, key: Path | None) -> None:
        with self._lock:
            self._sharing.remove((key, threading.get_ident()))
            if self._alone:
                self._changed.notify_all()

    def add_idle(self, idle: Idle) -> None:
        with self._lock:
            self._idle.add(idle)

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
                in_the_way = [each for each in self._idle if key in (None, each.path)]
            with _Shared(None):
                for each in in_the_way:
                    each.close()
            yield
        finally:
            with self._changed:
                del self._alone[key]
                self._changed.notify_all()

    def forget_other_threads(self) -> None:
        me = threading.get_ident()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._sharing = [(key, thread) for key, thread in self._sharing if thread == me]
        self._alone = {key: thread for key, thread in self._alone.items() if thread == me}


class _Shared:
    """Every query of a reader enters one, so it is a class and not a generator."""

    def __init__(self, key: Path | None) -> None:
        self._key = key

    def __enter__(self) -> None:
        _turns.share(self._key)

    def __exit__(self, *exception: object) -> None:
        _turns.stop_sharing(self._key)


_turns = _Turns()
_forks = threading.local()


def reading(path: Path) -> AbstractContextManager[None]:
    """Keep this process from opening one file for writing."""
    return _Shared(path)


def opening(path: Path) -> AbstractContextManager[None]:
    """Wait until no other thread reads or opens one file, and keep it so."""
    return _turns.alone(path)


def without_forks() -> AbstractContextManager[None]:
    """Make a fork wait. Hold this for one short piece of work in SQLite."""
    return _Shared(None)


def close_when_in_the_way(idle: Idle) -> None:
    """Have this closed ahead of each fork, and of each opening of its file."""
    _turns.add_idle(idle)


def _before_fork() -> None:
    _forks.turn = ExitStack()
    _forks.turn.enter_context(_turns.alone(None))


def _after_fork() -> None:
    _forks.turn.close()


def _in_child() -> None:
    _turns.forget_other_threads()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
