"""Validates the arrays that a user passes to a loss."""

import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from brats_jax.errors import UserError
from brats_jax.labels import IGNORE_INDEX, LabelSchema, Release
from brats_jax.ops.distance import Spacing


def validate_shapes(logits: Any, labels: Any, sample_mask: Any) -> None:
    """Raises a `UserError` unless the three arrays have the shapes that `Voxels` documents."""
    if isinstance(logits, dict | list | tuple):
        raise UserError(
            f"logits must be one array; got a {type(logits).__name__} of length {len(logits)}. "
            'Select a head, as in outputs["main"], and with deep supervision a scale, as in '
            'outputs["main"][0].'
        )
    shape = np.shape(logits)
    if len(shape) != 5 or 0 in shape:
        raise UserError(f"logits must be (batch, depth, height, width, class); got shape {shape}.")
    if np.shape(labels) != shape[:-1]:
        raise UserError(
            f"labels must have shape {shape[:-1]} for logits of shape {shape}, whose last axis "
            f"is the class; got shape {np.shape(labels)}."
        )
    if sample_mask is not None and np.shape(sample_mask) != shape[:1]:
        raise UserError(f"sample_mask must have shape {shape[:1]}; got {np.shape(sample_mask)}.")


def parse_spacing(spacing: Any) -> Spacing:
    """Returns the voxel size along each axis, from `spacing`: one or three positive numbers."""
    sizes = np.ravel(spacing).astype(float).tolist()
    if len(sizes) not in (1, 3) or not all(0 < size < math.inf for size in sizes):
        raise UserError(f"spacing must be one or three positive numbers, in mm; got {spacing}.")
    depth, height, width = sizes * (3 // len(sizes))
    return depth, height, width


def validate_indices(labels: Any, count: int) -> Array | None:
    """Raises unless `labels` are in `range(count)` or ignored. If traced, returns if they are."""
    return _validate_values(
        labels,
        [*range(count), IGNORE_INDEX],
        f"indices from 0 to {count - 1}",
        f"They index head.scheme.tissues, and {IGNORE_INDEX} is ignored. For a file's label "
        "values, name its release, as in Voxels.from_head(head, logits, labels, encoding='2021').",
    )


def convert_label_values(
    labels: Any, release: Release, schema: LabelSchema
) -> tuple[Array, Array | None]:
    """Returns `labels`, the label values of `release`, as indices into `schema.tissues`.

    The second result is as for `validate_indices`.
    """
    lookup = schema.get_label_lookup(release.scheme.tissues).tolist()
    indices = dict(zip(release.numbers, lookup, strict=True))
    if release.ignore_value is not None:
        indices[release.ignore_value] = IGNORE_INDEX
    requirement = f"the label values of the release {release.name}, {sorted(indices)}"
    is_valid = _validate_values(labels, indices, requirement, "Correct the argument encoding.")
    labels = jnp.asarray(labels, jnp.int32)
    return jnp.select([labels == value for value in indices], list(indices.values())), is_valid


def _validate_values(
    labels: Any, values: Collection[int], requirement: str, advice: str
) -> Array | None:
    if isinstance(labels, jax.core.Tracer):
        labels = labels.astype(jnp.float32)  # A value may not fit in a narrow integer type.
        return functools.reduce(jnp.logical_or, [labels == value for value in values]).all()
    labels = np.asarray(labels)
    if (invalid := np.unique(labels[~np.isin(labels, list(values))])).size:
        raise UserError(f"labels must be {requirement}; got {invalid[:5].tolist()}. {advice}")
    return None
