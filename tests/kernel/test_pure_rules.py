"""Properties of the decisions that need no file and no event loop: keys and the recovery plan."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from harness.journal import Record, decode_record, encode_record
from harness.rules import keys, transitions
from harness.rules.records import Ending, Wait
from harness.rules.recovery import plan_recovery

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
LIMIT = 3

awkward_text = st.text(
    st.sampled_from("/%@=12Ff.\0\n\x85\ud800\udfff²") | st.characters(), min_size=1, max_size=6
)


@seeded
@given(st.sets(awkward_text, min_size=2, max_size=20))
def test_different_keys_never_collide_even_with_each_others_stored_forms(texts):
    texts |= {keys.named_key(text, 100) for text in texts}
    assert len({keys.named_key(text, 100) for text in texts}) == len(texts)
    assert len({keys.escape(text) for text in texts}) == len(texts)


@seeded
@given(awkward_text)
def test_a_named_key_is_one_storable_part_outside_the_reserved_spaces(text):
    key = keys.named_key(text, 100)
    assert not set(key.encode()) & set(b"/\0\n")
    assert not key.isdigit()
    assert not key.startswith("@")


STAGES = {
    "pending": lambda r: r,
    "held": lambda r: replace(r, held=True),
    "safe": lambda r: replace(r, began_ms=1, replay="safe"),
    "unsafe": lambda r: replace(r, began_ms=1, replay="unsafe", handler=True),
    "backing off": lambda r: replace(r, began_ms=1, wait=Wait(9), attempt=2),
    "aborted": lambda r: replace(r, began_ms=1, replay="safe", abort_reason="budget", handler=True),
    "done": lambda r: replace(r, began_ms=1, replay="unsafe", ending=Ending("completed")),
}
RUNS_CODE = ("start", "rerun")


@st.composite
def forests(draw):
    """Unfinished calls at any stage, each a root or started by an earlier one."""
    nodes = st.tuples(st.integers(0, 9), st.sampled_from(list(STAGES)), st.integers(0, 4))
    records = []
    for seq, (parent, stage, chance) in enumerate(draw(st.lists(nodes, min_size=1, max_size=10))):
        above = records[parent % seq].id + "/" if parent and seq else ""
        record = Record(seq, f"{above}n{seq}", "tool", "t", Raw(b"{}"), 0)
        if above:
            record = replace(
                record, background=chance == 3, space="abort" if chance == 4 else "body"
            )
        records.append(STAGES[stage](record))
    return records


def plan(records, crashed=True):
    decisions = list(plan_recovery(records, None, crashed=crashed, restart_limit=LIMIT))
    return {decision.before.id: decision for decision in decisions}


@seeded
@given(forests(), st.booleans())
def test_no_begun_unsafe_body_runs_again_nor_anything_that_it_owns(records, crashed):
    decisions = plan(records, crashed)
    doomed = set()
    for record in records:
        owned = record.owner in doomed and record.space != "abort"
        if record.replay == "unsafe" or record.stopping or owned:
            doomed.add(record.id)
        assert decisions[record.id].after.stopping == (record.id in doomed)
        if record.id in doomed:
            assert decisions[record.id].action not in RUNS_CODE


@seeded
@given(forests(), st.booleans())
def test_recovery_keeps_results_and_reasons_and_writes_nothing_for_waiting_work(records, crashed):
    for decision in plan(records, crashed).values():
        before, after = decision.before, decision.after
        assert before.ending in (None, after.ending)
        assert before.abort_reason in (None, after.abort_reason)
        assert decision.action != "wait" or after is before
        assert decode_record(encode_record(after)) == after


@seeded
@given(forests())
def test_a_second_recovery_changes_nothing_and_the_order_of_rows_is_irrelevant(records):
    first = plan(records, crashed=False)
    assert plan(records[::-1], crashed=False) == first
    second = plan([decision.after for decision in first.values()], crashed=False)
    assert all(decision.after == decision.before for decision in second.values())


@seeded
@given(forests(), st.lists(st.sampled_from(["requested", "restart", "timeout"]), min_size=1))
def test_an_abort_never_overwrites_a_result_or_an_earlier_reason(records, reasons):
    for record in records:
        marked = record
        for reason in reasons:
            marked = transitions.mark(marked, reason)
        ended = transitions.finish(marked, now_ms=5)
        assert ended.forced == ("requested" in reasons and not record.handler)
        assert transitions.mark(marked, reasons[0], force=True).forced
        if record.ending:
            assert (ended.ending, ended.abort_reason) == (record.ending, None)
        else:
            assert ended.status == "aborted"
            assert ended.abort_reason == (record.abort_reason or reasons[0])


@pytest.mark.parametrize(
    ("fields", "flaw"),
    [
        ({"ended_ms": 1}, "ended with no result"),
        ({"replay": "safe"}, "hasn't begun"),
        ({"began_ms": 1, "phase": "pay"}, "only a task has a phase"),
        ({"began_ms": 1, "replay": "safe", "held": True}, "its code is in flight"),
        ({"blocked": "why"}, "blocked with no cause"),
        ({"redo": "any"}, "hasn't ended"),
        ({"swept": True}, "aborted for no reason"),
        ({"attempt": 0}, "out of range"),
    ],
)
def test_an_impossible_record_is_refused_when_it_is_read(fields, flaw):
    sound = {"seq": 1, "id": "a", "kind": "tool", "name": "t", "input": {}, "created_ms": 0}
    assert decode_record(msgspec.json.encode(sound)).status == "pending"
    with pytest.raises(msgspec.ValidationError, match=flaw):
        decode_record(msgspec.json.encode(sound | fields))
