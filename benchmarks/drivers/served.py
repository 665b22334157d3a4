"""What the workers of `benchmarks.postgres` run."""

import asyncio
import threading
import time

from benchmarks.drivers.orders import define
from benchmarks.orders import Shop

WAIT_SECONDS = 0.2
POOLED_SECONDS = 0.05
BURN_SECONDS = 0.01
pool = threading.Semaphore(10)
shop, fulfil = define(Shop("orders-1"))


@shop.tool
def wait(n: int) -> int:
    """As a blocking call to another service would, it keeps one of a worker's threads."""
    time.sleep(WAIT_SECONDS)
    return n


@shop.tool
def wait_in_pool(n: int) -> int:
    """The same, where each process has only so many connections to that service."""
    with pool:
        time.sleep(POOLED_SECONDS)
    return n


@shop.tool
async def wait_async(n: int) -> int:
    await asyncio.sleep(POOLED_SECONDS)
    return n


@shop.tool
def burn(n: int) -> int:
    until = time.thread_time() + BURN_SECONDS
    while time.thread_time() < until:
        pass
    return n
