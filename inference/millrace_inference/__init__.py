"""The embedded engine, and the agent that keeps its weights current."""
