"""Finds what would let a test pass without having tested anything."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import get_args

from harness import HarnessError
from harness.define.outcome import Code
from harness.journal import Record
from harness.rules.doubt import RECONCILE_FAILED

Failures = Sequence[type[BaseException] | Code]

FROM_RESTARTS = frozenset({"abandoned", "interrupted"})
# Exceptions that mean a mistake in the code, even where a caller has handled the failure.
_MISTAKES = {
    "AttributeError",
    "BadValue",
    "DefinitionError",
    "HarnessError",
    "ImportError",
    "KeyConflict",
    "ModuleNotFoundError",
    "NameError",
    "TypeError",
    "UnboundLocalError",
}


def names_of(failures: Failures) -> frozenset[str]:
    """The codes, and the names of the exception classes and of their subclasses."""

    def names(each: object) -> Iterator[str]:
        if isinstance(each, type) and issubclass(each, BaseException):
            yield each.__name__
            for subclass in each.__subclasses__():
                yield from names(subclass)
        elif each in get_args(Code):
            yield str(each)
        else:
            raise HarnessError(
                f"`may_fail` takes exception classes and codes such as 'timeout', not {each!r}"
            )

    if isinstance(failures, str | type):
        raise HarnessError("`may_fail` takes a list: put brackets around it")
    return frozenset(name for each in failures for name in names(each))


def loop_remedy(text: str) -> str | None:
    """What to do, if this describes an exception from awaiting the other library's code."""
    for needed in ("asyncio", "trio"):
        if f"this is {needed} code, and the harness runs on" in text:
            return (
                f'Run this test on {needed}: pass `event_loop="{needed}"` to `every_crash` or '
                f"`run_virtual`, or set `harness_event_loop` to {needed} in pytest's settings."
            )
    return None


def check_loop(records: Iterable[Record]) -> None:
    """Raise if some code failed because it was written for the other event loop."""
    __tracebackhide__ = True
    for record in records:
        if remedy := loop_remedy(_message(record)):
            raise HarnessError(f"{_failure(record)}\n{remedy}")


def check_unblocked(records: Iterable[Record], cause: str) -> None:
    """Raise if the code that is installed can't go on with some work."""
    __tracebackhide__ = True
    if lines := [f"  {record.id}: {record.blocked}" for record in records if record.blocked]:
        raise AssertionError("\n".join([f"the {cause} leaves work blocked:", *lines]))


def mistakes(records: Iterable[Record], allowed: Collection[str]) -> list[Record]:
    """The work, at any depth, that a misuse of the API or a slip in the code has failed."""
    return [r for r in records if _causes(r) & _MISTAKES and _causes(r).isdisjoint(allowed)]


def broken_cleanup(records: Iterable[Record], allowed: Collection[str]) -> AssertionError | None:
    """The error for such a mistake in an abort handler or a `reconcile`, which fails no work."""
    for record in records:
        looked = _message(record).partition(f"{RECONCILE_FAILED} ")[2][:-1]
        problems = {
            "abort handler": record.cleanup_error or "",
            "`reconcile`": record.doubt.problem if record.doubt else looked,
        }
        for code, problem in problems.items():
            if (name := _exception(problem)) in _MISTAKES and name not in allowed:
                return AssertionError(
                    f"the {code} of `{record.name}` ({record.id}) failed: {problem}\n"
                    f"If it is meant to fail so, pass `may_fail=[{name}]` to `every_crash`."
                )
    return None


def in_failed_roots(records: Collection[Record], allowed: Collection[str] = ()) -> list[Record]:
    """The roots that failed and the failures below them, unless one of those is allowed."""
    failures = [record for record in records if _causes(record)]
    roots = {record.id for record in failures if record.parent is None}
    roots -= {_root(record) for record in failures if not _causes(record).isdisjoint(allowed)}
    return [record for record in failures if _root(record) in roots]


def unexpected(record: Record) -> AssertionError:
    """The error for a failure that the test let pass."""
    assert record.ending is not None
    causes = _causes(record)
    name = next(iter(causes - {"error"}), "error")
    name = name if "error" in causes else repr(name)
    hint = (
        " If the code waits for a real server or process, virtual time may have outrun it: "
        "pass `real_time=True`."
    )
    return AssertionError(
        f"{_failure(record)}\nThe test passed all the same, so it may prove nothing. If it is "
        f"meant to fail so, pass `may_fail=[{name}]` to `every_crash`."
        + (hint if "time" in name.lower() else "")
        + f"\n\n{record.ending.traceback}".rstrip()
    )


def _message(record: Record) -> str:
    return record.ending.message if record.ending else record.cleanup_error or ""


def _causes(record: Record) -> set[str]:
    """The code with which work failed, and the name of the exception."""
    if record.abort_reason == "timeout":
        return {"timeout"}
    if record.ending is None or (code := record.ending.code) in (None, "aborted"):
        return set()
    return {"error", _exception(_message(record))} if code == "error" else {str(code)}


def _exception(message: str) -> str:
    return message.partition(" ")[0].partition(":")[0]


def _root(record: Record) -> str:
    return record.id.partition("/")[0]


def _failure(record: Record) -> str:
    return f"`{record.name}` ({record.id}) failed: {_message(record)}"
