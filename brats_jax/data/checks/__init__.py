"""Checks of a scan's content, and of a whole data set."""
