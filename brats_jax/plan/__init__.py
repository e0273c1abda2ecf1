"""The `plan` command: the size and memory of a config, and overrides that suit a data set."""
