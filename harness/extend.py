"""What the author of an extension may need beyond `harness` itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from harness.define.context import Caller, Context
from harness.define.definition import Definition
from harness.define.policies import Duration, seconds_of
from harness.define.redaction import REDACTED, URL_PASSWORD, looks_secret, redact
from harness.define.registry import Registry
from harness.define.schema import schema_of
from harness.define.tool import Work
from harness.define.values import Codec, codec_of, storable
from harness.rules.keys import escape
from harness.rules.recovery import Decision, Recovery
from harness.runtime.code.handles import current

__all__ = [
    "REDACTED",
    "URL_PASSWORD",
    "Caller",
    "Codec",
    "Decision",
    "Definition",
    "Duration",
    "Recovery",
    "Registry",
    "Work",
    "codec_of",
    "current_context",
    "escape",
    "looks_secret",
    "needs_extra",
    "redact",
    "schema_of",
    "seconds_of",
    "storable",
]


def current_context() -> Context | None:
    """The context of the phase, tool, hook or handler that is running, if any is."""
    return cast("Context | None", current.get())


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports: if one fails, say which extra installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: run `pip install 'durable-harness[{extra}]'`",
            name=error.name,
        ) from None
