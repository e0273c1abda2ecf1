"""The cascade with the nested, dense skip connections of UNet++."""

from ml_collections import ConfigDict

from brats_jax.config import shipped


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = shipped("mcnet", preset)
    config.model.dense = True
    if preset == "quick":
        config.train.steps = 750  # Each step is slower.
    return config
