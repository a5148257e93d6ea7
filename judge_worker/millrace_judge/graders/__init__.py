"""Built-in rewards that need neither a model nor a user's code. Each takes bounded time on any reply."""
