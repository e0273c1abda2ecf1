"""The run directory: its config, checkpoints and metrics. Reading one executes no code."""
