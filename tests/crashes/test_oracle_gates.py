"""The oracle's reading of limits, on ledgers that are written out."""

import pytest

from tests.crashes.history import History, Stored
from tests.crashes.ledger import Broken, Note
from tests.crashes.oracle_gates import no_limit_is_exceeded, no_rate_is_exceeded
from tests.crashes.programs import Kind, Node, Op, Phase


def node(label, option, *children, do="call", form="tool", host="x"):
    ops = [Op(do, [child]) for child in children]
    return Node(label, Kind(form, options=(option,)), [Phase(ops)], host=host)


def history(roots, story, step_ms=0):
    """In the story, "a" is the beginning of a's code, and "/a" its end."""
    notes = [
        Note(
            1, n * step_ms, word.lstrip("/"), "left" if "/" in word else "began", [0, 1, "", False]
        )
        for n, word in enumerate(story.split())
    ]
    return History(roots, notes, Stored())


def family(option, do="call"):
    child = node("child", option, node("grandchild", option))
    return [node("top", option, child, node("sibling", option), do=do), node("other", option)]


@pytest.mark.parametrize(
    ("roots", "story"),
    [
        (family("limit"), "top child grandchild /grandchild /child sibling /sibling /top other"),
        (family("limit", "detach"), "top child"),
        (family("wide"), "top child sibling grandchild"),
        ([node("a", "per"), node("b", "per", host="y")], "a b"),
        ([node("a", "limit"), node("b", "limit", form="task")], "a b"),
    ],
)
def test_holders_may_form_as_many_chains_as_the_limit(roots, story):
    no_limit_is_exceeded(history(roots, story))


@pytest.mark.parametrize(
    ("roots", "story"),
    [
        (family("limit"), "top other"),
        (family("limit"), "top child sibling"),
        (family("limit"), "top child /top other"),
        (family("limit", "background"), "top child"),
        (family("wide"), "top child sibling other"),
        ([node("a", "hosts"), node("b", "hosts", form="task")], "a b"),
    ],
)
def test_one_more_chain_breaks_a_limit(roots, story):
    with pytest.raises(Broken, match="a limit holds"):
        no_limit_is_exceeded(history(roots, story))


def test_a_rate_counts_each_attempt_of_a_tool_and_a_task_once():
    no_rate_is_exceeded(history([node("a", "rate", form="task")], "a a", step_ms=4))
    no_rate_is_exceeded(history([node("a", "rate")], "a a", step_ms=5))
    with pytest.raises(Broken, match="a rate holds"):
        no_rate_is_exceeded(history([node("a", "rate")], "a a", step_ms=4))
