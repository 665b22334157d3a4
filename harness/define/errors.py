"""The exceptions that Harness raises. `Failed` is beside the `Outcome` that it carries."""


class HarnessError(Exception):
    """The base of every error that Harness raises, and the error for a misuse of its API."""


class DefinitionError(HarnessError):
    """A task, tool or hook is written in a way that can't be stored or replayed."""


class BadValue(HarnessError):
    """A value doesn't fit its declared type, can't be stored exactly, or is past a bound."""


class KeyConflict(HarnessError):
    """An id or key that already names some work was used for other work."""


class JournalError(HarnessError):
    """The journal can't be opened, read or written."""


class JournalBusy(HarnessError):
    """Another runner has the journal open."""


class Blocked(HarnessError):
    """Raised by a `before_tool` hook to stop a call, which then fails with code `blocked`."""


class NoEffect(HarnessError):
    """Raised by a tool's body, or by its `reconcile`, to say that nothing has happened.

    An unsafe call that ends with any other exception is in doubt.
    """
