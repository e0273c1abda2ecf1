"""The baseline of Huang et al. (2021): a 2-D U-Net with cross-entropy."""

from ml_collections import ConfigDict

from brats_jax.config import named_loss, shipped


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = shipped("fen_msffn", preset)
    config.model = dict(name="unet", width=32, widest=512, levels=5, rank=2)
    config.model.update(folded=False, deep_supervision=False)
    if preset in ("quick", "demo"):
        config.model.update(width=16, widest=128)
    else:
        config.tasks.main.loss = named_loss("cross_entropy")
    return config
