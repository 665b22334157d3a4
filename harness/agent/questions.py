"""Ties questions and approvals to the conversations that they hold up."""

from collections.abc import Iterator
from typing import Any

import attrs

from harness.agent.entries import Answered, Asked, stream_of
from harness.agent.transcript import conversation_of
from harness.define.outcome import Outcome
from harness.define.questions import Question
from harness.journal import Reader, Record


@attrs.frozen
class ChatQuestion(Question):
    """A `Question` with the id of the conversation that it comes from, at any remove."""

    conversation: str = attrs.field(kw_only=True)


def _conversation_at(record: Record) -> str | None:
    """Work that runs another framework's agents is no run, but owns a conversation's stream."""
    own = "@" + record.id
    return conversation_of(record) or (own if stream_of(own) in record.streams else None)


def conversations_above(reader: Reader, id: str) -> list[str]:
    """The conversations whose runs led to some work, nearest first. It needn't be committed."""
    ids = [id := id.rpartition("/")[0] for _ in range(id.count("/"))]
    records = reader.records_by_id(ids)
    found = (_conversation_at(records[each]) for each in ids if each in records)
    return [*dict.fromkeys(filter(None, found))]


def open_questions(h: Any, conversation: str | None = None) -> list[ChatQuestion]:
    """The open questions of every conversation or of one, oldest first, with its subagents'."""
    return tied_to_conversations(h.journal, h.questions(), conversation)


def tied_to_conversations(
    reader: Reader, questions: list[Question], conversation: str | None
) -> list[ChatQuestion]:
    """Those of these questions that hold up any conversation, or the given one."""
    found = []
    for question in questions:
        above = conversations_above(reader, question.id)
        if above and conversation in (None, *above):
            # A subagent's own conversation means nothing to a host, if there is another.
            named = next((each for each in above if each[0] != "@"), above[-1])
            fields = attrs.asdict(question, recurse=False)
            found.append(ChatQuestion(**fields, conversation=named))
    return found


def announce(h: Any, question: Question, outcome: Outcome[Any] | None) -> Iterator[tuple[str, Any]]:
    """The entries that show watchers a question as it is asked, or as it ends."""
    entry: Asked | Answered
    if outcome is None:
        about = question.prompt, question.schema, question.secret, question.tool, question.arguments
        entry = Asked(question.id, *about)
    elif outcome.status != "completed":
        entry = Answered(question.id, "closed")
    elif question.tool is None:
        entry = Answered(question.id, "answered")
    else:
        granted = outcome.value["granted"] if isinstance(outcome.value, dict) else outcome.value
        entry = Answered(question.id, "granted" if granted else "refused")
    for id in conversations_above(h.journal, question.id):
        yield stream_of(id), entry
