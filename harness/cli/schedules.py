"""`harness schedule`: the commands that list schedules and act on them."""

import json
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import click
import msgspec

from harness.cli.acting import asking, reply_to, wait_option
from harness.cli.arguments import parse_fields, seconds, when
from harness.cli.schedule_rows import schedule_rows, summary
from harness.cli.text import say
from harness.define.errors import BadValue, HarnessError
from harness.define.schedule import Overlap, Schedule
from harness.define.tool import Call
from harness.journal import open_reader


@click.group()
def schedule() -> None:
    """List, add, pause, trigger and backfill schedules."""


def _on_schedule(fn: Any) -> click.Command:
    for decorate in (wait_option, click.argument("name"), click.argument("journal")):
        fn = decorate(fn)
    return schedule.command()(fn)


def _order(journal: str, wait: float | None, method: str, *given: Any, **options: Any) -> Any:
    """The reply to one of a client's commands, or None."""
    with asking(journal, None, wait) as (client, wait):
        return reply_to(getattr(client, method)(*given, **options), wait)


def _say_whether(changed: bool | None, done: str, already: str) -> None:
    if changed is not None:
        say(done if changed else already)


@schedule.command("list")
@click.argument("journal")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_all(journal: str, as_json: bool) -> None:
    """Show each schedule, with its next firing and its last."""
    with open_reader(journal) as reader, reader.snapshot():
        rows = schedule_rows(reader)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(rows)))
        return
    for row in rows:
        say(f"{row.status}  {row.name}  {summary(row)}")
    if not rows:
        say("there is no schedule", aside=True)


@_on_schedule
@click.argument("work")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--cron", metavar="LINE", help="Its times, as in '30 2 * * *'.")
@click.option("--zone", help="The time zone of the cron line (UTC).")
@click.option("--every", metavar="TIME", callback=seconds, help="Or its period, as in 15m.")
@click.option("--overlap", type=click.Choice(get_args(Overlap)), default="skip", show_default=True)
@click.option("--catch-up", default=1, help="How many missed firings are made up for (1).")
@click.option("--timeout", metavar="TIME", callback=seconds, help="Abort a firing after this.")
@click.option("--priority", type=int, help="Higher goes first.")
def add(
    journal: str, name: str, work: str, arguments: str, wait: float | None, **options: Any
) -> None:
    """Add or change the schedule NAME, which starts the task or tool WORK."""
    new = Schedule(name, Call[Any](work, parse_fields(arguments)), **options)
    _order(journal, wait, "add_schedule", new)


@_on_schedule
def remove(journal: str, name: str, wait: float | None) -> None:
    """Forget a schedule that the runner's code doesn't declare."""
    if (removed := _order(journal, wait, "remove_schedule", name)) is False:
        raise HarnessError(f"there is no schedule {name!r}: `harness schedule list` shows them")
    if removed:
        say("removed")


@_on_schedule
def pause(journal: str, name: str, wait: float | None) -> None:
    """Stop a schedule. A firing that is under way goes on."""
    _say_whether(_order(journal, wait, "pause_schedule", name), "paused", "it was paused already")


@_on_schedule
def resume(journal: str, name: str, wait: float | None) -> None:
    """Let a paused schedule fire again, from now on."""
    _say_whether(_order(journal, wait, "resume_schedule", name), "resumed", "it wasn't paused")


@_on_schedule
def trigger(journal: str, name: str, wait: float | None) -> None:
    """Have a schedule fire now, and print the firing's id."""
    if handle := _order(journal, wait, "trigger", name):
        say(handle.id)


@_on_schedule
@click.option("--since", required=True, metavar="WHEN", callback=when, help="As in 7d, or a time.")
@click.option("--until", default="0", metavar="WHEN", callback=when, help="The same (now).")
@click.option("--repeat-pruned", is_flag=True, help="Also fire for times whose records are gone.")
def backfill(
    journal: str,
    name: str,
    since: float | datetime,
    until: float | datetime,
    wait: float | None,
    repeat_pruned: bool,
) -> None:
    """Fire for the times of a past span that had no firing, and print the ids."""
    now = datetime.now(UTC)
    span = (
        at if isinstance(at, datetime) else now - timedelta(seconds=at) for at in (since, until)
    )
    try:
        ids = _order(journal, wait, "backfill", name, *span, repeat_pruned=repeat_pruned)
    except BadValue as error:
        raise BadValue(str(error).replace("`repeat_pruned`", "--repeat-pruned")) from error
    for id in ids or ():
        say(id)
    if ids == []:
        say("no firing is missing in that span", aside=True)
