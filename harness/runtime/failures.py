"""Turns an exception from an author's code into text that can be stored."""

import traceback
from collections.abc import Iterator

from harness.define.errors import HarnessError
from harness.define.outcome import Code
from harness.define.policies import Retry
from harness.define.values import storable
from harness.rules.records import Ending
from harness.rules.transitions import failure
from harness.runtime.output import clip

_MESSAGE_BYTES_MAX = 4096
_TRACEBACK_BYTES_MAX = 16_384

_USE_ASYNCIO = "this is asyncio code, and the harness runs on trio: use `harness.aio.open_harness`"
_USE_TRIO = "this is trio code, and the harness runs on asyncio: use `harness.open_harness`"
# What each library says when it is awaited under the other.
_WRONG_LIBRARY = {
    "no running event loop": _USE_ASYNCIO,
    "There is no current event loop": _USE_ASYNCIO,
    "received unrecognized yield message": _USE_ASYNCIO,
    "must be called from async context": _USE_TRIO,
    "Task got bad yield": _USE_TRIO,
}


def leaves(error: BaseException) -> Iterator[BaseException]:
    """An exception, or those inside a group."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from leaves(each)
    else:
        yield error


def describe(error: BaseException) -> str:
    """The type and text of an exception, and of those inside it."""
    try:
        text = str(error)
    except Exception:
        text = "(it can't be printed)"
    if isinstance(error, BaseExceptionGroup):
        text += ": " + "; ".join(map(describe, error.exceptions))
    elif isinstance(error, RuntimeError | TypeError):
        text += "".join(f" ({remedy})" for sign, remedy in _WRONG_LIBRARY.items() if sign in text)
    name = type(error).__name__
    return clip(storable(f"{name}: {text}" if text else name), _MESSAGE_BYTES_MAX)


def ending_of(error: BaseException, code: Code = "error") -> Ending:
    """The result of code that raised."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    text = storable("".join(traceback.format_exception(type(error), error, frames)))
    return failure(code, describe(error), clip(text, _TRACEBACK_BYTES_MAX))


def deserves_retry(error: BaseException, retry: Retry) -> bool:
    """Whether another attempt could help. After a child's failure or a misuse, none can."""
    if retry.on:
        return all(isinstance(each, retry.on) for each in leaves(error))
    return not any(isinstance(each, HarnessError) for each in leaves(error))
