"""Detects predictions that use another label mapping than the one they are read with.

Only voxels that are foreground in both the prediction and the ground truth count, so a tumour at
the wrong position is no evidence. Another mapping must raise one tissue group's Dice severalfold
and lower none, which does not happen for a prediction that is only inaccurate.
"""

import numpy as np
from jaxtyping import Float, Int

from brats_jax.data.grids import find_bounding_box
from brats_jax.data.scans import Labels
from brats_jax.errors import make_unknown_name_error
from brats_jax.labels import (
    CAVITY,
    CYST,
    ENHANCING,
    IGNORE_INDEX,
    NECROSIS,
    NON_ENHANCING,
    OEDEMA,
    RELEASES,
    LabelSchema,
    Release,
    get_foreground_mask,
)

ConfusionCounts = Int[
    np.ndarray, "value group"
]  # Voxels by predicted label value and true tissue group.
# nnU-Net's converters label BraTS as the Decathlon does.
LABEL_MAPPINGS = RELEASES | {"nnunet": RELEASES["decathlon"]}
PERMISSIVE_MAPPING = RELEASES["2015"]  # Has every label value that any release uses.
_DISTINCT_MAPPINGS = ("2021", "2023-gli", "nnunet", "2024-gli", "2024-ped", "2015")
_LABEL_VALUE_COUNT = 5
_TISSUE_GROUPS = {
    "oedema": (OEDEMA,),
    "non-enhancing core": (NON_ENHANCING, NECROSIS, CYST),
    "enhancing tumour": (ENHANCING,),
    "cavity": (CAVITY,),
}
_MIN_VOXELS = 50  # For a group or a label value to count.
_MIN_DICE = 0.5  # Of the improved group.
_MIN_DICE_RATIO = 4  # By which that group improves.
_MAX_DICE_DROP = 0.1  # In any other group.


def get_label_mapping(name: str) -> Release:
    """Returns the label mapping that `--predictions_release` calls `name`."""
    if name.lower() not in LABEL_MAPPINGS:
        raise make_unknown_name_error("--predictions_release", name, LABEL_MAPPINGS)
    return LABEL_MAPPINGS[name.lower()]


def translate_labels(labels: Labels, source: LabelSchema, target: LabelSchema) -> Labels:
    """Returns `labels`, which index the tissues of `source`, as indices into those of `target`.

    Ignored voxels stay ignored.
    """
    lookup_table = np.full(IGNORE_INDEX + 1, IGNORE_INDEX, np.uint8)
    lookup_table[: len(source.tissues)] = target.get_label_lookup(source.tissues)
    box, result = find_bounding_box(labels), np.zeros_like(labels)
    result[box] = lookup_table[labels[box]]
    return result


def is_checkable_mapping(release: Release) -> bool:
    """Returns whether `release` has BraTS's regions and only label values from 0 to 4."""
    return release.scheme.is_brats and max(release.numbers) < _LABEL_VALUE_COUNT


def count_confusions(
    predicted: Labels, assumed: Release, ground_truth: Labels, release: Release
) -> ConfusionCounts:
    """Returns the confusion counts of `predicted` and `ground_truth`, where both are foreground.

    `predicted` was read with the mapping `assumed`, and `ground_truth` with `release`.
    """
    overlap = get_foreground_mask(predicted) & get_foreground_mask(ground_truth)
    counts = np.zeros((_LABEL_VALUE_COUNT, len(release.scheme.tissues)), int)
    np.add.at(counts, (np.array(assumed.numbers)[predicted[overlap]], ground_truth[overlap]), 1)
    return counts @ _build_group_matrix(release)


def suggest_label_mapping(counts: ConfusionCounts, assumed: Release) -> str | None:
    """Returns a message naming a mapping that fits `counts` much better than `assumed`, or None."""
    value_totals = counts.sum(axis=1)
    if np.count_nonzero(value_totals >= _MIN_VOXELS) < 2:
        return None  # A mask with one label fits whichever tissue is largest.
    assumed_dice, is_large = _compute_group_dice(counts, assumed), counts.sum(axis=0) >= _MIN_VOXELS
    candidates = {}
    for name in _DISTINCT_MAPPINGS:
        dice = _compute_group_dice(counts, LABEL_MAPPINGS[name])
        has_all_values = set(np.flatnonzero(value_totals)) <= set(LABEL_MAPPINGS[name].numbers)
        is_better = is_large & (dice >= _MIN_DICE) & (dice >= _MIN_DICE_RATIO * assumed_dice)
        is_worse = is_large & (assumed_dice - dice > _MAX_DICE_DROP)
        if has_all_values and is_better.any() and not is_worse.any():
            candidates[name] = dice
    if not candidates:
        return None
    name = max(candidates, key=lambda name: candidates[name].sum())
    group = int(np.argmax(candidates[name] - assumed_dice))
    return (
        f"The predictions' labels fit --predictions_release={name} better than the mapping of "
        f"{assumed.name}: within the tumour, the Dice of the {list(_TISSUE_GROUPS)[group]} goes "
        f"from {assumed_dice[group]:.2f} to {candidates[name][group]:.2f}."
    )


def _build_group_matrix(release: Release) -> Int[np.ndarray, "label group"]:
    columns = [np.isin(release.scheme.tissues, group) for group in _TISSUE_GROUPS.values()]
    return np.stack(columns, 1).astype(int)


def _compute_group_dice(counts: ConfusionCounts, mapping: Release) -> Float[np.ndarray, " group"]:
    confusion = _build_group_matrix(mapping).T @ counts[list(mapping.numbers)]
    sizes = confusion.sum(axis=1) + counts.sum(axis=0)
    return 2 * confusion.diagonal() / np.maximum(sizes, 1)
