"""What a root takes from the running code that starts it through a harness or a client."""

import hashlib

from msgspec import Raw

from harness.runtime.code.handles import current
from harness.runtime.code.waiting import WaitingContext


def origin_of(id: str | None, name: str, input: Raw) -> tuple[str | None, bool]:
    """The seed of its idempotency keys, and whether the original of a backup may have started it.

    With one seed, `reconcile` finds in a restored backup what that root did in the original.
    """
    code = current.get()
    if not isinstance(code, WaitingContext) or code.over:
        return None, False
    seed = id and f"{code.seed()}{id}/{name}/{hashlib.sha256(input).hexdigest()}"
    return seed, max(0, code.node.record.vouched) < code.services.restored_seq()
