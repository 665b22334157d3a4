"""An application for `harness serve`. Run as a program, it is one of many clients."""

import sys

from harness import Context, Done, Extension, Signal, Task, connect, phase

app = Extension("counting")


class Count(Signal):
    n: int


@app.tool(replay="safe")
async def double(n: int) -> int:
    return 2 * n


@app.task
class Tally(Task[list[int]]):
    @phase
    async def run(self, ctx: Context):
        seen = []
        while (count := await ctx.receive(Count)).n >= 0:
            seen.append(count.n)
        return Done(seen)


def main(journal, name, rounds):
    with connect(journal) as client:
        tally, doubles = client.start(Tally(), id=name), []
        for n in range(rounds):
            if n % 10 == 0:
                sys.stdin.readline()
            receipt = client.send(name, Count(n))
            doubles.append(client.start(double(n)))
            if n % 5 == 4:
                assert receipt.reply() == "delivered"
        client.send(name, Count(-1))
        assert tally.result() == list(range(rounds))
        assert [each.result() for each in doubles] == list(range(0, 2 * rounds, 2))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
