"""OM-Net (Zhou et al., 2018): one backbone and three heads, which join in a curriculum."""

from ml_collections import ConfigDict

from brats_jax.config import base_config, task


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = base_config()
    config.model = dict(name="fusionnet", width=32, levels=4, dropout=0.5, cascade=False)
    config.model.update(deeper=False, dense=False, attention="none", multiscale=False, guided=False)
    config.tasks.coarse = task(target="five_classes", batch=20, centres={"brain": 1.0})
    config.tasks.refined = task(target="five_classes", batch=20, centres={"near_tumour": 1.0})
    config.tasks.refined.update(start=0.05, borrow_from=("coarse",), borrow_share=0.4)
    config.tasks.enhancing = task(target="enhancing", batch=20, centres={"core": 1.0}, start=0.1)
    config.tasks.enhancing.update(borrow_from=("coarse", "refined"), borrow_region="TC")
    config.data.patch = (16, 32, 32)
    config.optimizer.update(name="sgd", rate=1e-3, momentum=0.99, weight_decay=5e-4)
    config.optimizer.update(decay_on=("hidden", "output", "scale", "shift"), bias_rate=2.0)
    config.optimizer.update(schedule="halving", cycles=5)
    config.train.update(steps=400_000, log_every=100, checkpoint_every=2000, validate_every=20_000)
    config.predict.update(tile=(16, 32, 32), keep=(5, 20, 20))

    if preset in ("quick", "demo"):
        config.model.update(width=8, dropout=0.0)
        config.optimizer.update(name="muon", rate=1e-2, momentum=0.9, weight_decay=0.01)
        config.optimizer.update(decay_on=("hidden", "output"), bias_rate=1.0)
        config.optimizer.update(schedule="cosine", cycles=1, warmup=0.03)
        config.augment.update(flips=(0, 1, 2), intensity=0.1)
        config.train.update(steps=1000, log_every=50, checkpoint_every=200, validate_every=0)
        config.predict.keep = (12, 24, 24)
        for task_config in config.tasks.values():
            task_config.batch = 4
    if preset == "demo":
        config.model.levels = 3
        config.train.update(steps=120, log_every=20)
    return config
