"""Other ways to put a request, for a server that has refused one.

No list could say what each compatible server takes, but its refusal does. A refused request isn't
billed, so the adapter sends the next at once, and remembers what worked.
"""

import enum
import re
from collections.abc import Iterator, Mapping

import attrs

from harness.agent import Request
from harness_ext._models.failures import Failure, any_of

LEFT_OUT_AT_REFUSALS = 2
_OUTPUT_TOKENS_MIN = 512
# With less room than this for a reply, or than an eighth of a small window, it is time to compact.
_ROOM_TOKENS_MIN = 4096


class Quirk(enum.Enum):
    """Each value finds the refusals that call for it."""

    OTHER_LIMIT_NAME = any_of(
        r"(unsupported|unrecognized|unknown|extra).{0,80}max_(completion_)?tokens",
        r"max_(completion_)?tokens.{0,60}(not supported|unsupported|not permitted|not allowed)",
    )
    NO_EXTRAS = any_of(r"stream_options|include_usage|[`'\"]include[`'\"]|encrypted content is not")
    UNFORCED = any_of(r"tool.?choice|forc\w+ (tool|function)|function.?calling.?(mode|config)")
    SHORT_IDS = any_of(r"tool.?(call|use).{0,3}ids?\b.{0,80}(must|should|unique|too long|invalid)")
    STAND_IN_SIGNATURES = any_of(r"missing a.{1,2}thought.?signature")
    STAND_IN_REASONING = any_of(
        r"missing.{0,10}reasoning_content|reasoning_content.{0,60}(missing|must be passed)"
    )
    NO_REASONING = any_of(r"signature|encrypted.content|reasoning|thinking|extra_content")
    NO_EMPTY_CONTENT = any_of(r"non-empty|(not be|is) (empty|blank)")
    NO_SYSTEM_ROLE = any_of(
        r"system.{0,20}(not supported|unsupported)|developer instruction is not"
    )
    NO_USER_AFTER_TOOL = any_of(r"role 'user' after role 'tool'|roles must alternate")
    NO_UNREADABLE_PICTURES = any_of(r"image")


@attrs.frozen
class Plan:
    """How requests are put. `tools` counts the refusals of each tool's definition.

    `tokens_max` is the most that the server ever takes, and `room` what one request leaves.
    """

    quirks: frozenset[Quirk] = frozenset()
    tools: Mapping[str, int] = attrs.field(factory=dict)
    tokens_max: int | None = None
    room: int | None = None

    def lasting(self) -> "Plan":
        """Without what was only true of one request. Plans are shared by all conversations."""
        return attrs.evolve(self, quirks=self.quirks - {Quirk.NO_REASONING}, room=None)


_LIMIT = any_of(r"max.?(new.?|output.?|completion.?)?tokens|maximum tokens|output.?tokens")
_TOO_HIGH = any_of(r"too (large|high|big)|less than|at most|range|exceed|maximum|[<>≤]|between")
_WINDOW = any_of(
    r"context (?:length|window|size) (?:is |of )(?:only )?(\d+)",
    r"\bLimit:? (\d+), Requested",
    r"\+ \d+ > (\d+)",
    r"`max_new_tokens` must be <= (\d+)",
    r"max_model_len\D{0,24}(\d+)",
)
_INPUT = any_of(
    r"(\d+) (?:in the messages|in your prompt|of text input|input tokens|`inputs` tokens)",
    r"(\d+) tokens from the input",
    r"(\d+) \+ \d+ >",
)
_ABOUT_TOOLS = any_of(r"schema|\btools[.\[]|function_?declarations|grammar|tool.{0,20}parameters")
_TOOL_INDEX = (re.compile(r"function_?declarations\[(\d+)", re.I), re.compile(r"\btools[.\[](\d+)"))


def other_plans(plan: Plan, failure: Failure, sent: Request) -> Iterator[Plan]:
    """What might get past this refusal, the likeliest first."""
    yield from _lower_limits(plan, failure.message, sent.output_tokens_max)
    yield from _plainer_tools(plan, failure.words, sent)
    for quirk in Quirk:
        if quirk not in plan.quirks and quirk.value.search(failure.words):
            yield attrs.evolve(plan, quirks=plan.quirks | {quirk})


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    return int(found[found.lastindex or 0][:12]) if found else None


def _lower_limits(plan: Plan, message: str, sent: int | None) -> Iterator[Plan]:
    if sent is None or "budget_tokens" in message:
        return
    message = re.sub(r"(?<=\d),(?=\d{3}\b)", "", message)
    about_limit = _LIMIT.search(message)
    if window := _number(_WINDOW, message):
        taken = _number(_INPUT, message)
        if taken is None and (both := _number(any_of(r"Requested:? (\d+)"), message)):
            taken = both - sent if both > sent else both
        if taken is not None or about_limit:
            # Halved at least, since vLLM stops counting the input once it is too much.
            room = min(sent // 2, window // 2, window - (taken or 0))
            if room >= max(1, min(window // 8, _ROOM_TOKENS_MIN)):
                yield attrs.evolve(plan, tokens_max=window // 2, room=room)
    elif about_limit and _TOO_HIGH.search(message):
        stated = [int(n) - ("exclusive" in message) for n in re.findall(r"\b\d{3,7}\b", message)]
        fitting = [n for n in stated if _OUTPUT_TOKENS_MIN <= n < sent - 1]
        if (limit := max(fitting, default=sent // 2)) >= _OUTPUT_TOKENS_MIN:
            yield attrs.evolve(plan, tokens_max=limit)


def _plainer_tools(plan: Plan, words: str, sent: Request) -> Iterator[Plan]:
    if not _ABOUT_TOOLS.search(words):
        return
    names = [tool.name for tool in sent.tools]
    numbers = next(filter(None, (pattern.findall(words) for pattern in _TOOL_INDEX)), [])
    quoted = re.findall(r"(?:function|tool):? [`'\"]?([\w-]+)", words, re.IGNORECASE)
    blamed = [name for index, name in enumerate(names) if str(index) in numbers or name in quoted]
    yield attrs.evolve(plan, tools={**dict.fromkeys(blamed or names, 1), **plan.tools})
    # Only a tool that the server points at is ever left out.
    yield attrs.evolve(plan, tools={**plan.tools, **dict.fromkeys(blamed, LEFT_OUT_AT_REFUSALS)})
