"""FEN + MSFFN with the second hybrid loss (Huang et al., 2021), on axial slices."""

from ml_collections import ConfigDict

from brats_jax.config import base_config, named_loss, task


def get_config(preset: str = "paper") -> ConfigDict:
    """Returns the config for `preset`: "paper", "quick" or "demo"."""
    config = base_config()
    config.model = dict(name="fen_msffn", width=16, levels=5, fusing_width=64, dropout=0.1)
    config.tasks.main = task(batch=40, centres={"slices": 1.0}, loss=named_loss("hl2"))
    config.data.patch = (1, 176, 176)
    config.augment.update(flips=(1, 2), turns=True)
    config.optimizer.update(name="adam", schedule="triangular", cycles=10)
    config.optimizer.update(lowest_rate=1e-6, rate=1e-3)
    config.train.update(steps=40_000, log_every=50, checkpoint_every=1000, validate_every=4000)
    config.predict.update(tile=(1, 0, 0), postprocess="none")

    if preset in ("quick", "demo"):
        config.model.update(fusing_width=16, dropout=0.0)
        centres = {"brain": 0.5, "tumour": 0.25, "core": 0.25}
        config.tasks.main = task(batch=16, centres=centres, loss=named_loss("dice_ce"))
        config.data.update(patch=(1, 80, 80), inside=True)
        config.augment.intensity = 0.1
        config.optimizer.update(name="muon", rate=1e-2, weight_decay=0.01)
        config.optimizer.update(schedule="cosine", cycles=1, warmup=0.03)
        config.train.update(steps=1400, checkpoint_every=500, validate_every=0)
        config.predict.postprocess = "auto"
    if preset == "demo":
        config.data.patch = (1, 48, 48)
        config.train.update(steps=200, log_every=20)
    return config
