"""Directory layouts and tables, from which cases are discovered."""
