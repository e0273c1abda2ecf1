"""One region's predicted and true lesions, with the intermediate results that scores share."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from brats_jax.scoring import surfaces
from brats_jax.scoring.distances import LesionSurface, SurfaceDistances
from brats_jax.scoring.lesions import LesionIds, Lesions, count_pairs
from brats_jax.scoring.metrics import LESION_MEANS
from brats_jax.scoring.overlap import Mask
from brats_jax.scoring.surfaces import Spacing, Surface


class LesionRecord(NamedTuple):
    """A true lesion or a false positive. The field names are columns of `lesions.csv`."""

    volume_mm3: float
    status: str  # "tp", "fp" or "fn".
    dice: float


class LesionMatches(NamedTuple):
    """The outcome of matching one region's lesions."""

    true_positives: LesionIds  # Ids of true lesions.
    dice: Float[np.ndarray, " match"]  # Of each true positive.
    false_positives: LesionIds  # Ids of predicted lesions.
    false_negatives: LesionIds  # Ids of true lesions.

    @property
    def counts(self) -> dict[str, int]:
        """The number of lesions of each outcome, by column name."""
        ids = {
            "lesion_tp": self.true_positives,
            "lesion_fp": self.false_positives,
            "lesion_fn": self.false_negatives,
        }
        return {name: len(lesions) for name, lesions in ids.items()}


@dataclasses.dataclass(frozen=True)
class RegionPair:
    """The predicted and the true lesions of one region. `spacing` is in millimetres."""

    predicted: Lesions
    ground_truth: Lesions
    spacing: Spacing
    grid_shape: tuple[int, ...]  # Of the files. The lesions lie in a crop.
    penalty: float  # The distance that is assigned to a miss.

    @functools.cached_property
    def voxel_distances(self) -> SurfaceDistances:
        """Between surface voxels, for NSD and the pooled HD95."""
        return self._build_distances(surfaces.extract_voxel_surface)

    @functools.cached_property
    def corner_distances(self) -> SurfaceDistances:
        """Between voxel corners, for the area-weighted HD95."""
        return self._build_distances(surfaces.extract_corner_surface)

    @functools.cached_property
    def overlaps(self) -> tuple[Int[np.ndarray, "pair 2"], Int[np.ndarray, " pair"]]:
        """The (true id, predicted id) pairs that overlap, and the voxel count of each."""
        intersection = self.ground_truth.voxels[
            self.predicted.mask.ravel()[self.ground_truth.voxels]
        ]
        return count_pairs(
            self.ground_truth.get_ids_at(intersection), self.predicted.get_ids_at(intersection)
        )

    @functools.cached_property
    def dilated_overlaps(self) -> Int[np.ndarray, "pair 2"]:
        """The (true id, predicted id) pairs that overlap after dilating the true lesion."""
        voxels = self.predicted.voxels
        return count_pairs(self.ground_truth.get_ids_at(voxels), self.predicted.get_ids_at(voxels))[
            0
        ]

    def get_true_volumes(self, ids: LesionIds) -> Float[np.ndarray, " lesion"]:
        """Returns the volumes of the true lesions `ids`, in cubic millimetres."""
        return self.ground_truth.sizes[ids] * math.prod(self.spacing)

    def list_lesions(self, matches: LesionMatches) -> list[LesionRecord]:
        """Returns a record of each lesion that `matches` counts."""
        voxel_mm3 = math.prod(self.spacing)
        groups = {
            "tp": (self.ground_truth.sizes[matches.true_positives], matches.dice.tolist()),
            "fn": (self.ground_truth.sizes[matches.false_negatives], itertools.repeat(0.0)),
            "fp": (self.predicted.sizes[matches.false_positives], itertools.repeat(0.0)),
        }
        return [
            LesionRecord(size * voxel_mm3, status, dice)
            for status, (sizes, dice_scores) in groups.items()
            for size, dice in zip(sizes.tolist(), dice_scores, strict=False)
        ]

    def replace_spacing(self, spacing: Spacing) -> RegionPair:
        """Returns the same lesions with the voxel size `spacing`."""
        return self if spacing == self.spacing else dataclasses.replace(self, spacing=spacing)

    def average_lesion_scores(
        self, match_scores: Sequence[Sequence[float]], failure_count: int
    ) -> dict[str, float]:
        """Returns the means of (Dice, HD95, NSD) over `match_scores` and `failure_count` misses."""
        scores = [*match_scores, *[(0.0, self.penalty, 0.0)] * failure_count]
        means = np.mean(scores, axis=0).tolist() if scores else (1.0, 0.0, 1.0)
        return dict(zip(LESION_MEANS, means, strict=True))

    def _build_distances(
        self, extract_surface: Callable[[Mask, Spacing], Surface]
    ) -> SurfaceDistances:
        predicted, ground_truth = (
            LesionSurface(extract_surface(lesions.mask, self.spacing), lesions, self.spacing)
            for lesions in (self.predicted, self.ground_truth)
        )
        return SurfaceDistances(predicted, ground_truth)
