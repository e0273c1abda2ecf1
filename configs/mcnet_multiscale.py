"""The cascade with a second pathway that has twice the field of view."""

from ml_collections import ConfigDict

from brats_jax.config import shipped


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = shipped("mcnet", preset)
    config.model.multiscale = True
    if preset == "quick":
        config.train.steps = 750  # Each step is slower.
    return config
