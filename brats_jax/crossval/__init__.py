"""The `crossval` command: one run per fold, and post-processing fitted across them."""
