"""Configs: plain values in an `ml_collections.ConfigDict`, which become validated `Settings`."""

from brats_jax.config.defaults import base_config, task
from brats_jax.config.loading import PRESETS, load_config, load_settings, shipped
from brats_jax.config.named_losses import named_loss

__all__ = [
    "PRESETS",
    "base_config",
    "load_config",
    "load_settings",
    "named_loss",
    "shipped",
    "task",
]
