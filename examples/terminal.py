"""Talks to a conversation in a terminal, picking up wherever it was."""

import sys
from contextlib import aclosing

import trio

from harness import Harness
from harness.agent import Conversation, Delta, Ended, Message, ModelMessage, Retracted, ToolResult


def show(text: str, end: str = "\n") -> None:
    """A model's or a tool's text must not be able to send the terminal commands."""
    plain = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    print(plain, end=end, flush=True)


async def read_line(prompt: str) -> str | None:
    show(prompt, end="")
    line = await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
    return line.strip() if line else None


def show_message(message: Message, *, streamed: bool) -> None:
    if isinstance(message, ModelMessage):
        show(("" if streamed else message.text) + " [cut off]" * (message.stop == "cut_off"))
        for call in message.calls:
            show(f"  -> {call.name} {call.arguments:.200}")
    elif isinstance(message, ToolResult):
        show(f"  <- {message.text:.200}")
    elif message.note or not streamed:
        show(f"> {message.text}")


async def approve(h: Harness, leave: trio.CancelScope) -> None:
    while True:
        for question in h.questions():
            if (reply := await read_line(f"{question.prompt} [y/N] ")) is None:
                return leave.cancel()  # The question stays open for the next start.
            await h.answer(question.id, reply.lower() == "y")
        await trio.sleep(0.1)


async def talk(h: Harness, chat: Conversation[str]) -> None:
    stored = chat.read()
    for message in stored.messages:
        show_message(message, streamed=False)
    show(stored.partial.text if stored.partial else "", end="")
    async with trio.open_nursery() as nursery, aclosing(chat.watch(stored.cursor)) as items:
        nursery.start_soon(approve, h, nursery.cancel_scope)
        runs = len(await chat.submissions())
        while runs or (line := await read_line("> ")) is not None:
            if not runs:
                if not line:
                    continue
                await chat.submit(line)
            async for item in items:
                if isinstance(entry := item.entry, Delta):
                    show("" if entry.reasoning else entry.text, end="")
                elif isinstance(entry, Retracted):
                    show(" [retracted]")
                elif isinstance(entry, Message):
                    show_message(entry, streamed=True)
                elif isinstance(entry, Ended):
                    show(f"[{entry.message}]\n" if entry.reason else "", end="")
                    break
            runs = max(0, runs - 1)
        nursery.cancel_scope.cancel()
