"""An MCP server with two tools over the index that prepare.py writes."""

from pathlib import Path

from mail_index import MailIndex
from mcp.server import MCPServer

INDEX = Path(__file__).with_name("data") / "mail.db"
if not INDEX.exists():
    raise SystemExit(f"{INDEX} is missing; run prepare.py first")
index = MailIndex(INDEX)
server = MCPServer("mail", log_level="WARNING")


@server.tool()
async def search(query: str, inbox: str) -> str:
    """Find emails that have all the words."""
    return index.search_text(inbox, query)


@server.tool()
async def read(id: int, inbox: str) -> str:
    """Read one email."""
    return index.read_text(inbox, id)


server.run()
