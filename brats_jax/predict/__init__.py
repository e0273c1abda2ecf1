"""The `predict` command: from cases on disk to label files and submissions."""
