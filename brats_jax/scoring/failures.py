"""Locates the lesions that lower a lesion-wise score."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from brats_jax.data.grids import Box, Grid
from brats_jax.scoring.lesions import LesionIds, Lesions
from brats_jax.scoring.rules import Rules
from brats_jax.scoring.scores import Labels, make_region_pairs, match_lesions

VoxelCoordinates = Int[np.ndarray, "voxel 3"]  # As depth, height and width in the oriented scan.
WEAK_MATCH_DICE = 0.5


class FailedLesion(NamedTuple):
    """A false positive, a false negative or a poor match."""

    kind: str  # "false", "missed", or "weak" for a true positive with a low Dice.
    voxels: VoxelCoordinates
    dice: float = 0.0


@dataclasses.dataclass(frozen=True)
class LesionErrors:
    """One region's lesions, as its scores count them."""

    true_positive_dice: Sequence[float]
    failures: Sequence[FailedLesion]  # Within each kind, the largest first.


def find_lesion_errors(
    predicted: Labels, ground_truth: Labels, tissues: Sequence[str], grid: Grid, rules: Rules
) -> dict[str, LesionErrors]:
    """Returns the errors in each region of `rules`.

    `predicted` and `ground_truth` are indices into `tissues`, in the oriented order of `grid`.
    """
    file_order = grid.unorient_array(predicted), grid.unorient_array(ground_truth)
    result = {}
    for name, pair, box in make_region_pairs(*file_order, tissues, grid.file_spacing, rules):
        matches = match_lesions(pair, rules.regions[name], rules)
        is_weak = matches.dice < WEAK_MATCH_DICE
        failures = []
        for kind, source, ids, dice in [
            (
                "missed",
                pair.ground_truth,
                matches.false_negatives,
                np.zeros(len(matches.false_negatives)),
            ),
            ("weak", pair.ground_truth, matches.true_positives[is_weak], matches.dice[is_weak]),
            (
                "false",
                pair.predicted,
                matches.false_positives,
                np.zeros(len(matches.false_positives)),
            ),
        ]:
            entries = zip(_get_coordinates(source, ids, box, grid), dice.tolist(), strict=True)
            failures += sorted(
                (FailedLesion(kind, *entry) for entry in entries), key=lambda f: -len(f.voxels)
            )
        result[name] = LesionErrors(matches.dice.tolist(), failures)
    return result


def _get_coordinates(
    lesions: Lesions, ids: LesionIds, box: Box, grid: Grid
) -> list[VoxelCoordinates]:
    if not len(ids):
        return []
    voxel_ids = lesions.get_ids_at(lesions.voxels)
    selected = np.flatnonzero(np.isin(voxel_ids, ids))
    selected = selected[np.argsort(voxel_ids[selected], kind="stable")]
    crop_indices, shape = (
        np.unravel_index(lesions.voxels[selected], lesions.mask.shape),
        grid.oriented_shape,
    )
    axes = (np.broadcast_to(indices, shape) for indices in np.indices(shape, sparse=True))
    voxels = np.stack([grid.unorient_array(axis)[box][crop_indices] for axis in axes], axis=1)
    starts = np.searchsorted(voxel_ids[selected], ids)
    return [voxels[start : start + n] for start, n in zip(starts, lesions.sizes[ids], strict=True)]
