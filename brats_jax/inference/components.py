"""The post-processing "unsure": removes small, low-confidence connected components."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from brats_jax.config.predict_settings import ComponentFilterSettings, ComponentThresholds
from brats_jax.data.scans import Labels
from brats_jax.labels import NON_ENHANCING, OEDEMA, LabelSchema

ProbabilityMap = Float[np.ndarray, "depth height width"]
VoxelIds = Int[np.ndarray, " voxel"]
VoxelMask = Bool[np.ndarray, " voxel"]

CONFIDENCE_THRESHOLD = 0.9
MIN_CONFIDENT_COMPONENT_MM3 = 4
MIN_INNER_COMPONENT_MM3 = 250  # From this volume, a component inside a kept tumour is kept.
# The BraTS regions inside a tumour, innermost first, and the tissue that replaces each.
ENCLOSING_TISSUES = {"ET": NON_ENHANCING, "TC": OEDEMA}


def remove_low_confidence_components(
    labels: Labels,
    get_probability: Callable[[str], ProbabilityMap],
    schema: LabelSchema,
    voxel_mm3: float,
    settings: ComponentFilterSettings,
) -> tuple[Labels, int]:
    """Returns `labels` without its weak components, and the number of components removed.

    A region's component is strong if it reaches either threshold in `settings`, or if it has
    4 mm³ and `get_probability(region)` averages 0.9 in it. A tumour, which is a component of all
    regions together, is removed if it has no strong component. Within a kept tumour, weak ET or
    TC components are removed only if they are under 250 mm³ and it has a strong one of that
    region, so no region is emptied.
    """
    tumour_mask = schema.get_tumour_mask(labels)
    tumour = np.unravel_index(np.flatnonzero(tumour_mask), labels.shape)
    tumour_ids, voxel_labels = _label_components(tumour_mask)[tumour], labels[tumour]
    # From here on, arrays have one element for each voxel of `tumour`.
    component_ids, is_strong, is_confident = {}, {}, {}
    for region in schema.region_names:
        ids = tumour_ids
        if not schema.get_mask(voxel_labels, region).all():
            ids = _label_components(schema.get_mask(labels, region))[tumour]
        component_ids[region] = ids
        probabilities = get_probability(region)[tumour]
        volumes = np.bincount(ids) * voxel_mm3
        confident_volumes = np.bincount(ids, probabilities >= CONFIDENCE_THRESHOLD) * voxel_mm3
        means = np.bincount(ids, probabilities) / np.bincount(ids).clip(min=1)
        thresholds = settings.regions.get(region, ComponentThresholds())
        is_large = (volumes >= thresholds.min_volume_mm3) | (
            confident_volumes >= thresholds.min_confident_volume_mm3
        )
        has_high_mean = (means >= CONFIDENCE_THRESHOLD) & (volumes >= MIN_CONFIDENT_COMPONENT_MM3)
        is_confident[region] = has_high_mean[ids] & (ids > 0)
        is_strong[region] = is_confident[region] | (is_large[ids] & (ids > 0))

    in_kept_tumour = _expand_to_components(np.any([*is_strong.values()], axis=0), tumour_ids)
    voxel_labels[~in_kept_tumour] = 0
    removed_count = len(np.unique(tumour_ids[~in_kept_tumour]))

    is_kept = np.zeros_like(in_kept_tumour)  # In the previous, enclosed region.
    for region, enclosing_tissue in ENCLOSING_TISSUES.items() if schema.is_brats else ():
        ids = component_ids[region]
        in_region = in_kept_tumour & (ids > 0)
        has_strong_component = _expand_to_components(is_strong[region], tumour_ids)
        is_kept = is_strong[region] | ~has_strong_component | _expand_to_components(is_kept, ids)
        is_kept |= np.bincount(ids)[ids] * voxel_mm3 >= MIN_INNER_COMPONENT_MM3
        if (
            region == "ET"
            and np.count_nonzero(in_region) * voxel_mm3 < settings.min_enhancing_volume_mm3
        ):
            is_kept = is_confident[region]
        is_kept = is_kept & in_region
        voxel_labels[in_region & ~is_kept] = schema.tissues.index(enclosing_tissue)
        removed_count += len(np.unique(ids[in_region & ~is_kept]))

    filtered = labels.copy()
    filtered[tumour] = voxel_labels
    return filtered, removed_count


def _label_components(
    mask: Bool[np.ndarray, "depth height width"],
) -> Int[np.ndarray, "depth height width"]:
    """Returns the ids of the 26-connected components of `mask`, and 0 outside it."""
    return ndimage.label(mask, np.ones((3, 3, 3)))[0]


def _expand_to_components(selected: VoxelMask, ids: VoxelIds) -> VoxelMask:
    """Returns the voxels whose component in `ids` contains a `selected` voxel."""
    return np.bincount(ids, selected)[ids] > 0
