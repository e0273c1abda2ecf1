"""Decides which pixels of a scan that is not skull-stripped may be displayed.

The rule uses one axial slice only, so it also holds for crops and training patches.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool
from scipy import ndimage

SliceMask = Bool[np.ndarray, "row column"]
MAX_LESION_DISTANCE_MM = 25
MIN_DEPTH_MM = 10
_DENOISING_RADIUS_MM = 1.5


def compute_display_mask(
    tissue: SliceMask, lesions: SliceMask, spacing: Sequence[float]
) -> SliceMask:
    """Returns the pixels that are near `lesions` and deep inside the outline of `tissue`.

    `spacing` is the (row, column) pixel size in millimetres.
    """

    def get_filter_size(radius_mm: float) -> list[int]:
        return [2 * math.ceil(radius_mm / pixel_mm) + 1 for pixel_mm in spacing]

    # A majority filter, so that background noise is not taken for skin.
    size = get_filter_size(_DENOISING_RADIUS_MM)
    head = _fill_interior(ndimage.uniform_filter(tissue.astype(np.float32), size) > 0.5)
    is_deep = ndimage.distance_transform_edt(head, spacing) > MIN_DEPTH_MM
    return is_deep & ndimage.maximum_filter(lesions, get_filter_size(MAX_LESION_DISTANCE_MM))


def _fill_interior(tissue: SliceMask) -> SliceMask:
    """Returns the pixels with `tissue` on all four sides. That includes bone, which is dark."""
    interior = np.ones_like(tissue)
    for axis in (0, 1):
        interior &= np.logical_or.accumulate(tissue, axis)
        interior &= np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis)
    return interior
