import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import BadValue
from harness_ext.process import Redactor, child_environment, looks_secret

SECRET = """ANTHROPIC_API_KEY AWS_SECRET_ACCESS_KEY GH_TOKEN PGPASSWORD MYSQL_PWD SENTRY_DSN DB_PASS
npm_config__authToken GITHUB_PAT SSH_AUTH_SOCK SLACK_WEBHOOK_URL APIKEY API_KEY_2"""
ORDINARY = """PATH PWD OLDPWD HOME GIT_AUTHOR_NAME TOKENIZERS_PARALLELISM KEYBOARD GIT_CONFIG_KEY_0
MAX_OUTPUT_TOKENS PYTHONPATH XAUTHORITY"""


def test_secret_names_are_told_from_ordinary_ones():
    assert [name for name in SECRET.split() if not looks_secret(name)] == []
    assert [name for name in ORDINARY.split() if looks_secret(name, "http://host:80/a@b")] == []


def test_a_url_with_a_password_is_withheld_unless_granted_and_then_redacted(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://app:hunter22@db/app")
    assert "DATABASE_URL" not in child_environment()[0]
    env, redactor = child_environment(grant=["DATABASE_URL"])
    assert redactor.redact(env["DATABASE_URL"]) == "[REDACTED]"
    assert redactor.redact("bad password hunter22") == "bad password [REDACTED]"


def test_granting_what_is_not_set_is_an_error():
    with pytest.raises(BadValue, match=r"NO_SUCH_TOKEN .* isn't set"):
        child_environment(grant=["NO_SUCH_TOKEN"])
    with pytest.raises(BadValue, match="list of names"):
        child_environment(grant="PATH")


def test_a_secret_is_found_inside_json():
    secret = 'pä"ss\\word'
    assert json.loads(Redactor([secret]).redact(json.dumps([secret]))) == ["[REDACTED]"]


def test_only_what_may_begin_a_secret_is_held_back():
    redactor = Redactor(["sk-12345"])
    assert redactor.feed("ready\n") == "ready\n"
    assert redactor.feed("use sk-1") == "use "
    assert redactor.feed("9") == "sk-19"


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.lists(st.text("ab", min_size=4, max_size=7), max_size=3),
    st.lists(st.text("abc", max_size=9), max_size=8),
)
def test_chunk_boundaries_make_no_difference(secrets, chunks):
    redactor = Redactor(secrets)
    streamed = "".join(map(redactor.feed, chunks)) + redactor.feed("", final=True)
    assert streamed == redactor.redact("".join(chunks))
    assert not any(secret in streamed for secret in secrets)


@pytest.mark.parametrize("spelled", [r"a\/b+c&d=é", r"a/b+c\u0026d=é", r"a/b\u002Bc\u0026d=\u00E9"])
def test_a_secret_is_redacted_as_other_languages_spell_it_in_json(spelled):
    assert Redactor(["a/b+c&d=é"]).redact(f'"{spelled}"') == '"[REDACTED]"'
