"""Commands to a journal and reads of it from other processes, whether or not its runner is up.

Each operation is written once, as a method of `AsyncClient`. `Client` runs the same coroutines on
a link whose waits block, so they finish with no event loop.
"""

from harness.client.asynchronous import AsyncClient, connect_async
from harness.client.forms import ClientHandle, Receipt, Started
from harness.client.receipts import AsyncHandle, AsyncReceipt, AsyncStarted
from harness.client.synchronous import Client, connect

__all__ = [
    "AsyncClient",
    "AsyncHandle",
    "AsyncReceipt",
    "AsyncStarted",
    "Client",
    "ClientHandle",
    "Receipt",
    "Started",
    "connect",
    "connect_async",
]
