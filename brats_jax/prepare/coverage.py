"""Measures how much of the brain each sequence covers."""

import numpy as np
from scipy import ndimage

from brats_jax.data.formats import itk
from brats_jax.prepare import images, masks
from brats_jax.prepare.alignment import AlignedCase, find_rough_brain
from brats_jax.prepare.brain_mask import Mask

MIN_COVERAGE = 0.7
# A plane that cuts 30% off an ellipsoid has 92% of the area of its largest parallel section.
MAX_CUT_RATIO = 0.92
MIN_SECTION_CM2 = 50  # Anything smaller is a crop, whose shape says nothing.


def measure_coverage(aligned: AlignedCase, mask: Mask) -> dict[str, float]:
    """Returns the fraction of the brain that each sequence covers.

    For a registered sequence, the brain is `mask`. That ends with the reference's view, so for the
    reference it is the brain in each of the other sequences.
    """
    reference, *others = aligned.values
    coverage, is_cut = {reference: 1.0}, measure_cut_area(mask, aligned.view_mask) > 0
    for name in others:
        inside = aligned.values[name][::2, ::2, ::2][mask[::2, ::2, ::2]]
        coverage[name] = float(np.mean(inside != 0)) if inside.size else 1.0
        if name in aligned.failed_sequences or not (is_cut or aligned.is_stripped):
            continue
        brain, depth_map = find_rough_brain(aligned.scans[name])
        if depth_map is None and aligned.is_stripped:
            covered, grid = aligned.rough_brain_mask, aligned.grid
        else:  # A rough mask is larger than the brain, so only the view's extent is comparable.
            grid = aligned.scan_grids[reference]
            covered = np.ones(grid.shape, bool)
        outside = masks.measure_fraction_outside(
            images.to_array(brain), itk.get_grid(brain), covered, grid, aligned.get_transform(name)
        )
        coverage[reference] = min(coverage[reference], 1 - outside)
    return coverage


def measure_cut_area(mask: Mask, view_mask: Mask) -> int:
    """Returns the area in cm² over which `view_mask` ends inside `mask`. Voxels are 1 mm."""
    mask, view_mask = mask[::2, ::2, ::2], view_mask[::2, ::2, ::2]
    return round(0.04 * np.count_nonzero(mask & ~ndimage.binary_erosion(view_mask)))


def is_cut_near_centre(mask: Mask, view_mask: Mask) -> bool:
    """Returns whether the shape of `mask` alone shows that `view_mask` has under `MIN_COVERAGE`.

    Voxels are 1 mm. It needs no other sequence, all of which can be cut alike.
    """
    mask, view_mask = mask[::2, ::2, ::2], view_mask[::2, ::2, ::2]
    cut = mask & ~ndimage.binary_erosion(view_mask)
    for plane_axes in ((0, 1), (0, 2), (1, 2)):
        largest_section = mask.sum(plane_axes).max()
        is_brain_sized = 0.04 * largest_section > MIN_SECTION_CM2
        if is_brain_sized and cut.sum(plane_axes).max() > MAX_CUT_RATIO * largest_section:
            return True
    return False
