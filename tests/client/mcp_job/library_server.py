"""A real MCP server, on stdio."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("library", log_level="CRITICAL")


@server.tool()
def find_books(subject: str) -> list[str]:
    """Searches the library's catalogue for books on a subject."""
    return [f"All about {subject}"]


@server.tool()
def opening_hours() -> str:
    """Says when the library is open on each day of the week."""
    return "9 to 5"


server.run()
