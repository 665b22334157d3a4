"""Type-checked and never run. An ignore that isn't needed fails the check."""

# pyright: reportUnnecessaryTypeIgnoreComment=true
from collections.abc import Iterator
from typing import Any, assert_type

from harness import Extension, Handle, Outcome, blocking
from harness.blocking import BlockingHandle
from harness.journal import Event, Record

app = Extension("app")


@app.tool
def double(number: int) -> int:
    return 2 * number


@app.tool
async def follow(other: Handle[int]) -> str:
    return str(await other.result())


with blocking.open_harness("app.db", app, sync="normal") as h:
    assert_type(h.call(double(1), id="d", timeout=5), int)
    handle = h.start(double(1))
    assert_type(handle.result(), int)
    assert_type(handle.outcome(), Outcome[int])
    assert_type(h.call(follow(handle)), str)
    assert_type(h.start_all([double(1)])[0].result(), int)
    assert_type(h.handle("d"), BlockingHandle[Any] | None)
    assert_type(h.watch(after=0), Iterator[Event])
    assert_type(h.journal.record("d"), Record | None)
    assert_type(h.drain(5), bool)

    h.call(double(1), name="d")  # type: ignore[call-arg]
    h.start(double)  # type: ignore[arg-type]
    h.cancel("d")  # type: ignore[attr-defined]
