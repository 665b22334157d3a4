"""The Model Context Protocol: a server's tools as durable tools, and durable tools as a server."""

from harness_ext.mcp.client import McpServer
from harness_ext.mcp.connection import IDEMPOTENCY_KEY, ConnectionLost, ServerUnavailable
from harness_ext.mcp.remote import ToolError
from harness_ext.mcp.server import as_server

__all__ = [
    "IDEMPOTENCY_KEY",
    "ConnectionLost",
    "McpServer",
    "ServerUnavailable",
    "ToolError",
    "as_server",
]
