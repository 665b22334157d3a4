"""Calls one statement again and again from an event loop, with no thread in between."""

import struct
from collections.abc import Sequence

import anyio
import psycopg
from psycopg import pq

from harness_ext.postgres.connection import Connection
from harness_ext.postgres.inflow import Inflow

_TEXT_OID = 25
_length = struct.Struct("!i").pack


def text_array(texts: Sequence[bytes]) -> bytes:
    """A `text[]` in PostgreSQL's binary form, which neither side has to escape or parse."""
    parts = [struct.pack("!5i", 1, 0, _TEXT_OID, len(texts), 1)]
    for text in texts:
        parts += _length(len(text)), text
    return b"".join(parts)


class Wire:
    """After any error or cancellation, it can only be closed. Making one blocks."""

    def __init__(self, conninfo: str, seconds: float, sql: str, formats: Sequence[int]) -> None:
        self._connection = Connection.open(conninfo, writes=True, seconds=seconds)
        self._sql, self._formats = sql.encode(), formats
        self._seconds = seconds
        self._inflow: Inflow | None = None
        self._may_prepare, self._is_prepared = not self._connection.is_pooled, False

    async def call(self, given: Sequence[bytes | None]) -> list[list[bytes | None]]:
        """The statement's rows, as text. It raises `TimeoutError` after a long silence."""
        libpq = self._connection.pgconn
        if self._may_prepare and not self._is_prepared:
            libpq.send_prepare(b"wire", self._sql)
            await self._result()
            self._is_prepared = True
        if self._is_prepared:
            libpq.send_query_prepared(b"wire", given, self._formats)
        else:
            libpq.send_query_params(self._sql, given, None, self._formats)
        result = await self._result()
        columns = range(result.nfields)
        return [[result.get_value(row, n) for n in columns] for row in range(result.ntuples)]

    async def _result(self) -> pq.abc.PGresult:
        libpq, results = self._connection.pgconn, list[pq.abc.PGresult]()
        self._inflow = self._inflow or Inflow(libpq.socket, libpq.consume_input)
        while libpq.flush():
            with anyio.fail_after(self._seconds):
                await anyio.wait_writable(libpq.socket)
        # Up to the very end, since the commit comes after the rows and can still fail.
        while True:
            while libpq.is_busy():
                await self._inflow.wait(self._seconds)
            if (result := libpq.get_result()) is None:
                return results[0]
            if result.status not in (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK):
                raise psycopg.OperationalError(result.get_error_message())
            results.append(result)

    def close(self) -> None:
        """Hang up."""
        if self._inflow is not None:
            self._inflow.close()
        self._connection.close()
