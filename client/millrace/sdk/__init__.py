"""The SDK: a training loop of your own, in a few typed calls, with no torch."""
