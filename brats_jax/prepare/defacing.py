"""Decides which voxels of an aligned case a QC image may show, so that it shows no face."""

import numpy as np
import SimpleITK as sitk

from brats_jax.data.formats import itk
from brats_jax.data.grids import find_bounding_box
from brats_jax.prepare import head_mask, images
from brats_jax.prepare.alignment import AlignedCase, is_skull_stripped
from brats_jax.prepare.brain_mask import Mask, Values

MIN_DEPTH_MM = 6  # Below the skin.
FOREHEAD_HEIGHT_MM = 65  # From the top of the head.


def deface_case(aligned: AlignedCase, valid_mask: Mask | None) -> tuple[dict[str, Values], Mask]:
    """Returns the sequences of `aligned`, and the mask outside of which nothing may be displayed.

    Near the eyes, only the inside of `valid_mask` is displayed: a brain mask that has passed QC.
    """
    display_mask, values = np.ones(aligned.grid.shape, bool), dict(aligned.values)
    brain = np.False_ if valid_mask is None else valid_mask
    if aligned.depth_map is not None:
        deep = images.resample_image(aligned.depth_map, aligned.grid) > MIN_DEPTH_MM
        display_mask = deep & (~_find_face_region(deep, spacing_mm=1) | brain)
    # The reference cannot locate another sequence's face if it has none, or is not aligned with it.
    for name in aligned.registrations if aligned.is_stripped else aligned.failed_sequences:
        if not is_skull_stripped(scan := aligned.scans[name]):
            is_visible = aligned.resample_mask(_compute_display_mask(scan), name)
            if name not in aligned.failed_sequences:
                is_visible |= brain
            values[name] = np.where(is_visible, values[name], 0)
    return values, display_mask


def _compute_display_mask(scan: sitk.Image) -> sitk.Image:
    depth_map = head_mask.compute_depth_map(scan)
    deep = images.to_array(depth_map) > MIN_DEPTH_MM
    is_visible = deep & ~_find_face_region(deep, head_mask.SPACING_MM)
    return images.to_image(is_visible.astype(np.float32), itk.get_grid(depth_map))


def _find_face_region(head: Mask, spacing_mm: int) -> Mask:
    """Returns the anterior third of `head` below the forehead. The axes are in LPS order."""
    _, posterior, superior = find_bounding_box(head)
    region = np.zeros_like(head)
    brow = max(0, superior.stop - FOREHEAD_HEIGHT_MM // spacing_mm)
    region[:, : (2 * posterior.start + posterior.stop) // 3, :brow] = True
    return region
