"""Each operation through a host, a client and the command line, on a small journal and a large."""

import asyncio
import inspect
import itertools
import logging
import resource
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, chdir
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.costs._office import (
    EXTENSIONS,
    Account,
    Balance,
    Cart,
    Ping,
    approve,
    charge,
    clerk,
    decline,
    fill,
    queue,
    race,
    yearly,
)
from benchmarks.drivers.work import Child
from benchmarks.measure import number, parser_of, print_table, scaled, scratch
from harness import Harness, aio
from harness.agent import conversation

SIZES = 100, 100_000
JOURNAL = "j.db"
WAYS = "host", "client", "command"
_ids = (f"id-{i}" for i in itertools.count())


class Operation(NamedTuple):
    """`do(door, id)` is timed, with a host or a client as the door. `ready(h, id)` comes first.

    An operation with `old` gets the id of some of the journal's oldest work.
    """

    name: str
    do: Callable[[Any, str], Any]
    command: str | None = None
    ready: Callable[[Harness, str], Any] | None = None
    old: bool = False


def having(work: Callable[[], Any]) -> Callable[[Harness, str], Any]:
    return lambda h, id: h.start(work(), id=id)


def in_chat(do: Callable[[Any, str], Any]) -> Callable[[Any, str], Awaitable[Any]]:
    async def within(door: Any, id: str) -> Any:
        if isinstance(door, Harness):
            return await finish(do(await conversation(door, "long", clerk), id))
        return await finish(do(door.conversation("long", clerk), id))

    return within


async def first_entry(door: Any, id: str) -> None:
    async with aclosing(door.watch(0, stream=id)) as entries:
        await anext(entries)


def _append(door: Any, id: str) -> Any:
    return door.append(id, 1)


def _add_schedule(door: Any, id: str) -> Any:
    return door.add_schedule(yearly(id))


_DONE, _PARKED = having(lambda: Child(1)), having(Account)
OPERATIONS = [
    Operation("call", lambda d, id: d.call(Child(1), id=id)),
    Operation("start", lambda d, id: d.start(Account(), id=id), "start j.db Account"),
    Operation("start 100", lambda d, id: d.start_all([Child(1)] * 100)),
    Operation(
        "start, with a priority",
        lambda d, id: d.start(queue(), priority=1),
        "start j.db queue --priority 1",
    ),
    Operation("call a tool that sends and races", lambda d, id: d.call(race(id))),
    Operation("send", lambda d, id: d.send(id, Ping()), "send j.db {id} Ping", _PARKED),
    Operation("send, with a start", lambda d, id: d.send(id, Ping(), start=Account())),
    Operation(
        "request", lambda d, id: d.request(id, Balance()), "request j.db {id} Balance", _PARKED
    ),
    Operation("abort", lambda d, id: d.abort(id), "abort j.db {id}", _PARKED),
    Operation(
        "answer",
        lambda d, id: d.answer(f"{id}/go", True),
        "answer j.db {id}/go true",
        having(approve),
    ),
    Operation(
        "settle",
        lambda d, id: d.settle(id, result=1),
        "settle j.db {id} --result 1",
        having(charge),
    ),
    Operation("retry", lambda d, id: d.retry(id), "retry j.db {id}", having(decline)),
    Operation("append", _append),
    Operation("watch a stream", first_entry, "tail j.db {id}", _append),
    Operation("add a schedule", _add_schedule, "schedule add j.db {id} Account --every 9d"),
    Operation(
        "trigger one", lambda d, id: d.trigger(id), "schedule trigger j.db {id}", _add_schedule
    ),
    Operation(
        "backfill 10 firings",
        lambda d, id: d.backfill(id, *(datetime(year, 1, 1, tzinfo=UTC) for year in (2001, 2010))),
        ready=_add_schedule,
    ),
    Operation("list schedules", lambda d, id: d.schedules(), "schedule list j.db"),
    Operation("record", lambda d, id: d.record(id), "inspect j.db {id}", _DONE),
    Operation("record, of no work", lambda d, id: d.record(id)),
    Operation("list", lambda d, id: d.list(status="failed"), "inspect j.db --status failed"),
    Operation("list, by name", lambda d, id: d.list(name="none"), "inspect j.db --name none"),
    Operation("live", lambda d, id: d.live(), "inspect j.db"),
    Operation("questions", lambda d, id: d.questions()),
    Operation("chat: ask", in_chat(lambda chat, id: chat.ask("Tea?"))),
    Operation("chat: transcript", in_chat(lambda c, id: c.transcript()), "inspect j.db long"),
    Operation("chat: state", in_chat(lambda chat, id: chat.state(Cart))),
    Operation("chat: set_state", in_chat(lambda chat, id: chat.set_state(Cart(1)))),
    Operation("chat: fork", in_chat(lambda chat, id: chat.fork(id))),
    Operation("chat: submissions", in_chat(lambda chat, id: chat.submissions())),
    Operation("chat: questions", in_chat(lambda chat, id: chat.questions())),
    Operation("delete", lambda d, id: d.delete(id), "delete j.db {id}", _DONE),
    Operation("delete an old run", lambda d, id: d.delete(id), "delete j.db {id}", old=True),
    Operation("prune nothing", lambda d, id: d.prune(3600), "prune j.db --older-than 1h"),
    Operation("backup", lambda d, id: d.backup(f"{id}.db"), "backup j.db {id}.db"),
]


