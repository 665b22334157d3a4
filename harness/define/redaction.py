"""Takes secrets out of the text of an error, before it is stored or shown to a model."""

import os
import re

REDACTED = "[REDACTED]"
_SECRET_CHARS_MIN = 8  # Blanking every "1" or "true" would ruin the text, and hide nothing.
_SECRET_NAME = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|WEBHOOK|CONNECTION_?STRING|_PWD$"
    r"|(KEY|TOKEN|COOKIE)S?(?![A-Z])"
    r"|(?<![A-Z])(O?AUTH|AUTHORIZATION|CREDS|DSN|JWT|PASS|PAT)(?![A-Z])"
)
# Git refuses to run if GIT_CONFIG_COUNT promises a key that is missing.
_HARMLESS_NAME = re.compile(r"GIT_CONFIG_KEY_\d+|\w*MAX_\w*TOKENS")
URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
# In each, the first group is the secret.
_SHAPES = (
    URL_PASSWORD,
    re.compile(r"\b(?:Bearer|Basic) +((?=[A-Za-z]*[^A-Za-z\s]|.\w*[A-Z])[\w.~+/=-]{12,})"),
    re.compile(
        r"(?:api[_-]?key|access[_-]?key|secret[_-]?key|secret|passw(?:or)?d|token|signature"
        r"|[?&](?:key|sig))(?:=['\"]?|['\"] ?: ?b?['\"])([^\s'\"&,;()]{4,})(?![^\s'\"&,;()]*\()",
        re.IGNORECASE,
    ),
    re.compile(
        r"\b((?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|whsec_|hf_|gsk_"
        r"|xai-|AIza)[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]*)"
    ),
    re.compile(r"PRIVATE KEY-----\s*([A-Za-z0-9+/=\s\\]{20,})"),
)


def looks_secret(name: str, value: str = "") -> bool:
    """Whether a variable is named like a secret, or holds a private key or a URL's password."""
    named = _SECRET_NAME.search(name.upper()) and not _HARMLESS_NAME.fullmatch(name)
    return bool(named or URL_PASSWORD.search(value) or "PRIVATE KEY-----" in value)


def redact(text: str) -> str:
    """`text` without the secrets of the environment, passwords, and what is shaped like a key."""
    for shape in _SHAPES:
        text = shape.sub(_blank, text)
    known = [
        value
        for name, value in os.environ.items()
        if len(value) >= _SECRET_CHARS_MIN and value in text and looks_secret(name, value)
    ]
    for value in sorted(known, key=len, reverse=True):
        text = text.replace(value, REDACTED)
    return text


def _blank(found: re.Match[str]) -> str:
    return (
        found.string[found.start() : found.start(1)]
        + REDACTED
        + found.string[found.end(1) : found.end()]
    )
