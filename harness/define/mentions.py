"""What can be told of an author's code by reading it, and the coroutine functions that it names."""

import dis
import inspect
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from msgspec import Struct


class Lookups(Struct, frozen=True):
    """What some code can pass to `ctx.child`."""

    keys: frozenset[str | int] = frozenset()
    any_name: bool = False
    any_position: bool = False


ANY_LOOKUP = Lookups(any_name=True, any_position=True)


def may_receive(functions: Iterable[Callable[..., Any]]) -> bool:
    """Whether some code mentions `ctx.receive` or `ctx.first`."""
    codes = _codes_of(functions)
    return codes is None or any({"receive", "first"} & {*code.co_names} for code in codes)


def lookups_of(functions: Iterable[Callable[..., Any]]) -> Lookups:
    """The keys that some code may look up. One that is computed may be any."""
    if (codes := _codes_of(functions)) is None:
        return ANY_LOOKUP
    keys, any_name = set(), False
    for code in codes:
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for load, argument, after in zip(steps, steps[1:], steps[2:], strict=False):
            if load.argval != "child" or not _loads_method(load):
                continue
            constant = argument.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            if constant and "CALL" in after.opname:
                keys.add(argument.argval)
            elif constant and isinstance(argument.argval, str):  # As an f-string begins.
                any_name = True
            else:
                return ANY_LOOKUP
    return Lookups(frozenset(keys), any_name)


def _loads_method(step: dis.Instruction) -> bool:
    # Python 3.12 made the one a form of the other.
    return step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "self" in step.argrepr)


def _codes_of(functions: Iterable[Callable[..., Any]]) -> list[CodeType] | None:
    """None if there is no telling."""
    found, seen, result = list(functions), set(), []
    for each in found:
        fn = inspect.unwrap(getattr(each, "__func__", each))
        if not isinstance(fn, FunctionType):
            return None
        if fn not in seen:
            seen.add(fn)
            codes = [fn.__code__]
            for code in codes:
                codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
            result += codes
            names = {name for code in codes for name in code.co_names}
            named = [*map(fn.__globals__.get, names), *map(_content, fn.__closure__ or ())]
            found += (value for value in named if inspect.iscoroutinefunction(value))
    return result


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
