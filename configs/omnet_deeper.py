"""OM-Net with a second residual block after each one."""

from ml_collections import ConfigDict

from brats_jax.config import shipped


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = shipped("omnet", preset)
    config.model.deeper = True
    if preset == "quick":
        config.train.steps = 650  # Each step is slower.
    return config
