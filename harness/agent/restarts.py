"""What a restart means for conversations, beyond what it means for their tasks."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import msgspec

from harness.agent.calls import clip
from harness.agent.entries import Lost, item_of, stream_of
from harness.agent.log import Log, Logs, logs_of
from harness.agent.model import ModelMessage
from harness.agent.offer import can_be_withdrawn, listed_tools, speaker_of, withdraw_calls
from harness.agent.toolbox import agent_of
from harness.agent.transcript import conversation_of, runs_above
from harness.define.errors import DefinitionError
from harness.define.handle import Handle
from harness.define.registry import Registry
from harness.journal import Reader
from harness.rules.records import Record
from harness.rules.transitions import reason_below

_ARGUMENTS_CHARS_MAX = 1000


async def follow_up(h: Any, agent: Any) -> None:
    """After a recovery and before any work: note lost work, and stop what may no longer run.

    Each step follows from records that stay unfinished until it is done, so a crash repeats it.
    """
    for decision in h.recovery.decisions.values():
        record = decision.after
        if record.background and reason_below(record) == "restart":
            await _note_loss(h, agent.name, record)
        if agent.on_restart == "stop" and record.name == agent.name and record.parent is None:
            await _hold_or_retire(h, record)

    def unfinished_runs(journal: Reader) -> list[Record]:
        dormant = agent.name in journal.dormant_names()  # Or it would pass over all parked work.
        return [*journal.records(status="unfinished", name=agent.name, dormant=dormant)]

    for run in await h.read(unfinished_runs):
        if run.began_ms is not None and not run.stopping and (id := conversation_of(run)):
            log = await logs_of(h).fetch(h, id)
            if log.run == run.id:
                await h.handle(run.id)  # A remote store then has its calls at hand.
                await withdraw_calls(h, log, reruns=True)


def foresee_withdrawals(
    reader: Reader, recovered: Mapping[str, Record], code: Registry
) -> Iterator[tuple[str, bool]]:
    """Each call that `follow_up` may abort, and whether it will, or a function is to decide."""
    for run in recovered.values():
        agent = agent_of(code.definitions.get(run.name))
        if agent and run.began_ms is not None and not run.stopping and (id := conversation_of(run)):
            (log := Log(id, Logs(), 0)).read(reader)
            try:
                listed = listed_tools(log, speaker_of(code, log, agent))
            except DefinitionError:
                listed = ()
            for key in log.unanswered() if log.run == run.id else ():
                call = recovered.get(f"{run.id}/{key}")
                at_risk = call and call.name not in (listed or ())
                if call and at_risk and can_be_withdrawn(call, code, reruns=True):
                    yield call.id, listed is not None


async def _hold_or_retire(h: Any, record: Record) -> None:
    if conversation_of(record):
        given = msgspec.json.decode(record.input)
        if given.get("when_busy") == "steer":
            h.recovery.inputs_retired += h.recovery.decisions[record.id].action != "clean_up"
            await h.abort(Handle(record.id, h), reason="restart")
        elif record.began_ms is None and given.get("conversation"):
            await h.hold(Handle(record.id, h))


async def _note_loss(h: Any, agent: str, record: Record) -> None:
    # A subagent's own conversation has no next turn once its run is over.
    above = runs_above(h.journal, record.id)
    starter = next((a for a in above if a.conversation[0] != "@" or not a.run.stopping), None)
    if starter is None or starter.run.name != agent:
        return
    log = await logs_of(h).fetch(h, starter.conversation)
    if record.id not in log.lost:
        events = takewhile(lambda e: e.seq < record.seq, h.journal.entries(stream_of(log.id)))
        entries = (item_of(event).entry for event in events if event.task == starter.run.id)
        models = [entry.model for entry in entries if isinstance(entry, ModelMessage)]
        arguments = clip(bytes(record.input).decode(), _ARGUMENTS_CHARS_MAX)
        lost = Lost(record.id, record.name, models[-1] if models else agent, arguments=arguments)
        await log.add_from_host(h, lost)
