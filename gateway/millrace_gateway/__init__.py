"""The HTTP API, and the scheduler that keeps jobs moving."""
