"""Users' reward functions, each run in child processes so that a bad call costs one attempt."""
