"""Benchmark driver for Restate. Usage: python -m benchmarks.peers.restate_peer WORKLOAD N SYNC DIR

`launch` runs it in namespaces of its own. So the server, which looks online for a newer release,
has only a private loopback, and all three processes end together.
"""

import asyncio
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
import tomllib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import uvloop

from benchmarks.measure import HERE, Figures, Stopwatch
from benchmarks.orders import Order, Shop

HOST, INGRESS_PORT, ADMIN_PORT, SERVICE_PORT = "127.0.0.1", 8080, 9070, 9080
ADMIN = f"http://{HOST}:{ADMIN_PORT}"
UNFINISHED = 10
REQUESTS_AT_ONCE = 128
SETTINGS = {
    "DISABLE_TELEMETRY": "true",
    "DISABLE_PROMETHEUS": "true",
    "LOG_FILTER": "off",
    "LISTEN_MODE": "tcp",
    "BIND_IP": HOST,
    "ADVERTISED_HOST": HOST,
    "INGRESS__BIND_ADDRESS": f"{HOST}:{INGRESS_PORT}",
    "ADMIN__BIND_ADDRESS": f"{HOST}:{ADMIN_PORT}",
    "DEFAULT_NUM_PARTITIONS": "1",
    "ROCKSDB_PERF_LEVEL": "disable",
    "WORKER__STORAGE__ROCKSDB_DISABLE_STATISTICS": "true",
    "LOG_SERVER__ROCKSDB_DISABLE_STATISTICS": "true",
}


def bring_up_loopback() -> None:
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this by way of `launch`"
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


async def until(is_so: Callable[[], Awaitable[bool]]) -> None:
    async with asyncio.timeout(120):
        while True:
            with suppress(aiohttp.ClientError):
                if await is_so():
                    return
            await asyncio.sleep(0.02)


class Bench:
    def __init__(self, workload: str, n: int, sync: str, folder: str) -> None:
        self.workload, self.n = workload, n
        unsynced = {"full": False, "normal": True}[sync]
        settings = SETTINGS | {
            "BASE_DIR": folder,
            "LOG_SERVER__ROCKSDB_DISABLE_WAL_FSYNC": json.dumps(unsynced),
        }
        self.env = {f"RESTATE_{name}": value for name, value in settings.items()}
        self.env = os.environ | self.env | {"WORKLOAD": workload}
        [self.server] = HERE.glob(".peers/node_modules/@restatedev/restate-server-*/bin/*")
        config = subprocess.check_output([self.server, "--dump-config"], env=self.env, text=True)
        config = tomllib.loads(config)
        assert config["bifrost"]["default-provider"] == "replicated" and config["disable-telemetry"]
        assert config["log-server"]["rocksdb-disable-wal-fsync"] == unsynced

    @asynccontextmanager
    async def running(self, **env: str) -> AsyncIterator[None]:
        """Start the server and the service, and wait until a request gets through."""
        service = [sys.executable, "-m", "granian", "benchmarks.peers.restate_service:app"]
        service += f"--host {HOST} --port {SERVICE_PORT} --no-log --no-ws".split()
        service += ["--interface", "asginl", "--http", "2", "--loop", "uvloop"]
        options = {"env": self.env | env, "stdout": subprocess.DEVNULL, "start_new_session": True}
        started = [subprocess.Popen(command, **options) for command in ([self.server], service)]
        connector = aiohttp.TCPConnector(limit=REQUESTS_AT_ONCE)

        async def registered() -> bool:
            deployment = {"uri": f"http://{HOST}:{SERVICE_PORT}"}
            async with self.http.post(f"{ADMIN}/deployments", json=deployment) as reply:
                return reply.ok and await self.call("bodies", 0) >= 0

        try:
            async with aiohttp.ClientSession(connector=connector) as self.http:
                await until(registered)
                yield
        finally:
            for process in started:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    async def post(self, handler: str, body: str | bytes, key: str | None = None) -> bytes:
        headers = {"content-type": "application/json"} | ({"idempotency-key": key} if key else {})
        url = f"http://{HOST}:{INGRESS_PORT}/bench/{handler}"
        async with self.http.post(url, data=body, headers=headers, raise_for_status=True) as reply:
            return await reply.read()

    async def call(self, handler: str, value: int, key: str | None = None) -> Any:
        return json.loads(await self.post(handler, str(value), key))

    async def orders(self) -> Figures:
        shop = Shop(self.workload)

        async def fulfil(order: Any) -> Any:
            if isinstance(order, Order):
                reply = await self.post("fulfil", order.model_dump_json(), order.id)
                return Order.model_validate_json(reply)
            reply = await self.post("fulfil", msgspec.json.encode(order), order.id)
            return msgspec.json.decode(reply, type=shop.order_class)

        async with self.running():
            return await shop.time_tasks(fulfil, self.n)

    async def run(
        self, handler: str, copies: int, size: int, expected: Any, bodies: int
    ) -> Figures:
        async with self.running():
            with Stopwatch() as watch:
                values = await asyncio.gather(*(self.call(handler, size) for _ in range(copies)))
            assert values == [expected] * copies and await self.call("bodies", 0) == bodies
        return {"seconds": watch.seconds}

    async def reopen(self) -> Figures:
        keys = [f"unfinished-{i}" for i in range(UNFINISHED)]

        async def all_are_held() -> bool:
            return await self.call("bodies", 0) == self.n + 2 * UNFINISHED

        async with self.running(HOLD="1"):
            await asyncio.gather(*(self.call("counter", 1) for _ in range(self.n)))
            await asyncio.gather(*(self.call("counter/send", 3, key) for key in keys))
            await until(all_are_held)
        began = time.perf_counter()
        async with self.running():
            values = await asyncio.gather(*(self.call("counter", 3, key) for key in keys))
            seconds = time.perf_counter() - began
            assert values == [3] * UNFINISHED and await self.call("bodies", 0) == 2 * UNFINISHED
        return {"seconds": seconds, "per_second": UNFINISHED / seconds}

    async def startup(self) -> Figures:
        began = time.perf_counter()
        async with self.running():
            return {"seconds": time.perf_counter() - began}


def main(workload: str, size: str, sync: str, folder: str) -> None:
    bring_up_loopback()
    bench = Bench(workload, n := int(size), sync, str(Path(folder).resolve()))
    workloads: dict[str, Callable[[], Awaitable[Figures]]] = {
        "orders": bench.orders,
        "steps": lambda: bench.run("counter", 1, n, n, n),
        "tasks": lambda: bench.run("counter", n, 3, 3, 3 * n),
        "fanout": lambda: bench.run("parent", 1, n, sum(range(n)), n),
        "nested": lambda: bench.run("outer", 1, n, sum(range(n)), n),
        "turns": lambda: bench.run("chat", 1, n, ["done", n], n),
        "chats": lambda: bench.run("chat", n, 5, ["done", 5], 5 * n),
        "reopen": bench.reopen,
        "startup": bench.startup,
    }
    figures = uvloop.run(workloads[workload.partition("-")[0]]())
    print(json.dumps({"n": n, "per_second": n / figures["seconds"]} | figures))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
