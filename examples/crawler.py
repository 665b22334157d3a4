"""Crawls many pages, with a limit for each host, retries and progress. Kill it and run it again.

python crawler.py site PORT            Serve a flaky site on loopback.
python crawler.py crawl PORT PAGES     Crawl it.
"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import trio

from harness import (
    Context,
    Done,
    Extension,
    Limit,
    Next,
    Outcome,
    Retry,
    Step,
    Task,
    open_harness,
    phase,
)

web = Extension("web")
BATCH = 2000  # A restart replays only the current phase, so each takes a batch.


@web.tool(
    replay="safe",
    limit=Limit(8, per=lambda args: urlsplit(args.url).netloc),
    retry=Retry(4, delay=0.05, on=(httpx.TransportError, httpx.HTTPStatusError)),
    timeout=30,
)
async def fetch(ctx: Context, url: str) -> int | None:
    """The size of a page, or None if there is no such page."""
    response = await ctx.deps.get(url)
    return None if response.status_code == 404 else len(response.raise_for_status().content)


@web.task
class Crawl(Task[dict[str, int]]):
    site: str
    pages: int
    done: int = 0
    totals: dict[str, int] = {}

    @phase
    async def batch(self, ctx: Context) -> Step[dict[str, int]]:
        totals = Counter(self.totals)

        def count(outcome: Outcome[int | None]) -> None:
            fate = "failed" if outcome.code else "missing" if outcome.value is None else "fetched"
            totals.update({fate: 1, "bytes": outcome.value or 0})

        numbers: Sequence[int] = range(self.done, min(self.done + BATCH, self.pages))
        await ctx.map((fetch(f"{self.site}/{n}") for n in numbers), window=500, each=count)
        self.done, self.totals = self.done + len(numbers), dict(totals)
        ctx.append("progress", self.done)
        return Next(self.batch) if self.done < self.pages else Done(self.totals)


async def crawl(port: str, pages: str) -> None:
    async with (
        httpx.AsyncClient(trust_env=False) as client,
        open_harness("crawl.db", web, deps=client) as h,
        trio.open_nursery() as nursery,
    ):

        async def show_progress() -> None:
            async for event in h.watch(stream="progress"):
                print(f"{event.detail} of {pages}", file=sys.stderr)

        nursery.start_soon(show_progress)
        totals = await h.call(Crawl(f"http://127.0.0.1:{port}", int(pages)), id="crawl")
        print(json.dumps(totals, sort_keys=True))
        nursery.cancel_scope.cancel()


def site(port: str) -> None:
    hits: Counter[str] = Counter()

    class Page(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_GET(self) -> None:
            hits[self.path] += 1
            flaky = self.path.endswith("7") and hits[self.path] == 1
            body = b"%d" % hits.total() if self.path == "/hits" else b"<p>A page.</p>"
            self.send_response_only(503 if flaky else 404 if self.path.endswith("99") else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", int(port)), Page) as server:
        server.handle_error = lambda *_: None  # A killed crawler drops its connections.
        print(server.server_port, flush=True)
        server.serve_forever()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["site", port]:
            site(port)
        case ["crawl", port, pages]:
            trio.run(crawl, port, pages)
        case _:
            sys.exit(__doc__)
