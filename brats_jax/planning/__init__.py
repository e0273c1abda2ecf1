"""Sizes a config without running it: parameters, FLOPs, memory, and geometry that suits data."""
