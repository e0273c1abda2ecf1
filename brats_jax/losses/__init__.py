"""Losses: pure functions from `Voxels` to a scalar. `terms.py` registers the built-in ones."""
