"""The job that `millrace init --mcp` writes: MCP servers, generated tasks and RULER."""
