"""FusionNet alone: the first network of the cascade (Zhou et al., 2018)."""

from ml_collections import ConfigDict

from brats_jax.config import shipped


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = shipped("omnet", preset)
    config.tasks = {"coarse": config.tasks.coarse}
    if preset in ("quick", "demo"):
        config.tasks.coarse.update(batch=12, centres={"brain": 0.5, "tumour": 0.25, "core": 0.25})
    return config
