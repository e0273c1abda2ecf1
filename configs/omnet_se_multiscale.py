"""OM-Net with squeeze-and-excitation, and a second pathway that sees twice the field."""

from ml_collections import ConfigDict

from brats_jax.config import shipped


def get_config(preset: str = "paper") -> ConfigDict:
    config = shipped("omnet_se", preset)
    config.model.multiscale = True
    if preset == "quick":
        config.train.steps = 500  # Each costs more.
    return config
