"""The model cascade (Zhou et al., 2018): three FusionNets, trained one after another."""

from ml_collections import ConfigDict

from brats_jax.config import shipped


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = shipped("omnet", preset)
    config.model.cascade = True
    for index, name in enumerate(["coarse", "refined", "enhancing"]):
        config.tasks[name].update(start=index / 3, stop=(index + 1) / 3, borrow_from=())
    config.train.steps *= 3
    if preset in ("quick", "demo"):
        config.train.steps //= 2
        for task_config in config.tasks.values():
            task_config.batch = 8
    return config
