"""The config of a fine-tuning run: its parent's, with a short schedule that suits few cases."""

import math
from typing import Any

import jax
import numpy as np

from brats_jax.config.loading import load_settings
from brats_jax.config.named_losses import named_loss
from brats_jax.config.schema import dump_section, parse_section
from brats_jax.config.settings import Settings
from brats_jax.models.network import Variables
from brats_jax.runs.members import Member

MINUTES = 2.5
MIN_STEPS = 100
MAX_STEPS_PER_CASE = 100
RELATIVE_LEARNING_RATE = 0.02  # Of the kernels' RMS.
MIN_PATIENTS_FOR_FIVE_FOLDS = 10
# For an export, which stores no batch size.
VOXELS_PER_BATCH, MIN_BATCH, MAX_BATCH = 2**20, 2, 16
LARGE_PATCH_VOXELS = 2**22  # Above it, patches run one at a time and recompute activations.
_INHERITED_TRAIN_KEYS = "precision", "remat", "accumulate", "deep_supervision"


def inherit_settings(parent: Member) -> Settings:
    """Returns the settings for fine-tuning `parent`, before the data and the device are known.

    The model, heads, patch, spacing and tiles are its own. All its tasks train from the start.
    An export stores no recipe, so it gets that of `recommended`.
    """
    config, recipe = dump_section(parent.settings), load_settings("recommended:quick")
    if parent.is_exported:
        config["tasks"] = _create_tasks(parent.settings, recipe)
        config["data"]["inside"] = recipe.data.inside
        if math.prod(parent.settings.data.patch) > LARGE_PATCH_VOXELS:
            config["train"].update(remat=True, accumulate=MIN_BATCH)
    for task in config["tasks"].values():
        task.update(start=0.0, stop=1.0)
    config["data"].update(fold=None, max_train_cases=0)
    config["predict"]["thresholds"] = {}  # Training changes the calibration.
    config["augment"] = _merge_augmentations(parent.settings, recipe)
    config["optimizer"] = dict(name="muon", schedule="cosine", warmup=0.05)
    config["train"] = {key: config["train"][key] for key in _INHERITED_TRAIN_KEYS}
    config["train"].update(log_every=25, checkpoint_every=100, validation_losses=0)
    config["train"].update(validate_at_start=True, fit_thresholds=True)
    return parse_section(Settings, config)


def choose_learning_rate(variables: Variables) -> float:
    """Returns the peak learning rate for the parent's `variables`, to two significant digits.

    A Muon update's RMS is proportional to the rate. A rate in proportion to the kernels' median
    RMS so changes any network by the same fraction, however it was trained.
    """
    kernels = [array for array in jax.tree.leaves(variables["params"]) if array.ndim > 1]
    rms = np.median([np.sqrt(np.mean(np.square(k, dtype=np.float64))) for k in kernels] or [1])
    return float(f"{RELATIVE_LEARNING_RATE * rms:.2g}")


def choose_fold_count(patient_count: int) -> int:
    """Returns `data.folds`: a fifth of the patients validate, and of fewer than ten only one."""
    return 5 if patient_count >= MIN_PATIENTS_FOR_FIVE_FOLDS else max(2, patient_count)


def choose_duration(training_case_count: int) -> dict[str, Any]:
    """Returns the `minutes` and `step_limits` of `train_model` for this many training cases."""
    max_steps = max(MIN_STEPS, MAX_STEPS_PER_CASE * training_case_count)
    return {"minutes": MINUTES, "step_limits": (MIN_STEPS, max_steps)}


def _create_tasks(parent: Settings, recipe: Settings) -> dict[str, Any]:
    """Returns the `tasks` section for the heads of `parent`, which is from an export."""
    batch = min(max(VOXELS_PER_BATCH // math.prod(parent.data.patch), MIN_BATCH), MAX_BATCH)
    if len(parent.tasks) > 1:
        templates = dump_section(load_settings("omnet:quick"))["tasks"]
    else:
        ((name, target),) = parent.targets.items()
        loss = {"regions": "dice_bce", "enhancing": "cross_entropy"}.get(target, "dice_ce")
        templates = {
            name: dump_section(recipe.tasks["main"]) | {"loss": named_loss(loss).to_dict()}
        }
    return {
        name: templates[name] | {"target": target, "batch": batch, "borrow_from": ()}
        for name, target in parent.targets.items()
    }


def _merge_augmentations(parent: Settings, recipe: Settings) -> dict[str, Any]:
    """Returns the augmentation of `parent`, with that of `recipe` wherever it has none.

    Flips and sequence dropout stay its own: a short run cannot teach a network those.
    """
    own, defaults = dump_section(parent.augment), dump_section(recipe.augment)
    merged = defaults | dump_section(parent.augment, exclude_defaults=True)
    merged["extra"] = defaults["extra"] | own["extra"]
    return merged | {key: own[key] for key in ("flips", "drop_sequences")}