async def finish(given: Any) -> Any:
    """Wait for what a method gives, and for a receipt's reply."""
    value = await given if inspect.isawaitable(given) else given
    value = value[-1] if isinstance(value, list) and value else value
    return await value.reply() if hasattr(value, "reply") else value


def cpu_ms() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1000 * (time.process_time() + children.ru_utime + children.ru_stime)


async def run_command(line: str, id: str) -> None:
    words = line.format(id=id).split()
    program = Path(sys.executable).with_name("harness")
    command = await asyncio.create_subprocess_exec(
        program, *words, stdout=asyncio.subprocess.DEVNULL
    )
    assert await command.wait() == 0, line


async def measure(operations: list[Operation], n: int, repeats: int) -> list[list[float | None]]:
    """For each operation and way, the CPU of the runner and its caller together."""
    old_ids = (f"old-{i}" for i in itertools.count())

    async def once(operation: Operation, way: str) -> float:
        id = next(old_ids if operation.old else _ids)
        if operation.ready:
            await operation.ready(h, id)
        await h.idle()
        began = cpu_ms()
        if way == "command":
            await run_command(operation.command, id)
        else:
            await finish(operation.do(h if way == "host" else client, id))
        await h.idle()
        return cpu_ms() - began

    async def median(operation: Operation, way: str) -> float | None:
        if way == "command":
            return await once(operation, way) if operation.command else None
        first = await once(operation, way)
        more = [await once(operation, way) for _ in range(repeats - 1 if first < 100 else 0)]
        return statistics.median([first, *more])

    with scratch() as folder, chdir(folder):
        async with aio.open_harness(JOURNAL, *EXTENSIONS, sync="normal") as h:
            await fill(h, n)
        async with (
            aio.open_harness(JOURNAL, *EXTENSIONS) as h,
            aio.connect(JOURNAL, *EXTENSIONS) as client,
        ):
            return [[await median(each, way) for way in WAYS] for each in operations]


def main(scale: float, repeats: int, only: list[str]) -> None:
    logging.disable()  # Some of the work is meant to fail.
    operations = [each for each in OPERATIONS if not only or each.name in only]
    sizes = [scaled(n, scale) for n in SIZES]
    small, large = (asyncio.run(measure(operations, n, repeats)) for n in sizes)
    rows = [
        [
            each.name,
            *(
                "" if a is None else f"{number(a)} / {number(b)}"
                for a, b in zip(*both, strict=True)
            ),
        ]
        for each, *both in zip(operations, small, large, strict=True)
    ]
    print_table(
        f"Milliseconds of CPU, beside {sizes[0]:,} / {sizes[1]:,} finished tasks:",
        ["", *WAYS],
        rows,
    )


if __name__ == "__main__":
    parser = parser_of(__doc__, repeats=7)
    names = [each.name for each in OPERATIONS]
    parser.add_argument("--only", nargs="+", choices=names, default=[], metavar="OPERATION")
    main(**vars(parser.parse_args()))
