"""Optimisers, schedules and learnable loss parameters."""
