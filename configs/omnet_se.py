"""OM-Net with squeeze-and-excitation before each head."""

from ml_collections import ConfigDict

from brats_jax.config import shipped


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = shipped("omnet", preset)
    config.model.attention = "heads"
    return config
