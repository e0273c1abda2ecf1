"""Renders the image of a case in which a failed registration or brain mask is visible."""

from collections.abc import Mapping

import numpy as np
from PIL import Image
from scipy import ndimage

from brats_jax.data.grids import find_bounding_box, get_box_shape
from brats_jax.prepare.brain_mask import Mask, Values
from brats_jax.reporting import overlays
from brats_jax.reporting.background_slices import PLANES, BackgroundSlices

TILE_PIXELS = 262
MARGIN_MM = 14  # Displayed around the mask, so that brain outside it is visible.
VENTRICLE_OFFSET_MM = (15, 0, 10)  # From the brain's centre, as (depth, height, width).
FLUID_THRESHOLD = 0.8  # Relative to the brain's median.
LEGEND = (
    "Green is the brain mask. Orange outlines the fluid in the first sequence, and should follow "
    "the ventricles and sulci in the others. Red is the ground truth."
)


def render_qc_image(
    sequences: Mapping[str, Values],
    display_mask: Mask,
    brain_mask: Mask,
    ground_truth: np.ndarray | None,
) -> bytes:
    """Returns a PNG with a column for each of `sequences` and a row for each plane.

    The arrays have 1 mm voxels in LPS order, and the reference comes first. Nothing outside
    `display_mask` is drawn. The result is empty if there is nothing to draw.
    """
    subsample = (slice(None, None, 3),) * 3
    display_mask, brain_mask = display_mask.T, brain_mask.T
    focus = brain_mask & display_mask
    if not (focus := focus if focus[subsample].any() else display_mask)[subsample].any():
        return b""
    box = find_bounding_box(focus, MARGIN_MM)
    centre = 3 * np.argwhere(focus[subsample]).mean(0) + VENTRICLE_OFFSET_MM
    samples = {name: values.T[subsample][focus[subsample]] for name, values in sequences.items()}
    whites = {name: 1.1 * np.quantile(values, 0.99) or 1 for name, values in samples.items()}
    reference, *_ = sequences

    def render_row(axis: int) -> list[Image.Image]:
        index = int(np.clip(centre[axis], box[axis].start, box[axis].stop - 1))
        slab = (*box[:axis], slice(index, index + 1), *box[axis + 1 :])
        is_near = ndimage.distance_transform_edt(~focus[slab]) < MARGIN_MM
        visible = is_near & focus[slab].any() & display_mask[slab]
        images = {name: visible * v.T[slab] / whites[name] for name, v in sequences.items()}
        fluid_level = FLUID_THRESHOLD * np.median(samples[reference]) / whites[reference]
        interior = ndimage.minimum_filter(brain_mask[slab] & visible, 7)
        regions = {
            "brain": brain_mask[slab] & visible,
            "fluid": (ndimage.gaussian_filter(images[reference], 1) < fluid_level) & interior,
        }
        if ground_truth is not None:
            regions["truth"] = (ground_truth.T[slab] > 0) & visible
        background = BackgroundSlices(
            images, visible, (1, 1, 1), is_stripped=True, crop=False, window=(0, 1)
        )
        pixels_per_mm = TILE_PIXELS / max(get_box_shape(box))
        return overlays.render_tiles(background, regions, (axis, 0), pixels_per_mm, PLANES[axis][1])

    legend = ["brain mask", f"fluid in the {reference}"]
    if ground_truth is not None:
        legend.append("ground truth")
    return overlays.render_sheet([render_row(axis) for axis in range(3)], "", legend, palette=True)
