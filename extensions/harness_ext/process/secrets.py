"""Keeps secrets out of a child's environment, and out of what it prints."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping

from harness import BadValue
from harness.extend import REDACTED, URL_PASSWORD, looks_secret

# Blanking every "1" or "on" would destroy the output, and hide nothing.
_SECRET_CHARS_MIN = 4


def child_environment(
    env: Mapping[str, str] | None = None, grant: Collection[str] = ()
) -> tuple[dict[str, str], "Redactor"]:
    """The environment for a child, and a `Redactor` of the secrets in it.

    The child gets the host's variables that don't look secret, those named in `grant`, and `env`.
    """
    if isinstance(grant, str):
        raise BadValue(f"`grant` takes a list of names: write [{grant!r}]")
    given = dict(env or {})
    for name in grant:
        if name not in given and name not in os.environ:
            raise BadValue(f"{name} is granted to a child process, but isn't set: export it first")
    passed = {k: v for k, v in os.environ.items() if k in grant or not looks_secret(k, v)} | given
    return passed, Redactor(v for k, v in passed.items() if k in grant or looks_secret(k, v))


def _in_json(secret: str) -> set[str]:
    """How the JSON encoders of Python, JavaScript, PHP, Go, Java and .NET spell some text."""
    spellings = set()
    for only_ascii in (True, False):
        usual = json.dumps(secret, ensure_ascii=only_ascii)[1:-1]
        spellings |= {usual, usual.replace("/", "\\/")}
        for escaped in ("<>&", "<>&='", "<>&'+`"):
            lower = usual.translate({ord(each): f"\\u{ord(each):04x}" for each in escaped})
            upper = re.sub(r"(?<=\\u)[0-9a-f]{4}", lambda digits: digits[0].upper(), lower)
            spellings |= {lower, upper, upper.replace('\\"', "\\u0022")}
    return spellings


class Redactor:
    """Puts `[REDACTED]` in place of secrets, whether they are written plainly or inside JSON."""

    def __init__(self, secrets: Iterable[str]) -> None:
        plain = {part for each in secrets for part in (each.strip(), *URL_PASSWORD.findall(each))}
        plain = {each for each in plain if len(each) >= _SECRET_CHARS_MIN}
        quoted = {spelling for each in plain for spelling in _in_json(each)}
        self._secrets = sorted(plain | quoted, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, self._secrets)))
        self._held = ""

    def redact(self, text: str) -> str:
        """A whole text, without the secrets."""
        return self._pattern.sub(REDACTED, text) if self._secrets else text

    def feed(self, chunk: str, *, final: bool = False) -> str:
        """The next part of one stream. An end that may begin a secret waits for the next chunk.

        Use a `copy.copy` of the redactor for each further stream.
        """
        if not self._secrets:
            return chunk
        text, done, parts = self._held + chunk, 0, []
        undecided = len(text) if final else self._undecided(text, 0)
        for match in self._pattern.finditer(text):
            if match.start() >= undecided:
                break
            parts += [text[done : match.start()], REDACTED]
            done = match.end()
            if done > undecided:
                undecided = self._undecided(text, done)
        self._held = text[undecided:]
        return "".join(parts) + text[done:undecided]

    def _undecided(self, text: str, start: int) -> int:
        """Where the longest end of `text` begins that more text could make into a secret."""
        for index in range(max(start, len(text) - len(self._secrets[0]) + 1), len(text)):
            end = text[index:]
            if any(secret.startswith(end) and secret != end for secret in self._secrets):
                return index
        return len(text)
