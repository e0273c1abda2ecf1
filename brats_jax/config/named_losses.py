"""Losses that a config or the command line can ask for by name, as sums of terms."""

from typing import Any

from ml_collections import ConfigDict

from brats_jax.config.loss_settings import TermSettings
from brats_jax.config.schema import dump_section
from brats_jax.errors import make_unknown_name_error


def _make_recall_terms(wt_weight: float, tc_weight: float, et_weight: float) -> dict[str, Any]:
    weights = {"WT": wt_weight, "TC": tc_weight, "ET": et_weight}
    return {
        f"recall_{region.lower()}": {"fn": "recall", "on": region, "weight": weight}
        for region, weight in weights.items()
    }


_COMBINED_DICE = {"dice": {"on": ("background", "WT", "TC", "ET")}}
_MEAN_DICE = {"on": "regions", "average": True}
_DICE_BCE = {"dice": _MEAN_DICE, "binary_cross_entropy": {"on": "regions"}}
_SINGLE_TERM_LOSSES = (
    *("cross_entropy", "top_k", "focal", "generalised_dice"),
    *("tversky", "focal_tversky", "unified_focal", "lovasz", "sample_dice", "nacl"),
)

NAMED_LOSSES: dict[str, dict[str, Any]] = {
    **{name: {name: {}} for name in _SINGLE_TERM_LOSSES},
    "sliced_dice": {"dice": {}},
    "combined_dice": _COMBINED_DICE,
    "hl1": {"cross_entropy": {"weight": 20.0}, **_make_recall_terms(0.5, 1.0, 0.5)},
    "hl2": {**_COMBINED_DICE, **_make_recall_terms(0.1, 1.3, 0.5)},
    "dice_ce": {"dice": _MEAN_DICE, "cross_entropy": {}},
    "dice_bce": _DICE_BCE,
    "nnunet": {"sample_dice": {"on": "foreground"}, "cross_entropy": {"average": True}},
    "blob": {"dice": _MEAN_DICE | {"weight": 2.0}, "blob": {"on": "regions"}},
    "inverse_weighting": {"inverse_weighting": {"on": "regions"}},
    "dice_boundary": {
        "dice": _MEAN_DICE | {"weight": (1.0, 0.01)},
        "boundary": {"on": "regions", "weight": (0.01, 1.0)},
    },
    "cc_dice_ce": _DICE_BCE | {"component_dice_ce": {"on": "regions"}},
    "dice_ace": {"dice": _MEAN_DICE, "ace": {"on": "regions"}},
    "soft_dice": {
        "dice_semimetric": {"on": "regions", "weight": 0.75, "smoothing": 0.5},
        "binary_cross_entropy": {"on": "regions", "weight": 0.25},
    },
    "hausdorff": {"dice": _MEAN_DICE, "hausdorff_dt": {"on": "regions", "log": True}},
}


def named_loss(name: str) -> ConfigDict:
    """Returns the terms of the loss `name`: a key of `NAMED_LOSSES`, or `file.py:function`."""
    if ":" in name:
        terms = {name.rpartition(":")[2]: {"fn": name}}
    elif name in NAMED_LOSSES:
        terms = NAMED_LOSSES[name]
    else:
        raise make_unknown_name_error("loss", name, NAMED_LOSSES)
    return ConfigDict(
        {term: dump_section(TermSettings(fn=term)) | spec for term, spec in terms.items()}
    )
