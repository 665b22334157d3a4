"""What the programs raise."""


class Flaky(Exception):
    """Says that nothing has happened, so even an unsafe tool may be tried again."""


class Boom(Exception):
    pass


class Unprintable(Exception):
    def __str__(self):
        raise self


class NotText(Exception):
    def __str__(self):
        return 7


class BadNotes(Exception):
    @property
    def __notes__(self):
        raise Boom


def nested_groups():
    error = Boom()
    for _ in range(1100):
        error = ExceptionGroup("deep", [error])
    return error


def long_chain():
    error = Boom()
    for _ in range(1100):
        cause, error = error, Boom()
        error.__cause__ = cause
    return error


def own_cause():
    error = Boom()
    error.__cause__ = error
    return error


# Each makes an exception that is hard to describe or to store.
ODD = (
    Unprintable,
    NotText,
    BadNotes,
    nested_groups,
    long_chain,
    own_cause,
    lambda: Boom("\0\ud800" * 5000),
    lambda: SyntaxError("bad", (7, "line", "column", b"text")),
)
