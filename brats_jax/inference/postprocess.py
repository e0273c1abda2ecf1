"""Applies a post-processing method by name, and records what it changed."""

import math
from typing import NamedTuple

import numpy as np

from brats_jax.config.data_settings import Spacing, expand_spacing
from brats_jax.config.predict_settings import POSTPROCESSING, ComponentFilterSettings
from brats_jax.data.grids import find_bounding_box
from brats_jax.data.scans import Labels
from brats_jax.errors import UserError, make_unknown_name_error
from brats_jax.inference.components import remove_low_confidence_components
from brats_jax.inference.omnet_postprocess import (
    MAX_SMALL_SIZE,
    relabel_dark_oedema,
    remove_small_components,
)
from brats_jax.inference.prediction import Prediction
from brats_jax.labels import LabelSchema


class PostprocessResult(NamedTuple):
    """Post-processed `labels`, the `method`'s name, and how much it removed and relabelled."""

    labels: Labels
    method: str
    removed_components: int
    changed_ml: float


def validate_postprocessing(method: str, schema: LabelSchema) -> None:
    """Raises a `UserError` if `method` is unknown, or needs tissues that `schema` lacks."""
    if method not in ("auto", *POSTPROCESSING):
        raise make_unknown_name_error("post-processing", method, ["auto", *POSTPROCESSING])
    has_oedema = schema.is_brats and "t1ce" in schema.sequences
    if "oedema" in POSTPROCESSING.get(method, ()) and not has_oedema:
        raise UserError(
            f"The post-processing {method!r} needs BraTS labels and a T1ce image; the model has "
            f"the regions {schema.region_names} and the sequences {schema.sequences}."
        )


def apply_postprocessing(
    method: str, prediction: Prediction, spacing: Spacing, thresholds: ComponentFilterSettings
) -> PostprocessResult:
    """Returns `prediction`'s labels after `method`, a key of `POSTPROCESSING`.

    `spacing` is the voxel size in mm, and `thresholds` are those of the step "unsure".
    """
    raw, schema, steps = prediction.fetch_labels(), prediction.schema, POSTPROCESSING[method]
    if not (steps and raw.any()):
        return PostprocessResult(raw, method, 0, 0.0)
    box = find_bounding_box(raw > 0)
    cropped, removed_count = raw[box], 0
    voxel_size = expand_spacing(spacing)
    voxel_mm3 = math.prod(voxel_size)
    if "unsure" in steps:
        cropped, removed_count = remove_low_confidence_components(
            cropped, lambda r: prediction.fetch_probability(r)[box], schema, voxel_mm3, thresholds
        )
    if "components" in steps:
        # Isotropic models count voxels, as the paper does. Others count mm³.
        max_voxel_count = MAX_SMALL_SIZE / (1 if len({*voxel_size}) == 1 else voxel_mm3)
        cropped, removed_count = remove_small_components(cropped, schema, max_voxel_count)
    if "oedema" in steps:
        cropped = relabel_dark_oedema(cropped, prediction.fetch_image()[box], schema)
    labels = np.zeros_like(raw)
    labels[box] = cropped
    changed_ml = np.count_nonzero(cropped != raw[box]) * voxel_mm3 / 1000
    return PostprocessResult(labels, method, removed_count, changed_ml)
