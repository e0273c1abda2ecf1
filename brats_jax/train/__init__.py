"""The `train` command: input pipeline, step, loop, validation and report."""
