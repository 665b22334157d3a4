"""The commands that leave a request for a journal's runner."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from harness.cli.arguments import F, parse_fields, parse_json, seconds, when
from harness.cli.text import say
from harness.cli.work import find
from harness.client import Client, Receipt, connect
from harness.define.errors import BadValue, HarnessError
from harness.define.tool import Call
from harness.journal import open_inbox, open_reader
from harness.journal.locations import backend_of

_WAIT_SECONDS = 10
_WAIT_FOR_WORKER_SECONDS = 1  # A worker lets go of a journal that waits, and a command wakes it.
_QUEUED: Any = object()
wait_option = click.option(
    "--wait",
    metavar="TIME",
    callback=seconds,
    help="How long to wait for the runner's reply: 10s if a runner is up.",
)
_REFUSALS = {
    "closed": "it has already ended",
    "not_found": "there is no such work, or it is of another kind",
    "expired": "the question has expired",
    "cancelled": "the question was cancelled",
}


@contextmanager
def asking(journal: str, id: str | None, wait: float | None) -> Iterator[tuple[Client, float]]:
    """A client and the time to wait for a reply. Without an `id` to find, work is being started."""
    if id is None and backend_of(journal):
        open_inbox(journal).close()  # Workers never create a journal, so its first command does.
    with open_reader(journal) as reader, connect(journal) as client:
        if id is not None and client.record(id) is None:
            find(reader, id)
        if wait is None:
            otherwise = _WAIT_FOR_WORKER_SECONDS if backend_of(journal) else 0
            wait = _WAIT_SECONDS if reader.has_runner() else otherwise
        yield client, wait


def reply_to(receipt: Receipt[Any], wait: float, queued: Any = None) -> Any:
    """The runner's reply or, after saying that the command is queued, `queued`."""
    try:
        return receipt.reply(wait)
    except TimeoutError:
        say("queued: no runner has replied, and the next one to look will apply it", aside=True)
        return queued


def _report(receipt: Receipt[Any], wait: float, id: str) -> Any:
    reply = reply_to(receipt, wait)
    if reply in _REFUSALS:
        raise HarnessError(f"{id}: {reply}: {_REFUSALS[reply]}")
    if reply:
        say(reply)
    return reply


def _confirm(receipt: Receipt[Any], wait: float, done: str, otherwise: str = "") -> None:
    if (reply := reply_to(receipt, wait, _QUEUED)) is False:
        raise HarnessError(otherwise)
    if reply is not _QUEUED:
        say(done)


def _on_work(command: F) -> F:
    return click.argument("journal")(click.argument("id")(wait_option(command)))


@click.command()
@click.argument("journal")
@click.argument("name")
@click.argument("arguments", metavar="[JSON]", default="{}")
@click.option("--id", help="The id of the work. The same id finds the same work.")
@click.option("--priority", type=int, help="It goes ahead of queued work with a lower one.")
@click.option("--at", metavar="WHEN", callback=when, help="A delay, or a time with its offset.")
@click.option("--timeout", metavar="TIME", callback=seconds, help="Abort it after this long.")
@wait_option
def start(journal: str, name: str, arguments: str, wait: float | None, **options: Any) -> None:
    """Have the runner start the task or tool NAME, and print its id."""
    call = Call[Any](name, parse_fields(arguments))
    with asking(journal, None, wait) as (client, wait):
        started = client.start(call, **options)
        reply_to(started, wait)
        say(started.id)


def _with_signal(command: F) -> F:
    for add in (
        click.option("--with", "arguments", metavar="JSON", help="The arguments for --start."),
        click.option("--start", metavar="NAME", help="Start this task first, if ID is free."),
        click.option("--key", help="A signal with a key that was sent before is dropped."),
        click.argument("fields", metavar="[JSON]", default="{}"),
        click.argument("signal"),
    ):
        command = add(command)
    return _on_work(command)


def _recipient(name: str | None, arguments: str | None) -> Call[Any] | None:
    if name is None and arguments is not None:
        raise BadValue("--with gives the arguments of the task that --start names: add that")
    return None if name is None else Call(name, parse_fields(arguments or "{}"))


