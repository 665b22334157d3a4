"""Turns an exception from an author's code into an ending that can be stored.

An exception is the author's code too: it may be nested without end, or raise when it is printed.
"""

import traceback
from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from harness.define.errors import HarnessError, NoEffect
from harness.define.outcome import Code, Failed, Outcome
from harness.define.policies import Retry
from harness.define.redaction import redact
from harness.define.values import storable
from harness.rules.records import NULL, Ending

_MESSAGE_BYTES_MAX = 4096
_TRACEBACK_BYTES_MAX = 16_384
_LEAVES_DESCRIBED_MAX = 50
_CUT = "\n[... output cut here ...]\n"

_REMEDIES = {
    "asyncio": "this is asyncio code, and the harness runs on trio: use `harness.aio.open_harness`"
    ", or `--asyncio`",
    "trio": "this is trio code, and the harness runs on asyncio: use `harness.open_harness`"
    ", or `--trio`",
}
# What each library says when it is awaited under the other.
_WRONG_LIBRARY = {
    "no running event loop": "asyncio",
    "There is no current event loop": "asyncio",
    "received unrecognized yield message": "asyncio",
    "must be called from async context": "trio",
    "Task got bad yield": "trio",
}
WRONG_LOOP = "it needs the event loop that this journal ran on before"


def clip(text: str, bytes_max: int) -> str:
    """`text`, without its middle if it takes more bytes than this."""
    data = text.encode()
    if len(data) <= bytes_max:
        return text
    half = max(0, bytes_max - len(_CUT)) // 2
    head, tail = data[:half], data[len(data) - half :]
    return head.decode(errors="ignore") + _CUT + tail.decode(errors="ignore")


def failure(code: Code, message: str) -> Ending:
    """The ending of work that failed by itself."""
    return Ending("failed", NULL, code, storable(message))


def leaves(error: BaseException, *, chained: bool = False) -> Iterator[BaseException]:
    """An exception, or those inside a group. With `chained`, those that led to them as well."""
    stack, seen = [error], set()
    while stack:
        if id(each := stack.pop()) in seen:
            continue
        seen.add(id(each))
        if issubclass(type(each), BaseExceptionGroup):
            stack += reversed(vars(BaseExceptionGroup)["exceptions"].__get__(each))
        else:
            yield each
        for link in ("__cause__", "__context__") if chained else ():
            if (earlier := vars(BaseException)[link].__get__(each)) is not None:
                stack.append(earlier)


def describe(error: BaseException) -> str:
    """The type and text of an exception, and of those inside it."""
    text = _line(error)
    if issubclass(type(error), BaseExceptionGroup):
        text += ": " + "; ".join(map(_line, islice(leaves(error), _LEAVES_DESCRIBED_MAX)))
    return _fit(text, _MESSAGE_BYTES_MAX)


def _text(error: BaseException) -> str:
    try:
        return str.__str__(str(error))
    except BaseException:
        return "(it can't be printed)"


def _line(error: BaseException) -> str:
    text = _text(error)
    if (loop := _loop_named(error)) is not None:
        text += f" ({_REMEDIES[loop]})"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _loop_named(error: BaseException) -> str | None:
    text = _text(error) if issubclass(type(error), RuntimeError | TypeError) else ""
    return next((loop for sign, loop in _WRONG_LIBRARY.items() if sign in text), None)


def loop_needed(error: BaseException) -> str | None:
    """The event loop that code was written for, if it raised this for want of it."""
    return next(filter(None, map(_loop_named, leaves(error, chained=True))), None)


def why_wrong_loop(loop: str) -> str:
    """What such code is blocked with."""
    return f"{WRONG_LOOP}, since {_REMEDIES[loop]}"


def _fit(text: str, bytes_max: int) -> str:
    # The first cut is wider than the second, which drops any secret that it has cut in two.
    return clip(redact(clip(storable(text), 4 * bytes_max)), bytes_max)


def ending_of(error: BaseException, code: Code = "error") -> Ending:
    """The result of code that raised."""
    failed = [each.outcome for each in leaves(error, chained=True) if type(each) is Failed]
    first = next(leaves(error))
    # A failure that is only passed on keeps the name of what was first raised.
    name = (type(first) is Failed and first.exception) or type(first).__name__
    return Ending(
        "failed",
        NULL,
        code,
        describe(error),
        _fit(_traceback_of(error), _TRACEBACK_BYTES_MAX),
        storable(name),
        tuple(outcome.id for outcome in failed),
        any(outcome.in_doubt for outcome in failed),
    )


def _traceback_of(error: BaseException) -> str:
    try:
        frames = error.__traceback__
        while frames and frames.tb_next and _is_runtime(frames.tb_frame.f_globals.get("__name__")):
            frames = frames.tb_next
        return "".join(traceback.format_exception(type(error), error, frames))
    except BaseException:
        return ""


def _is_runtime(module: object) -> bool:
    return isinstance(module, str) and module.startswith("harness.runtime.")


def says_no_effect(error: BaseException, retry: Retry | None = None) -> bool:
    """Whether a body that raised this has said that nothing happened."""
    named = (NoEffect, retry.on) if retry else NoEffect
    return all(issubclass(type(each), named) for each in leaves(error))


def deserves_retry(error: BaseException, retry: Retry) -> bool:
    """Whether another attempt could help. After a child's failure or a misuse, none can."""
    if retry.on:
        return all(issubclass(type(each), retry.on) for each in leaves(error))
    classes = map(type, leaves(error))
    return all(issubclass(cls, NoEffect) or not issubclass(cls, HarnessError) for cls in classes)


def reworded(ending: Ending, outcome: Outcome[Any]) -> Ending:
    """The failure that a hook has made of an ending."""
    texts = {"message": storable(outcome.message), "traceback": storable(outcome.traceback)}
    return replace(ending, status="failed", value=NULL, code=outcome.code or "error", **texts)
