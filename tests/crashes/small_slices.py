"""Lowers the sizes at which work is cut up or left unread, so that small programs reach them."""

from contextlib import contextmanager
from unittest import mock

from harness.runtime.core import table
from harness.runtime.io import slices


@contextmanager
def small_slices(items=2, rows=3, batch=6, parked=0):
    with (
        mock.patch.multiple(slices, ITEMS_MAX=items, ROWS_MAX=rows, BATCH_MAX=batch),
        mock.patch.object(table, "_PARKED_KEPT", parked),
    ):
        yield
