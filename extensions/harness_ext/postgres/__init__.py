"""Journals in PostgreSQL, and workers that share them. A `postgresql://` URL loads this."""

from harness.extend import needs_extra

with needs_extra("postgres"):
    from harness_ext.postgres.backend import (
        delete_journal,
        journals,
        open_draft,
        open_inbox,
        open_reader,
        open_store,
        partitions_of,
        repartition,
    )
    from harness_ext.postgres.worker import Worker

__all__ = [
    "Worker",
    "delete_journal",
    "journals",
    "open_draft",
    "open_inbox",
    "open_reader",
    "open_store",
    "partitions_of",
    "repartition",
]
