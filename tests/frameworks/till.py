"""An MCP server, in this process, whose charge never returns while it is stuck."""

from mcp.server import MCPServer
from mcp.types import ToolAnnotations


def till(shop):
    server = MCPServer("till")
    server.add_tool(shop.charge)
    server.add_tool(shop.look, annotations=ToolAnnotations(read_only_hint=True))
    return server
