"""OM-Net with cross-task guided attention (Zhou et al., 2020)."""

from ml_collections import ConfigDict

from brats_jax.config import shipped


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = shipped("omnet", preset)
    config.model.guided = True
    return config
