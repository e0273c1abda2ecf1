"""The `export` command: a run or an ensemble as one file."""
