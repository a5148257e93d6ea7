"""Running a user's code in child processes, so that a hang or a crash costs one call."""
