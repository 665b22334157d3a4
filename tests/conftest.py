"""Has every test check the invariants of each record, at each write."""

import pytest

from harness.rules.invariants import checked
from harness.runtime.core.table import Table


@pytest.fixture(autouse=True, scope="session")
def check_each_write():
    save, add = Table.save, Table.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Table, "save", lambda t, node, r, *rest: save(t, node, checked(r), *rest))
        patch.setattr(Table, "add", lambda t, record, parent: add(t, checked(record), parent))
        yield
