"""The `evaluate` command, and the format of its results."""
