"""The commands that leave a request for a journal's runner."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from harness.cli.arguments import parse_fields, parse_json, seconds
from harness.cli.text import say
from harness.cli.work import find
from harness.client import Client, Receipt, connect
from harness.define.errors import HarnessError
from harness.define.tool import Call
from harness.journal import Reader, Start, decode_command, open_inbox, open_reader
from harness.journal.locations import backend_of

wait_option = click.option(
    "--wait",
    metavar="TIME",
    callback=seconds,
    help="How long to wait for the runner's reply: 10s if a runner is up, and otherwise 0.",
)
_FLAGS = {
    "repeat_interrupted": "--repeat-interrupted",
    "repeat_compensated=True": "--repeat-compensated",
    "repeat_compensated=False": "--reuse-compensated",
}
_REFUSALS = {
    "closed": "it has already ended",
    "not_found": "there is no such work, or it is of another kind",
    "expired": "the question has expired",
    "cancelled": "the question was cancelled",
}


@contextmanager
def asking(journal: str, id: str | None, wait: float | None) -> Iterator[tuple[Client, float]]:
    """A client and the time to wait for a reply, once the journal and the id are known to exist."""
    with open_reader(journal) as reader, connect(journal) as client:
        if id is not None and not _is_queued(reader, id):
            find(reader, id)
        if wait is None:
            wait = 10 if reader.has_runner() else 0
        yield client, wait


def _is_queued(reader: Reader, id: str) -> bool:
    waiting = map(decode_command, reader.pending_commands())
    return any(isinstance(command, Start) and command.id == id for command in waiting)


def reply_to(receipt: Receipt[Any], wait: float) -> Any:
    """The runner's reply or, after saying that the command is queued, None."""
    try:
        return receipt.reply(wait)
    except TimeoutError:
        say("queued: no runner has replied, and the next one to look will apply it", aside=True)
        return None


def _report(receipt: Receipt[Any], wait: float, id: str) -> None:
    reply = reply_to(receipt, wait)
    if reply in _REFUSALS:
        raise HarnessError(f"{id}: {reply}: {_REFUSALS[reply]}")
    if reply:
        say(reply)


@click.command()
@click.argument("journal")
@click.argument("name")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--id", help="The id of the work. The same id finds the same work.")
@wait_option
def start(journal: str, name: str, arguments: str, id: str | None, wait: float | None) -> None:
    """Have the runner start the task or tool NAME, and print its id."""
    call = Call[Any](name, parse_fields(arguments))
    if backend_of(journal):
        open_inbox(journal).close()  # Workers never create a journal, so its first command does.
    with asking(journal, None, wait) as (client, wait):
        started = client.start(call, id=id)
        reply_to(started, wait)
        say(started.id)


@click.command()
@click.argument("journal")
@click.argument("id")
@click.argument("signal")
@click.argument("fields", metavar="[JSON]", default="{}")
@click.option("--key", help="A signal with a key that was sent before is dropped.")
@wait_option
def send(
    journal: str, id: str, signal: str, fields: str, key: str | None, wait: float | None
) -> None:
    """Send a task a SIGNAL, by the name of its class."""
    with asking(journal, id, wait) as (client, wait):
        with open_reader(journal) as reader:
            parked = record.wait if (record := reader.resolve(id)) else None
        _report(client.send(id, signal, parse_fields(fields), key=key), wait, id)
    if parked is not None and parked.signals and signal not in parked.signals:
        awaited = " or ".join(parked.signals)
        say(f"{id} is waiting for {awaited}, so {signal} is kept for later", aside=True)


@click.command(context_settings={"ignore_unknown_options": True})  # So that -1 is an answer.
@click.argument("journal")
@click.argument("id")
@click.argument("value", metavar="JSON")
@wait_option
def answer(journal: str, id: str, value: str, wait: float | None) -> None:
    """Answer the question ID. An approval takes true or false."""
    with asking(journal, id, wait) as (client, wait):
        _report(client.answer(id, parse_json(value)), wait, id)


@click.command()
@click.argument("journal")
@click.argument("id")
@wait_option
def abort(journal: str, id: str, wait: float | None) -> None:
    """Abort work and all that it owns. Its abort handlers run."""
    with asking(journal, id, wait) as (client, wait):
        if (aborted := reply_to(client.abort(id), wait)) is False:
            raise HarnessError(f"{id}: closed: {_REFUSALS['closed']}")
    if aborted:
        say("aborted")


@click.command()
@click.argument("journal")
@click.argument("id")
@click.option("--repeat-interrupted", is_flag=True, help="Also repeat interrupted unsafe calls.")
@click.option(
    "--repeat-compensated/--reuse-compensated",
    default=None,
    help="An abort handler undid the completed calls, so make them again; or it didn't.",
)
@wait_option
def retry(journal: str, id: str, wait: float | None, **options: Any) -> None:
    """Reopen failed work at the phase that failed."""
    with asking(journal, id, wait) as (client, wait):
        try:
            reply = reply_to(client.retry(id, **options), wait)
        except HarnessError as error:
            message = str(error)
            for keyword, flag in _FLAGS.items():
                message = message.replace(f"`{keyword}`", flag)
            raise HarnessError(message) from error
        if reply:
            say(reply.id)
