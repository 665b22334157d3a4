"""Puts the parts of one runner together. Each gets only the parts that are made before it."""

import functools
from collections.abc import Callable
from typing import Any

from harness.define.policies import Bounds
from harness.define.registry import Registry
from harness.journal import Store, Wanted
from harness.runtime.code.dispatch import Dispatch
from harness.runtime.code.elsewhere import Elsewhere
from harness.runtime.code.handles import Handles
from harness.runtime.code.services import Services
from harness.runtime.core.accounts import Accounts
from harness.runtime.core.admission import Admission
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.deadlocks import Deadlocks
from harness.runtime.core.dormancy import Dormancy
from harness.runtime.core.endings import Endings
from harness.runtime.core.gates import Gates
from harness.runtime.core.life import Life
from harness.runtime.core.mail import Mail
from harness.runtime.core.parking import Parking
from harness.runtime.core.questions import Questions
from harness.runtime.core.restoration import Restoration
from harness.runtime.core.scheduler import Scheduler
from harness.runtime.core.sending import Sending
from harness.runtime.core.shared_gates import SharedGates
from harness.runtime.core.starter import Starter
from harness.runtime.core.supervisor import Supervisor
from harness.runtime.core.suspects import Suspects
from harness.runtime.core.table import Table
from harness.runtime.core.waiters import Waiters
from harness.runtime.io.loop import Loop
from harness.runtime.io.reads import Reads
from harness.runtime.io.timers import Timers
from harness.runtime.io.writer import Barrier, Writer


class Runner:
    """The parts, for the rest of this package. Nothing below it sees them all."""

    harness: Any

    def __init__(
        self,
        store: Store,
        loop: Loop,
        registry: Registry,
        bounds: Bounds,
        restart_limit: int,
        clock: Callable[[], float],
    ) -> None:
        def now_ms() -> int:
            return round(clock() * 1000)

        def wake(id: str) -> None:
            if node := table.live(id):
                agenda.advance(node)

        def on_timer(id: str) -> bool:
            if dormancy.turn_page(id):
                return True
            unread = reads.remote and id not in table.nodes
            if not (unread and reads.put_off(Wanted([id]), functools.partial(wake, id))):
                wake(id)
            return False

        def harness() -> Any:
            return self.harness

        self.store, self.loop, self.registry, self.now_ms = store, loop, registry, now_ms
        self.bounds, self.restart_limit = bounds, restart_limit
        reads = self.reads = Reads(store, loop)
        writer = self.writer = Writer(store, loop, now_ms)
        barrier = self.barrier = Barrier(writer, loop)
        timers = self.timers = Timers(loop, now_ms, on_timer, barrier.durable)
        life = self.life = Life(writer)
        table = self.table = Table(store, writer)
        dormancy = self.dormancy = Dormancy(store, reads, writer, timers, registry, table)
        agenda = self.agenda = Agenda(writer)
        endings = self.endings = Endings(table, agenda, writer)
        waiters = self.waiters = Waiters(loop, writer, table, agenda, endings)
        self.elsewhere = Elsewhere(
            store.partition, store.whole(), loop, reads, writer, table, waiters
        )
        host = self.handles = Handles(
            loop, life, writer, barrier, registry, table, endings, waiters, self.elsewhere
        )
        parts = store, writer, loop, now_ms, registry, table, waiters
        gates = self.gates = SharedGates(store.limits, *parts) if store.limits else Gates(*parts)
        deadlocks = self.deadlocks = Deadlocks(loop, life, table, gates, waiters, endings)
        if isinstance(gates, SharedGates):
            gates.ways, gates.awaited_elsewhere = deadlocks.ways, lambda: self.elsewhere.followed
            self.elsewhere.on_follow = gates.look_soon
        admission = self.admission = Admission(reads, gates, agenda, endings)
        mail = self.mail = Mail(store, writer, table, agenda, registry, host)
        questions = Questions(table, writer, endings, registry, bounds, host, harness)
        restoration = self.restoration = Restoration(store, writer)
        accounts = self.accounts = Accounts(table, agenda)
        starter = self.starter = Starter(
            table, writer, now_ms, registry, host, agenda, endings, mail, questions, accounts
        )
        self.questions = questions
        self.sending = Sending(table, mail, starter, bounds, host, now_ms)
        suspects = self.suspects = Suspects(loop, life, table, agenda, restart_limit)
        supervisor = self.supervisor = Supervisor(
            loop, life, reads, writer, barrier, table, agenda, gates, admission, deadlocks, suspects
        )
        self.services = Services(
            loop=loop,
            life=life,
            now_ms=now_ms,
            confirm=lambda: store.confirm(),
            restored_seq=lambda: restoration.seq,
            harness=harness,
            bounds=bounds,
            restart_limit=restart_limit,
            registry=registry,
            journal=store,
            reads=reads,
            writer=writer,
            barrier=barrier,
            table=table,
            agenda=agenda,
            endings=endings,
            supervisor=supervisor,
            starter=starter,
            mail=mail,
            sending=self.sending,
            handles=host,
        )
        self.scheduler = Scheduler(
            now_ms=now_ms,
            life=life,
            writer=writer,
            timers=timers,
            registry=registry,
            host=host,
            table=table,
            agenda=agenda,
            endings=endings,
            waiters=waiters,
            gates=gates,
            deadlocks=deadlocks,
            admission=admission,
            mail=mail,
            questions=questions,
            restoration=restoration,
            parking=Parking(
                reads,
                table,
                agenda,
                timers,
                now_ms,
                mail,
                waiters,
                gates,
                deadlocks,
                endings,
                restoration,
            ),
            accounts=accounts,
            starter=starter,
            suspects=suspects,
            supervisor=supervisor,
            code=Dispatch(self.services),
        )
        agenda.step, agenda.later = self.scheduler.step, supervisor.later
