"""Resampling of a user's ground truth or brain mask, and the sequence that it was drawn on."""

from collections.abc import Mapping

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine

from brats_jax.data.grids import GRID_TOLERANCE_MM, Grid, find_bounding_box
from brats_jax.prepare import images
from brats_jax.prepare.raw_cases import REFERENCE_ORDER


def find_source_sequence(mask_grid: Grid, grids: Mapping[str, Grid]) -> str | None:
    """Returns the sequence in `grids` whose voxels `mask_grid` shares, reordered or cropped."""
    indices = np.array([(0, 0, 0), *np.eye(3), np.subtract(mask_grid.shape, 1)])
    points = apply_affine(mask_grid.affine, indices)

    def shares_voxels(grid: Grid) -> bool:
        indices = apply_affine(np.linalg.inv(grid.affine), points)
        error_mm = (np.abs(indices - np.rint(indices)) * grid.file_spacing).max()
        return error_mm < 2 * GRID_TOLERANCE_MM and np.allclose(
            mask_grid.spacing, grid.spacing, 0.01
        )

    names = [name for name in REFERENCE_ORDER if name in grids]
    exact = [
        name
        for name in names
        if not mask_grid.inherit_position(grids[name]).describe_mismatch(grids[name])
    ]
    return next(iter(exact or [name for name in names if shares_voxels(grids[name])]), None)


def resample_labels(
    labels: np.ndarray, source: Grid, target: Grid, transform: sitk.Transform = images.IDENTITY
) -> np.ndarray:
    """Returns the (x, y, z) `labels` on `target`. `transform` maps `target` to `source`.

    Each voxel takes the label that covers most of it. That is slow, so only the labels' bounding
    box is interpolated.
    """
    result = np.zeros(target.shape[:3], labels.dtype, order="F")
    if not labels.any():
        return result
    corners = images.transform_points(images.get_corners(source, labels), transform.GetInverse())
    indices = apply_affine(np.linalg.inv(target.affine), corners)
    low = np.floor(indices.min(0)).astype(int).clip(0, target.shape[:3])
    high = np.ceil(indices.max(0) + 1).astype(int).clip(0, target.shape[:3])
    if (low < high).all():
        box = tuple(map(slice, low, high))
        image, grid = images.to_image(labels, source), images.crop_grid(target, box)
        result[box] = images.resample_image(
            image, grid, transform, interpolator=sitk.sitkLabelLinear
        )
    return result


def measure_fraction_outside(
    labels: np.ndarray, source: Grid, mask: np.ndarray, target: Grid, transform: sitk.Transform
) -> float:
    """Returns the fraction of the nonzero `labels` on `source` that lie outside `mask` on `target`.

    `transform` maps `target` to `source`.
    """
    box = find_bounding_box(labels)
    if not (is_labelled := labels[box] != 0).any():
        return 0.0
    image = images.to_image(mask.astype(np.float32), target)
    inside = images.resample_image(image, images.crop_grid(source, box), transform.GetInverse())
    return float(np.mean(inside[is_labelled] < 0.25))  # A thick boundary voxel is partly inside.
