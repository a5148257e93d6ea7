"""Several models on the same held-out tasks: quality, latency and cost."""
