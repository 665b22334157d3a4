"""One pydantic-monty worker process, driven from an event loop."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from harness.extend import needs_extra

with needs_extra("codemode"):
    import anyio
    import anyio.to_thread
    from pydantic_monty import Monty, MontySession, ResourceLimits

T = TypeVar("T")


class Sandbox:
    """A worker with no files, environment or network, which asks the host for the time."""

    def __init__(self, session: MontySession) -> None:
        self.session = session
        self._pid = session.worker_pid
        # Its own, since the shared threads may all be held by tools that wait for this script.
        self._thread = anyio.CapacityLimiter(1)

    async def turn(self, advance: Callable[[], T]) -> T:
        """Run the script to its next pause. Cancelling this kills the worker."""
        try:
            return await anyio.to_thread.run_sync(
                advance, abandon_on_cancel=True, limiter=self._thread
            )
        except anyio.get_cancelled_exc_class():
            if self._pid is not None:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
            raise


@contextmanager
def open_sandbox(limits: ResourceLimits, seed: str) -> Iterator[Sandbox]:
    """A new process for one script, so that nothing passes from one script to the next."""
    with (
        Monty(min_processes=0, max_processes=1, max_checkouts_per_worker=1) as pool,
        pool.checkout(
            limits=limits,
            os_policy={
                "datetime": "call_host",
                "sleep": "call_host",
                "random_start": {"seed": seed},
            },
        ) as session,
    ):
        yield Sandbox(session)
