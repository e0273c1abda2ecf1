"""The patch centres that the cache stores for each sampling region. None is an ignored voxel."""

import numpy as np
from jaxtyping import Bool, Float, Int, UInt
from scipy import ndimage

from brats_jax.config.data_settings import Spacing, expand_spacing
from brats_jax.data.grids import dilate_mask, find_bounding_box
from brats_jax.data.scans import Labels
from brats_jax.data.volumes import CropTransform
from brats_jax.labels import IGNORE_INDEX, TUMOUR_MARGIN, LabelSchema

CENTRES_PER_REGION = 16384
MIN_LESION_VOXELS = 10  # Smaller components are mostly labelling errors.
VOXEL_REGIONS = ("brain", "near_tumour", "tumour", "core", "lesions")

Mask = Bool[np.ndarray, "depth height width"]


def sample_centres(
    foreground: Mask, labels: Labels, schema: LabelSchema, spacing: Spacing
) -> UInt[np.ndarray, "region centre"]:
    """Returns flat indices into `labels` of random voxels in each of `VOXEL_REGIONS`.

    `foreground` is the brain, and `spacing` is in mm. An empty region reuses the previous one's.
    """
    tumour, is_annotated = schema.get_tumour_mask(labels), labels != IGNORE_INDEX
    voxel_size = expand_spacing(spacing)
    margin = [round(TUMOUR_MARGIN * min(voxel_size) / mm) for mm in voxel_size]
    masks = {
        "brain": foreground & is_annotated,
        "near_tumour": dilate_mask(tumour, margin) & is_annotated,
        "tumour": tumour,
        "core": schema.get_mask(labels, "TC") if schema.is_brats else tumour,
        "lesions": tumour,
    }
    rng, indices = np.random.default_rng(0), np.array(is_annotated.argmax())
    centres = np.empty((len(masks), CENTRES_PER_REGION), np.min_scalar_type(labels.size - 1))
    for row, region in zip(centres, VOXEL_REGIONS, strict=True):
        if (mask := masks[region]).any():
            probabilities = _weigh_lesions_equally(mask) if region == "lesions" else None
            indices = rng.choice(np.flatnonzero(mask), CENTRES_PER_REGION, p=probabilities)
        row[:] = indices
    return centres


def sample_slices(labels: Labels, transform: CropTransform) -> Int[np.ndarray, " centre"]:
    """Returns depths in `labels`, spread evenly over the scan's slices, also outside the crop.

    If some slices are wholly ignored, they are spread over the other slices of `labels` instead.
    """
    fractions = (np.arange(CENTRES_PER_REGION) + 0.5) / CENTRES_PER_REGION
    annotated = np.flatnonzero((labels != IGNORE_INDEX).any((1, 2)))
    if 0 < len(annotated) < len(labels):
        depths = annotated[(fractions * len(annotated)).astype(int)]
    else:
        crop, slice_count = transform.box[0], transform.grid.oriented_shape[0]
        offsets = fractions * slice_count - crop.start
        depths = np.floor(offsets * len(labels) / (crop.stop - crop.start)).astype(int)
    return depths.astype(np.min_scalar_type(-np.abs(depths).max() - 1))


def _weigh_lesions_equally(tumour: Mask) -> Float[np.ndarray, " voxel"]:
    """Returns the sampling probability of each voxel in `tumour`."""
    tumour = tumour[find_bounding_box(tumour)]
    lesion_ids = ndimage.label(tumour, np.ones((3, 3, 3)))[0][tumour]
    sizes = np.bincount(lesion_ids)[lesion_ids]
    weights = np.where(sizes >= min(MIN_LESION_VOXELS, sizes.max()), 1 / sizes, 0)
    return weights / weights.sum()