@click.command()
@_with_signal
def send(
    journal: str,
    id: str,
    signal: str,
    fields: str,
    key: str | None,
    start: str | None,
    arguments: str | None,
    wait: float | None,
) -> None:
    """Send a task a SIGNAL, by the name of its class."""
    given, work = parse_fields(fields), _recipient(start, arguments)
    with asking(journal, None if work else id, wait) as (client, wait):
        awaited = record.wait.signals if (record := client.record(id)) and record.wait else ()
        reply = _report(client.send(id, signal, given, key=key, start=work), wait, id)
    if reply == "unexpected":
        say(f"{id} keeps {signal}, but its code never receives it: check the name", aside=True)
    elif reply == "kept":
        say(f"{id} has failed, and gets {signal} if it is retried", aside=True)
    elif reply is None and awaited and signal not in awaited:
        say(
            f"{id} is waiting for {' or '.join(awaited)}, so {signal} is kept for later", aside=True
        )


@click.command()
@_with_signal
def request(
    journal: str,
    id: str,
    signal: str,
    fields: str,
    key: str | None,
    start: str | None,
    arguments: str | None,
    wait: float | None,
) -> None:
    """Send a task a SIGNAL, and print its reply. The same --key gives the same reply."""
    given, work = parse_fields(fields), _recipient(start, arguments)
    key = uuid.uuid4().hex if key is None else key
    with asking(journal, None if work else id, wait) as (client, wait):
        try:
            reply = client.request(id, signal, given, key=key, start=work).reply(wait)
        except TimeoutError:
            raise HarnessError(
                f"no reply yet, and the request is kept: to get it, ask again with --key {key}"
            ) from None
    click.echo(json.dumps(reply))


@click.command(context_settings={"ignore_unknown_options": True})  # So that -1 is an answer.
@_on_work
@click.argument("value", metavar="JSON")
def answer(journal: str, id: str, value: str, wait: float | None) -> None:
    """Answer the question ID. An approval takes true or false."""
    with asking(journal, id, wait) as (client, wait):
        _report(client.answer(id, parse_json(value)), wait, id)


@click.command()
@_on_work
@click.option("--force", is_flag=True, help="Give up the abort handlers that can't run.")
def abort(journal: str, id: str, wait: float | None, force: bool) -> None:
    """Abort work and all that it owns. Its abort handlers run."""
    with asking(journal, id, wait) as (client, wait):
        receipt = client.abort(id, force=force)
        _confirm(receipt, wait, "aborted", f"{id}: closed: {_REFUSALS['closed']}")


@click.command()
@_on_work
def hold(journal: str, id: str, wait: float | None) -> None:
    """Keep work from beginning, until it is released."""
    with asking(journal, id, wait) as (client, wait):
        _confirm(client.hold(id), wait, "held", f"{id} has begun or ended, so it can't be held")


@click.command()
@_on_work
def release(journal: str, id: str, wait: float | None) -> None:
    """Let work begin that `hold` has kept back."""
    with asking(journal, id, wait) as (client, wait):
        refusal = f"{id} wasn't kept back by `hold`: for a call that is in doubt, use `settle`"
        _confirm(client.release(id), wait, "released", refusal)


@click.command()
@_on_work
def discard(journal: str, id: str, wait: float | None) -> None:
    """Drop the signal that blocks work, or those that it has ended without."""
    with asking(journal, id, wait) as (client, wait):
        _confirm(client.discard(id), wait, "discarded", f"no signal blocks {id}")


@click.command()
@_on_work
@click.option("--result", metavar="JSON", help="It had its effect, and this is its result.")
@click.option("--no-effect", is_flag=True, help="It had no effect, so it may be made again.")
def settle(journal: str, id: str, result: str | None, no_effect: bool, wait: float | None) -> None:
    """Say what became of a call in doubt.

    A call that is held goes on from there. For one that has ended, a retry does.
    """
    if (result is not None) == no_effect:
        raise BadValue("say what became of it, with either --result JSON or --no-effect")
    found = {"no_effect": True} if result is None else {"result": parse_json(result)}
    with asking(journal, id, wait) as (client, wait):
        _confirm(client.settle(id, **found), wait, "settled")


@click.command()
@_on_work
@click.option("--repeat-interrupted", is_flag=True, help="Make the calls in doubt again.")
@click.option(
    "--repeat-compensated/--reuse-compensated",
    default=None,
    help="An abort handler undid the completed calls, so make them again; or it didn't.",
)
@click.option(
    "--ignore-unaccounted",
    is_flag=True,
    help="Let new unsafe calls begin, though the code hasn't asked for all the earlier ones.",
)
@click.option(
    "--ignore-restore",
    is_flag=True,
    help="The work is from a backup, and has caught up with all that the original did.",
)
def retry(journal: str, id: str, wait: float | None, **options: Any) -> None:
    """Reopen failed work at the phase that failed, and print its id."""
    with asking(journal, id, wait) as (client, wait):
        if reopened := reply_to(client.retry(id, **options), wait):
            say(reopened.id)
