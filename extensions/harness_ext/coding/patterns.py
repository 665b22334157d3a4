"""The patterns of a `.gitignore`, matched as Git does and in linear time, and globs."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import re2

from harness_ext.coding.root import Refused

_TOKEN = re.compile(r"(?:^|(?<=/))\*\*(?:/|$)|\\.|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^]])*\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:[^/]+/)*", "**": ".*[^/]", "*": "[^/]*", "?": "[^/]"}
_TRAILING_SPACES = re.compile(r"(?<![\\ ]) +$")
_BRACES = re.compile(r"\\.|\[[^]]*\]|\{((?:\\.|\[[^]]*\]|[^{}\\[])*)\}", re.DOTALL)
_CHOICE = re.compile(r",((?:\\.|\[[^]]*\]|[^,\\[])*)", re.DOTALL)
_EXPANSIONS_MAX = 1000


class Patterns:
    """Lines that are not valid patterns match nothing, and leave the others be."""

    def __init__(self, lines: Iterable[str]) -> None:
        options = re2.Options()
        options.log_errors, options.dot_nl = False, True
        self._set = re2.Set.FullMatchSet(options)
        self._verdicts: list[bool] = []
        for line in (_TRAILING_SPACES.sub("", line) for line in lines if line[:1] != "#"):
            with suppress(re2.error, ValueError):
                self._set.Add(_expression(line.removeprefix("!")))
                self._verdicts.append(line[0] != "!")
        self._set.Compile()

    def verdict(self, path: str) -> bool | None:
        """What the last pattern that fits says of a relative path. A folder's ends in a slash."""
        found = self._set.Match(path)
        return self._verdicts[max(found)] if found else None

    def cover(self, path: str) -> bool:
        """Whether the patterns name a file, or a folder above it."""
        folders = (path[: slash.end()] for slash in re.finditer("/", path))
        return any(map(self.verdict, (path, *folders)))


def glob_test(glob: str) -> Callable[..., bool]:
    """Whether any of a file's paths fits a `.gitignore` line that can have `{a,b}` in it."""
    excludes, glob = glob.startswith("!"), glob.removeprefix("!")
    # Folders such as `[id]` and `{{name}}` are common, so the glob also counts as it is spelled.
    choices = [*_expanded(glob), re.sub(r"\\?([][{}])", r"\\\1", glob)]
    try:
        patterns = Patterns(re.sub(r"^(?=[#!])", r"\\", re.sub(r"^\./", "/", c)) for c in choices)
    except re2.error:
        raise Refused("`glob` has too many choices: use fewer braces") from None
    return lambda *paths: any(map(patterns.cover, paths)) != excludes


def _expanded(glob: str) -> set[str]:
    done, left = set(), [glob]
    for _ in range(_EXPANSIONS_MAX):
        text = left.pop()
        if inner := next((m for m in _BRACES.finditer(text) if m[1] is not None), None):
            choices = _CHOICE.findall(f",{inner[1]}")
            left += [text[: inner.start()] + each + text[inner.end() :] for each in choices]
        elif {"{", "[", "\\"} & {*_TOKEN.findall(text)}:
            raise Refused("`glob` has an open brace or bracket: close it, or put \\ before it")
        else:
            done.add(text)
        if not left:
            return done
    raise Refused("`glob` has too many choices: use fewer braces")


def _expression(pattern: str) -> str:
    name = pattern.removesuffix("/")
    parts = [] if "/" in name else [_WILDCARDS["**/"]]
    tokens = _TOKEN.findall(name.removeprefix("/"))
    if not tokens or "[" in tokens or "\\" in tokens:
        raise ValueError("it is empty, or has an open bracket or escape")
    for token in tokens:
        if token.startswith("["):
            parts.append("[^/" + token[2:] if token[1] in "!^" and token[2] != "]" else token)
        else:
            parts.append(_WILDCARDS.get(token) or re2.escape(token[-1]))
    if tokens[-1] == "*":
        parts[-1] = "[^/]+" if len(tokens) == 1 or tokens[-2].endswith("/") else parts[-1]
    return "".join(parts) + ("/" if pattern.endswith("/") else "/?")
