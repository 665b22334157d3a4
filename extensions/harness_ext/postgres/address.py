"""What a `postgresql://` URL says. No message from here repeats a password."""

import itertools
import re
from urllib.parse import quote, unquote

import attrs
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from harness import JournalError

NAME_CHARS_MAX = 256
PARTITIONS_MAX = 256
DEFAULT_JOURNAL = "default"
# Without these, a connection to a machine that has vanished would wait for hours.
_DEFAULTS = {
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
    "fallback_application_name": "harness",
}


@attrs.frozen
class Server:
    """A database, and how this process uses it. `name` is its URL with no secret."""

    conninfo: str = attrs.field(repr=False)
    name: str
    connections: int
    lease_seconds: float
    patience_seconds: float
    url: str = attrs.field(repr=False, eq=False)
    """Its URL, with any secret, and without the options that name a place in it."""

    def url_of(self, journal: str) -> str:
        """The URL of one of its journals."""
        return f"{self.url}&journal={quote(journal, safe='')}"

    def name_of(self, journal: str) -> str:
        """What messages call one of its journals."""
        return f"{self.name}?journal={quote(journal, safe='/:@')}"


@attrs.frozen
class Place:
    """A journal, with the count of its partitions and the number of one, if its URL gives those."""

    named: str | None
    count: int | None = None
    number: int | None = None

    @property
    def journal(self) -> str:
        """Its name."""
        return self.named or DEFAULT_JOURNAL

    def check_count(self, name: str, stored: int) -> None:
        """Refuse a URL that disagrees with the journal."""
        if self.count not in (None, stored) or (self.number or 0) >= stored:
            raise JournalError(
                f"{name} has {stored} partition{'s' * (stored > 1)}, which its URL disagrees with: "
                f"write `partitions={stored}`, or raise the count with `harness repartition`"
            )


def parse(url: str) -> tuple[Server, Place]:
    """The database that a URL names, and the place in it."""
    base, _, query = url.partition("?")
    try:
        # libpq would take the rest of a password with a bare @ or / for a host, and print it.
        if not re.fullmatch(r"postgres(ql)?://([^@/]*@)?[^@]*", base) or "\0" in unquote(url):
            raise ValueError
        pairs = [pair.split("=", 1) for pair in query.split("&") if pair]
        options = {key: unquote(value, errors="strict") for key, value in pairs}
        journal = options.pop("journal", None)
        count = _whole_number(options, "partitions", 1, PARTITIONS_MAX)
        number = _whole_number(options, "partition", 0, PARTITIONS_MAX - 1)
        connections = int(_number(options, "connections", 8, least=2))
        lease = _number(options, "lease", 5, least=0.5)
        patience = _number(options, "patience", 60, least=0)
        given = conninfo_to_dict(base, **options)
        if not re.fullmatch(r"[0-9,]*", str(given.get("port", ""))):
            raise ValueError  # It may be a password, with the @HOST left out.
        conninfo = make_conninfo("", **{**_DEFAULTS, **given, "client_encoding": "utf8"})
    except (ValueError, TypeError, psycopg.Error):
        raise JournalError(
            "that isn't a valid PostgreSQL URL: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
            "?journal=NAME, check the names of any other options, and percent-encode any of "
            "@ / ? & % or a space inside a part"
        ) from None
    if journal is not None and not 0 < len(journal) <= NAME_CHARS_MAX:
        raise JournalError(f"`journal=` needs a name of 1 to {NAME_CHARS_MAX} characters")
    user, host, port, database = (
        quote(str(given.get(part, "")), safe=",") for part in ("user", "host", "port", "dbname")
    )
    places = itertools.zip_longest(host.split(","), port.split(","), fillvalue=port)
    hosts = ",".join(f"{each}{number and ':' + number}" for each, number in places)
    name = f"postgresql://{user and user + '@'}{hosts}/{database}"
    kept = [pair for pair in pairs if pair[0] not in ("journal", "partitions", "partition")]
    url = f"{base}?{'&'.join(map('='.join, kept))}"
    return Server(conninfo, name, connections, lease, patience, url), Place(journal, count, number)


def _whole_number(options: dict[str, str], key: str, least: int, most: int) -> int | None:
    if (text := options.pop(key, None)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,3}", text) or not least <= int(text) <= most:
        raise JournalError(f"`{key}=` in the URL must be a whole number from {least} to {most}")
    return int(text)


def _number(options: dict[str, str], key: str, default: float, *, least: float) -> float:
    text = options.pop(key, str(default))
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or float(text) < least:
        raise JournalError(f"`{key}=` in the URL must be a number from {least} to 999999")
    return float(text)
