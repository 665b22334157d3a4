"""Stops the processes of attempts whose host was killed.

They are recorded in the attempt's own journal, which nothing else would open again.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anyio

from harness import Extension, HarnessError
from harness_ext.process import supervise

_SUFFIX = ".unclosed"
_reaper = Extension("harness_ext.evals")
_reaper.lifespan(supervise)


@contextmanager
def flagged(journal: Path) -> Iterator[None]:
    """Keep a file beside a journal that is in use, which only a kill leaves behind."""
    (flag := journal.with_name(journal.name + _SUFFIX)).touch()
    try:
        yield
    finally:
        flag.unlink(missing_ok=True)


async def stop_survivors(cells: Path, open_harness: Callable[..., Any]) -> None:
    """Open each flagged journal, with no code for its work. The run's journal must be held."""

    async def stop(flag: Path) -> None:
        journal = flag.with_suffix("")
        try:
            if journal.exists():
                async with open_harness(journal, _reaper):
                    pass
            flag.unlink()
        except (HarnessError, OSError) as error:  # A damaged one must not bar every later run.
            log = logging.getLogger("harness.evals")
            log.warning("the processes of %s may still be running: %s", journal, error)

    async with anyio.create_task_group() as tasks:
        for flag in cells.glob(f"*/*{_SUFFIX}"):
            tasks.start_soon(stop, flag)
