"""The best segmentation for the compute that we know of: start here.

A 3-D U-Net that works at half the resolution, with a thin path at full resolution. It trains
with a sequence blanked now and then, so it can also predict a case that lacks one.
docs/recipe.md has the evidence. `full` has not been tried on a whole release.
"""

from ml_collections import ConfigDict

from brats_jax.config import base_config, named_loss, task

AUGMENTATION_PROBABILITIES = {
    "gamma": 0.2,
    "bias_field": 0.2,
    "noise": 0.15,
    "blur": 0.1,
    "thick_slices": 0.2,
    "enhancement": 0.5,
}
MIN_CONFIDENT_VOLUMES_MM3 = {"WT": 250, "TC": 80, "ET": 80}


def get_config(preset: str = "full") -> ConfigDict:
    """Returns the config for `preset`: "full", "quick" or "demo"."""
    config = base_config()
    config.model = dict(name="unet", width=64, widest=384, levels=5, rank=3)
    config.model.update(folded=True, deep_supervision=True)
    centres = {"brain": 0.5, "lesions": 0.25, "core": 0.25}
    config.tasks.main = task(target="regions", batch=4, centres=centres)
    config.tasks.main.loss = named_loss("dice_bce")
    config.data.update(patch=(128, 128, 128), inside=True, pool=64)
    config.augment.update(flips=(0, 1, 2), intensity=0.2, drop_sequences=0.15)
    config.augment.update(rotation=25.0, zoom=0.25, warp_share=0.4, paste=0.15)
    config.augment.extra = {name: dict(share=p) for name, p in AUGMENTATION_PROBABILITIES.items()}
    config.optimizer.update(name="muon", rate=2e-3, weight_decay=0.05, warmup=0.03)
    config.train.update(steps=32_000, log_every=100, checkpoint_every=2000, validate_every=8000)
    config.predict.update(tile=(160, 192, 160), overlap=0.25, flips=(0, 1, 2))
    config.predict.specks.regions = {
        region: dict(largest=1000, sure_part=volume)
        for region, volume in MIN_CONFIDENT_VOLUMES_MM3.items()
    }

    if preset in ("quick", "demo"):
        config.model.update(width=16, widest=64, levels=4)
        config.data.update(patch=(64, 64, 64), pool=32)
        config.optimizer.update(rate=1e-2)
        config.train.update(steps=2000, log_every=50, checkpoint_every=500, validate_every=0)
        config.predict.update(tile=(96, 192, 160), overlap=0.1, flips=(1, 2))
    if preset == "demo":
        config.data.patch = (32, 32, 32)
        config.train.update(steps=300, log_every=20)
        config.predict.update(tile=(64, 96, 80), flips=())
    return config
