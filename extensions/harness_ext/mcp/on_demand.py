"""Two tools that stand for all of a server's: one finds them, and one calls them."""

import functools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from harness import Call, Context, Handle, Tool
from harness_ext.mcp.names import fitted
from harness_ext.mcp.remote import ByName, RemoteTool
from harness_ext.mcp.results import Shown

_NAME_WEIGHT = 3


def on_demand(server: str, tools_of: Callable[[Context], dict[str, RemoteTool]]) -> list[Any]:
    """The pair. The second reaches only what `tools_of` gives, and not all that is installed."""
    search_name, call_name = fitted(f"{server}_search_tools"), fitted(f"{server}_call_tool")

    async def search(
        ctx: Context, query: str, limit: Annotated[int, msgspec.Meta(ge=1, le=50)] = 5
    ) -> list[dict[str, Any]]:
        found = _rank([*tools_of(ctx).values()], query)[:limit]
        return [{"name": t.name, "description": t.description, "schema": t.schema} for t in found]

    async def call(ctx: Context, name: str, arguments: dict[str, Any] = {}) -> Shown:  # noqa: B006
        # A rerun waits for the call that it made, even while that tool is away.
        if name not in tools_of(ctx) and await ctx.child("call") is None:
            raise LookupError(f"{server} has no tool {name!r}: find its name with {search_name}")
        handle: Handle[Any] = ctx.start(Call(name, arguments, by_model=True), key="call")
        value = await handle.result()
        with suppress(msgspec.ValidationError):
            if value != []:
                return msgspec.convert(value, Shown)  # type: ignore[no-any-return]
        return msgspec.json.encode(value).decode()

    finds = f"Find tools of {server} by keywords, best first. Run one with {call_name}."
    calls = f"Run a tool that {search_name} found, with arguments that fit its schema."
    return [
        Tool(search, name=search_name, description=finds, replay="safe", read_only=True),
        ByName(call, name=call_name, description=calls, replay="safe"),
    ]


@functools.lru_cache(maxsize=16_384)
def _words(text: str) -> frozenset[str]:
    """Words, apart from their case and their commonest endings."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()
    return frozenset(
        re.sub(r"(?<=\w{3})(ing|ed|es|e|s)$", "", word) for word in re.findall(r"[^\W_]+", spaced)
    )


def _rank(tools: list[RemoteTool], query: str) -> list[RemoteTool]:
    """The tools that share words with the query. Rare words and short names count for more."""
    wanted = _words.__wrapped__(query)
    if not wanted:
        return tools
    scores = dict.fromkeys(tools, 0.0)
    texts = [
        (t, _words(t.name), _words(" ".join([t.description, *t.schema.get("properties", ())])))
        for t in tools
    ]
    for word in sorted(wanted):
        hits = [(tool, word in name) for tool, name, text in texts if word in name or word in text]
        for tool, in_name in hits:
            scores[tool] += math.log(1 + len(tools) / len(hits)) * (_NAME_WEIGHT if in_name else 1)
    return sorted((t for t in tools if scores[t]), key=lambda t: (-scores[t], len(t.name)))
