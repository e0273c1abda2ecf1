"""Estimates the head's shape from intensities alone, so it holds where a brain mask has failed."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from brats_jax.data.formats import itk
from brats_jax.prepare import images

SPACING_MM = 3
CLOSING_RADIUS_MM = 9  # Bone and sinuses are as dark as air.
OPENING_RADIUS_MM = 40  # A ball of this radius fits into no nose, lip or ear.
SCALP_MM = 12
CRANIUM_HEIGHT_MM = 125  # From the top of the head down to the jaw and the neck.


def compute_depth_map(image: sitk.Image) -> sitk.Image:
    """Returns each point's depth in mm inside the morphological opening of the head in `image`."""
    coarse = images.downsample_image(image, SPACING_MM)
    coarse_grid = itk.get_grid(coarse)
    grid = images.make_enclosing_grid(images.get_corners(coarse_grid), coarse_grid, SPACING_MM)
    values = images.resample_image(coarse, grid, extrapolate=True)
    # Background is added around the head, but not above or below, where a stack of slices ends.
    padding = CLOSING_RADIUS_MM // SPACING_MM + 1
    tissue = np.pad(values >= values.mean(), [(padding, padding), (padding, padding), (0, 0)])
    in_plane = ndimage.generate_binary_structure(2, 1)[..., None]
    solid = ndimage.binary_fill_holes(_compute_distance(tissue) <= CLOSING_RADIUS_MM, in_plane)
    depth = _compute_distance(~solid) - CLOSING_RADIUS_MM
    radius = min(OPENING_RADIUS_MM, 0.6 * depth.max())
    opened = radius - _compute_distance(depth >= radius)
    return images.to_image(opened[padding:-padding, padding:-padding].astype(np.float32), grid)


def estimate_brain_mask(depth_map: sitk.Image) -> sitk.Image:
    """Returns 1 in the upper head without its scalp, which moves rigidly with the brain."""
    depth = images.to_array(depth_map)
    inside = depth >= min(SCALP_MM, depth.max())
    top = np.flatnonzero(inside.any((0, 1)))[-1]
    inside[..., : max(0, top - CRANIUM_HEIGHT_MM // SPACING_MM)] = False
    return images.to_image(inside.astype(np.float32), itk.get_grid(depth_map))


def _compute_distance(mask: np.ndarray) -> np.ndarray:
    return SPACING_MM * ndimage.distance_transform_edt(~mask)
