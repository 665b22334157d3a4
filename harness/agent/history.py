"""The messages that a model sees, their size, and the edits that take things out of its sight."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from harness.agent.calls import clip
from harness.agent.entries import SetAside, Shortened, Summary
from harness.agent.model import (
    Content,
    Document,
    Image,
    Message,
    ModelMessage,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)

CHARS_PER_TOKEN = 4
FROM_HOST = ""
_WORDS = (Text, Reasoning)
_IMAGE_TOKENS = 1500
_PAGE_TOKENS = 2500
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
_OPENING = UserMessage((Text("[The conversation begins.]"),), note=True)
_CAUSES = {
    "blocked": "a guard blocked it",
    "rejected": "the model's provider wouldn't take it",
    "refusal": "the model refused to go on with it",
    "overflow": "it was too long",
}


def note(text: str) -> UserMessage:
    """A message from the harness to the model."""
    return UserMessage((Text(text),), note=True)


def user_message(prompt: str | Sequence[Content]) -> UserMessage:
    """A person's input, without the blank parts that providers refuse."""
    parts = [Text(prompt)] if isinstance(prompt, str) else prompt
    return UserMessage(tuple(p for p in parts if not isinstance(p, Text) or p.text.strip()))


def estimate(message: Message) -> int:
    """Roughly how many tokens a message takes."""
    tokens = 4
    for part in message.parts:
        if isinstance(part, _WORDS):
            tokens += len(part.text) // CHARS_PER_TOKEN
        elif isinstance(part, ToolCall):
            tokens += len(part.arguments) // CHARS_PER_TOKEN
        elif isinstance(part, Image):
            tokens += _IMAGE_TOKENS
        elif part.media_type.startswith("text/"):
            tokens += len(part.data) // CHARS_PER_TOKEN
        else:  # A PDF that compresses its list of pages counts as one, until it is measured.
            tokens += _PAGE_TOKENS * max(1, len(_PDF_PAGE.findall(part.data)))
    return tokens


def file_bytes(message: Message) -> int:
    """The size of a message's pictures and documents."""
    return sum(len(part.data) for part in message.parts if isinstance(part, Image | Document))


def has_files(message: Message) -> bool:
    """Whether it holds a picture or a document."""
    return any(isinstance(part, Image | Document) for part in message.parts)


def is_input(message: Message) -> bool:
    """Whether a person wrote it."""
    return isinstance(message, UserMessage) and not message.note


class History:
    """What the model sees. Its `tail` is the messages that no reply has shown to be acceptable."""

    def __init__(self) -> None:
        self.messages: list[Message] = []  # Only an edit makes a new list.
        self.tokens = 0  # An estimate of those.
        # What the provider last counted beyond that estimate, such as the instructions.
        self.measured: int | None = None
        self.unseen_output = 0  # The last reply's tokens beyond its estimate, such as reasoning.
        self.unvetted = 0  # How many of the last messages have yet to pass the hooks.
        self._origins: list[str | None] = []  # The run that added each message of the tail.
        self._file_bytes = 0

    @property
    def bytes(self) -> int:
        """Roughly the memory that it takes."""
        return CHARS_PER_TOKEN * self.tokens + self._file_bytes

    @property
    def size_tokens(self) -> int:
        """The estimate, raised to what the provider last reported."""
        return self.tokens + max(0, (self.measured or 0) + self.unseen_output)

    @property
    def tail_start(self) -> int:
        """The position of the tail's first message."""
        return len(self.messages) - len(self._origins)

    def tail(self) -> Iterator[tuple[int, Message, str | None]]:
        """Each message of the tail, between its position and the run that added it."""
        for position, origin in enumerate(self._origins, self.tail_start):
            yield position, self.messages[position], origin

    def new(self) -> dict[int, Message]:
        """The tail by position, without what the host has added and so vouches for."""
        return {at: message for at, message, origin in self.tail() if origin != FROM_HOST}

    def show(self, message: Message, origin: str | None) -> None:
        self.messages.append(message)
        self._origins.append(origin)
        self.unvetted += 1
        self.tokens += (tokens := estimate(message))
        if tokens > _IMAGE_TOKENS:
            self._file_bytes += file_bytes(message)

    def show_from_host(self, messages: Sequence[Message]) -> None:
        opening = [] if self.messages or isinstance(messages[0], UserMessage) else [_OPENING]
        for message in (*opening, *messages):
            self.show(message, FROM_HOST)

    def accept(self, unseen_output: int = 0) -> None:
        """The model has replied to all that is here."""
        self._origins.clear()
        self.unvetted = 0
        self.unseen_output = max(0, unseen_output)

    def edit(self, edit: Summary | SetAside | Shortened) -> None:
        start, unvetted_from = self.tail_start, len(self.messages) - self.unvetted
        kept = _edited(self.messages, edit)
        self.messages = [message for _, message in kept]
        self._origins = [self._origins[was - start] for was, _ in kept if was >= start]
        self.unvetted = sum(was >= unvetted_from for was, _ in kept)
        self.tokens = sum(map(estimate, self.messages))
        self._file_bytes = sum(map(file_bytes, self.messages))
        self.measured, self.unseen_output = None, 0

    def preview(self, edit: SetAside) -> tuple[list[Message], list[Message]]:
        """The messages as an edit would leave them, and the `new` ones among those."""
        kept, new = _edited(self.messages, edit), self.new()
        return [each for _, each in kept], [each for was, each in kept if was in new]


def _edited(
    messages: Sequence[Message], edit: Summary | SetAside | Shortened
) -> list[tuple[int, Message]]:
    """The messages that an edit leaves, each with its old position, or -1 if it is new."""
    if isinstance(edit, Summary):
        head = [(-1, note(edit.text))] if edit.text else []
        return [*head, *enumerate(messages[edit.replaces :], edit.replaces)]
    kept: list[tuple[int, Message]] = []
    positions, dropped_calls = set(edit.positions), set[str]()
    for position, message in enumerate(messages):
        if isinstance(message, ToolResult) and message.call_id in dropped_calls:
            continue
        if position not in positions:
            kept.append((position, message))
        elif isinstance(edit, Shortened):
            kept.append((position, _shortened(message, edit.chars_max)))
        elif edit.only_files:
            kept.append((position, _without_files(message, _CAUSES[edit.why])))
        elif isinstance(message, ToolResult):
            kept.append((position, _withheld(message, _CAUSES[edit.why])))
        elif isinstance(message, ModelMessage):
            dropped_calls.update(call.id for call in message.calls)
    return [(-1, _OPENING), *kept] if kept and isinstance(kept[0][1], ModelMessage) else kept


def _shortened(message: Message, chars_max: int) -> Message:
    if len(text := message.text) <= chars_max:
        return message
    files = [part for part in message.parts if not isinstance(part, Text)]
    return replace(message, parts=(Text(clip(text, chars_max)), *files))


def _without_files(message: Message, cause: str) -> Message:
    parts = (
        Text(f"[A file of the type {part.media_type} is left out, since {cause}.]")
        if isinstance(part, Image | Document)
        else part
        for part in message.parts
    )
    return replace(message, parts=tuple(parts))


def _withheld(result: ToolResult, cause: str) -> ToolResult:
    ended = f"failed ({result.error}), and may have had its effect" if result.error else "completed"
    text = f"[The call {ended}. Its result is left out, since {cause}.]"
    return replace(result, parts=(Text(text),))
