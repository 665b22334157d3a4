"""The Model Context Protocol: a server's tools as durable tools, and durable tools as a server."""

from harness_ext.mcp.client import McpServer
from harness_ext.mcp.connection import IDEMPOTENCY_KEY
from harness_ext.mcp.errors import CallRefused, ConnectionLost, ServerUnavailable, ToolError
from harness_ext.mcp.server import as_server

__all__ = [
    "IDEMPOTENCY_KEY",
    "CallRefused",
    "ConnectionLost",
    "McpServer",
    "ServerUnavailable",
    "ToolError",
    "as_server",
]
