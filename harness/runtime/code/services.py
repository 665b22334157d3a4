"""All that running code can reach. It changes records through these, and never schedules."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from harness.define.policies import Bounds
from harness.define.registry import Registry
from harness.define.values import codec_of
from harness.journal import Reader
from harness.rules.orders import Order, describe
from harness.runtime.code.handles import Handles
from harness.runtime.core.agenda import Agenda
from harness.runtime.core.endings import Endings
from harness.runtime.core.life import Life
from harness.runtime.core.mail import Mail
from harness.runtime.core.sending import Sending
from harness.runtime.core.starter import Starter
from harness.runtime.core.supervisor import Supervisor
from harness.runtime.core.table import Table
from harness.runtime.io.loop import Loop
from harness.runtime.io.reads import Reads
from harness.runtime.io.writer import Barrier, Writer


class Services(Struct, frozen=True, kw_only=True):
    """The parts of the runner that an attempt uses."""

    loop: Loop
    life: Life
    now_ms: Callable[[], int]
    confirm: Callable[[], None]
    """Raises unless this is still the journal's one runner."""
    restored_seq: Callable[[], int]
    harness: Callable[[], Any]
    bounds: Bounds
    restart_limit: int
    registry: Registry
    journal: Reader
    reads: Reads
    writer: Writer
    barrier: Barrier
    table: Table
    agenda: Agenda
    endings: Endings
    supervisor: Supervisor
    starter: Starter
    mail: Mail
    sending: Sending
    handles: Handles

    def pack(self, value: Any) -> Raw:
        """The JSON of a value that has no declared type but its own class."""
        return codec_of(type(value)).dump(value, self.bounds.value_bytes_max, self.handles)

    def describe(self, work: object) -> Order:
        """Check work against the installed code."""
        return describe(work, self.registry.definitions, self.bounds.value_bytes_max, self.handles)
