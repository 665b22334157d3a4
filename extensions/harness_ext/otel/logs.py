"""The running task's id, on standard `logging` records."""

import logging
from typing import Any

from harness.extend import current_context


def add_task_ids_to_logs() -> None:
    """Give every record in this process a `harness_task_id`, which is `-` outside running code."""
    make = logging.getLogRecordFactory()
    if hasattr(make("", 0, "", 0, "", (), None), "harness_task_id"):
        return

    def make_with_id(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record, ctx = make(*args, **kwargs), current_context()
        id = "-" if ctx is None else ctx.id
        # Keys can come from outside, and one with a line break could pass for a record of its own.
        record.harness_task_id = id if id.isprintable() else ascii(id)
        return record

    logging.setLogRecordFactory(make_with_id)
