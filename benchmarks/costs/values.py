"""Values of 1 MB, as a call's argument and result, and as state that a task keeps."""

from functools import partial

import msgspec

from benchmarks.costs._cases import Case, compare
from benchmarks.measure import Stopwatch
from harness import Context, Done, Extension, Harness, Next, Step, Task, phase

values = Extension("values")


class Row(msgspec.Struct):
    id: int
    score: float
    text: str


TEXT = "x" * 10**6
ROWS = [Row(i, i / 4, "x" * 62) for i in range(10_000)]


@values.tool(replay="safe")
async def echo_text(value: str) -> str:
    return value


@values.tool(replay="safe")
async def echo_bytes(value: bytes) -> bytes:
    return value


@values.tool(replay="safe")
async def echo_rows(value: list[Row]) -> list[Row]:
    return value


@values.task
class Carrier(Task[int]):
    load: str
    left: int

    @phase
    async def step(self, ctx: Context) -> Step[int]:
        self.left -= 1
        return Next(self.step) if self.left else Done(len(self.load))


async def there_and_back(tool, value: object, h: Harness, n: int) -> float:
    with Stopwatch() as watch:
        for _ in range(n):
            result = await h.call(tool(value))
    assert result == value
    return watch.seconds


async def checkpoints(h: Harness, n: int) -> float:
    with Stopwatch() as watch:
        assert await h.call(Carrier(TEXT, n)) == len(TEXT)
    return watch.seconds


if __name__ == "__main__":
    cases = [
        Case("call with text", partial(there_and_back, echo_text, TEXT), 50),
        Case("call with bytes", partial(there_and_back, echo_bytes, TEXT.encode()), 50),
        Case("call with 10,000 structs", partial(there_and_back, echo_rows, ROWS), 20),
        Case("checkpoint with text", checkpoints, 1000),
    ]
    compare(__doc__, cases, values)
