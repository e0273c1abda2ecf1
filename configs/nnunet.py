"""nnU-Net's 3-D recipe for BraTS (Isensee et al., 2021). docs/recipe.md lists where it differs."""

from ml_collections import ConfigDict

from brats_jax.config import base_config, named_loss, task


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = base_config()
    config.model = dict(name="nnunet", width=32, widest=320, levels=6, deep_supervision=True)
    config.tasks.main = task(target="regions", batch=2, centres={"brain": 2 / 3, "tumour": 1 / 3})
    config.tasks.main.loss = named_loss("nnunet")
    config.data.update(patch=(128, 128, 128), inside=True, pool=64)
    config.augment.update(flips=(0, 1, 2), rotation=30.0, zoom=0.4, warp_share=0.36, intensity=0.1)
    config.augment.extra = {
        "noise": dict(share=0.1, strength=0.3),
        "blur": dict(share=0.2),
        "thick_slices": dict(share=0.25, thickest=2),
        "gamma": dict(share=0.3),
    }
    config.optimizer.update(name="sgd", rate=1e-2, momentum=0.99, nesterov=True, clip_norm=12.0)
    config.optimizer.update(weight_decay=3e-5, schedule="polynomial")
    config.optimizer.decay_on = ("hidden", "output", "scale", "shift", "bias")
    config.train.update(steps=250_000, log_every=250, checkpoint_every=2500, validate_every=25_000)
    config.train.deep_supervision = "nnunet"
    config.predict.update(tile=(128, 128, 128), overlap=0.5, flips=(0, 1, 2))

    if preset in ("quick", "demo"):
        config.model.update(width=8, widest=64, levels=4)
        config.data.update(patch=(48, 48, 48), pool=32)
        config.train.update(steps=1200, log_every=50, checkpoint_every=400, validate_every=0)
        config.predict.update(tile=(48, 48, 48), overlap=0.25, flips=())
    if preset == "demo":
        config.data.patch = config.predict.tile = (32, 32, 32)
        config.train.update(steps=300, log_every=20)
    return config
