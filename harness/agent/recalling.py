"""Shows a retried run's model the calls that it has made, so that it doesn't make them again."""

from harness.agent.entries import Began, Recalled, SetAside, Shortened
from harness.agent.ledger import stop
from harness.agent.log import Log, Logs
from harness.agent.model import ModelMessage, ToolResult
from harness.agent.transcript import items_of
from harness.define.context import Context
from harness.journal import Reader

_Round = list[ModelMessage | ToolResult]  # A reply, and the results of its calls.


async def recall(ctx: Context, log: Log) -> None:
    """Bring back those that are out of sight. They are new again, for hooks and for making room."""
    await ctx.flush()
    rounds = await ctx.harness.read(lambda reader: _rounds_of(reader, log.id, ctx.id))
    if rounds is None:
        raise stop("error", f"{log.id} has been deleted, with all that this run did: submit anew")
    seen = {each.call_id for each in log.history.messages if isinstance(each, ToolResult)}
    for call_id, messages in rounds.items():
        for message in () if call_id in seen else messages:
            log.add(ctx, Recalled(message))


def _rounds_of(reader: Reader, conversation: str, run: str) -> dict[str, _Round] | None:
    """A run's rounds by their first calls' ids, or None if its beginning has been erased.

    It gives none unless another run has come since the last, as only its own summaries hide them.
    """
    past, began, parted = Log(conversation, Logs(), 0), False, False
    replies: list[ModelMessage] = []
    results: dict[str, ToolResult] = {}
    for item in items_of(reader, conversation):
        past.apply(item.entry, item.task)
        match entry := item.entry:
            case Began() if item.task != run:
                parted = True
            case Began(resumes=False):  # Any earlier run with this id has been pruned.
                began, replies = True, []
            case ModelMessage() if item.task == run and entry.calls:
                replies.append(entry)
                parted = False
            case ToolResult():
                results[entry.call_id] = entry
            case SetAside() | Shortened():  # What was withheld or cut stays so.
                edited = past.history.messages
                results |= {each.call_id: each for each in edited if isinstance(each, ToolResult)}
    rounds: dict[str, _Round] = {
        reply.calls[0].id: [reply, *(results[call.id] for call in reply.calls)]
        for reply in replies
        if parted
    }
    return rounds if began else None
