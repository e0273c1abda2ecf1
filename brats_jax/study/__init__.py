"""The `study` command: a grid of training runs, their evaluations and their comparison."""
