"""A deploy that waits for a webhook and an approval, and rolls back if the release is unhealthy.

    python deploy.py run SITE VERSION      Deploy, or go on with that deploy.
    python deploy.py webhooks SITE PORT    Take POST /built/VERSION, whose body is the page.
    harness inspect SITE/deploys.db        Find the approval's id...
    harness answer SITE/deploys.db ID true ...and give it.

A page that holds the word "broken" is unhealthy.
"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Annotated

import msgspec

import harness
from harness import (
    Call,
    Context,
    Done,
    Extension,
    Next,
    NoEffect,
    Receive,
    Retry,
    Signal,
    Step,
    Task,
    blocking,
    phase,
)

deploys = Extension("deploys")
Version = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]


class Built(Signal):
    page: str


@deploys.tool(replay="safe")
def unpack(site: Path, version: Version, page: str) -> None:
    (site / f"{version}.html").write_text(page)


def point_at(site: Path, page: str | None) -> None:
    (site / "next").unlink(missing_ok=True)
    if page is None:
        (site / "index.html").unlink(missing_ok=True)
    else:
        (site / "next").symlink_to(page)
        (site / "next").replace(site / "index.html")


go_live = deploys.tool(name="go_live", replay="safe", approval=True)(point_at)
roll_back = deploys.tool(name="roll_back", replay="safe")(point_at)


@deploys.tool(replay="safe", retry=Retry(3, delay=0.1))
def check_health(site: Path) -> None:
    if "broken" in (site / "index.html").read_text():
        raise RuntimeError("the site is unhealthy")


@deploys.tool  # Unsafe: running it again would announce it again.
def announce(site: Path, text: str) -> None:
    with (site / "announcements.txt").open("a") as file:
        print(text, file=file)


@announce.reconcile(after=0)  # A write to a file can't arrive late, so one look is enough.
async def find_announcement(ctx: Context, call: Call[None]) -> None:
    file = call.args["site"] / "announcements.txt"
    if not (file.exists() and call.args["text"] in file.read_text().splitlines()):
        raise NoEffect("it wasn't announced")


@deploys.task(exclusive=lambda deploy: str(deploy.site))
class Deploy(Task[str]):
    site: Path
    version: Version
    previous: str | None = None

    @phase
    async def wait_for_build(self, ctx: Context) -> Step[str]:
        index = self.site / "index.html"
        self.previous = index.readlink().name if index.is_symlink() else None
        return Receive(Built, then=self.stage, timeout=3600)

    @phase
    async def stage(self, ctx: Context, built: Built) -> Step[str]:
        await ctx.call(unpack(self.site, self.version, built.page))
        return Next(self.release)

    @phase
    async def release(self, ctx: Context) -> Step[str]:
        await ctx.call(go_live(self.site, f"{self.version}.html"), key="go-live")
        await ctx.call(check_health(self.site))
        await ctx.start(announce(self.site, f"{self.version} is live")).outcome()
        return Done(f"{self.version} is live")

    async def abort(self, ctx: Context, reason: str) -> None:
        if (switch := await ctx.child("go-live")) and (await switch.outcome()).began:
            await ctx.call(roll_back(self.site, self.previous))


def run(site: Path, version: str) -> None:
    with blocking.open_harness(site / "deploys.db", deploys) as h:
        outcome = h.start(Deploy(site, version), id=version).outcome()
    print(outcome.value or f"Not deployed: {outcome.message}")


def webhooks(site: Path, port: str) -> None:
    client = harness.connect(site / "deploys.db")

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            page = self.rfile.read(int(self.headers["Content-Length"])).decode()
            # This is durable even if the runner is down, and the key drops a repeated delivery.
            client.send(self.path.removeprefix("/built/"), Built(page), key="built")
            self.send_response(202)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", int(port)), Webhook) as server:
        print(server.server_port, flush=True)
        server.serve_forever()


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in ("run", "webhooks"):
        sys.exit(__doc__)
    (folder := Path(sys.argv[2]).resolve()).mkdir(exist_ok=True)
    (run if sys.argv[1] == "run" else webhooks)(folder, sys.argv[3])
