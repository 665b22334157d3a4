"""Nested calls, one after another, under hooks that only count them."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.costs._cases import Case, compare
from benchmarks.drivers import work
from harness import Call, Context, Extension, Harness, Outcome

before, after, around = Extension("before_tool"), Extension("after_tool"), Extension("around")
seen: Counter[Extension] = Counter()


@before.before_tool
async def count_before(ctx: Context, call: Call[Any]) -> None:
    seen[before] += 1


@after.after_tool
async def count_after(ctx: Context, call: Call[Any], outcome: Outcome[Any]) -> None:
    seen[after] += 1


@around.around
def count_around(ctx: Context) -> Iterator[None]:
    seen[around] += 1
    yield


async def run(hooks: list[Extension], h: Harness, n: int) -> float:
    seen.clear()
    seconds = await work.nested(h, n)
    assert all(seen[hook] > n for hook in hooks)
    return seconds


if __name__ == "__main__":
    cases = [
        Case(", ".join(hook.name for hook in hooks) or "none", partial(run, hooks), 1000, hooks)
        for hooks in ([], [before], [after], [around], [before, after, around])
    ]
    compare(__doc__, cases, work.bench)
