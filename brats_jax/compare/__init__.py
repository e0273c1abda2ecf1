"""The `compare` command: paired statistical tests between evaluations."""
