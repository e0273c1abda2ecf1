"""Selects the slices of a case that show its segmentation errors."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from brats_jax.reporting.overlays import SlicePosition, find_largest_slice
from brats_jax.scoring.failures import VoxelCoordinates
from brats_jax.scoring.overlap import Mask

MAX_SLICE_COUNT = 40
MIN_SLICE_GAP = 8  # Between a region's two worst axial slices.


class RegionErrors(NamedTuple):
    """One region's ground truth, its predictions, and their failed lesions."""

    ground_truth: Mask
    predictions: Sequence[Mask]
    lesions: Sequence[VoxelCoordinates]


def select_slices(regions: Sequence[RegionErrors], axes: Sequence[int]) -> list[SlicePosition]:
    """Returns the slices along `axes` with most wrong voxels, then one for each failed lesion."""
    worst_slices = [list(_find_worst_slices(region, axes)) for region in regions]
    positions = list(dict.fromkeys(interleave_lists(worst_slices)))
    for voxels in interleave_lists([region.lesions for region in regions]):
        areas = np.bincount(voxels[:, 0])
        # A slice shows a lesion only if it has at least half of the largest cross-section.
        if not any((0, depth) in positions for depth in np.flatnonzero(areas >= areas.max() / 2)):
            positions.append((0, int(areas.argmax())))
    return positions[:MAX_SLICE_COUNT] or [(0, find_largest_slice(regions[0].ground_truth, 0))]


def interleave_lists[T](lists: Sequence[Sequence[T]]) -> Iterator[T]:
    """Yields the first item of each of `lists`, then the second of each, and so on."""
    return (item for items in itertools.zip_longest(*lists) for item in items if item is not None)


def _find_worst_slices(region: RegionErrors, axes: Sequence[int]) -> Iterator[SlicePosition]:
    first, *others = region.predictions
    if others and (disagreement := np.logical_or.reduce([first ^ mask for mask in others])).any():
        yield 0, find_largest_slice(disagreement, 0)
    errors = np.logical_or.reduce(
        [region.ground_truth ^ predicted for predicted in region.predictions]
    )
    if not errors.any():
        errors = region.ground_truth.copy()
    if errors.any():
        yield from ((axis, find_largest_slice(errors, axis)) for axis in axes)
        worst_index = find_largest_slice(errors, 0)
        errors[max(worst_index - MIN_SLICE_GAP, 0) : worst_index + MIN_SLICE_GAP] = False
        if errors.any():
            yield 0, find_largest_slice(errors, 0)
