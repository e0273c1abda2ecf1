"""Distance maps, computed on the device so that they follow the augmentation."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from brats_jax.ops.stencils import pad_unfused

Spacing = tuple[float, float, float]  # A voxel's depth, height and width, in mm.
MAX_DISTANCE = 15  # In mm. At a spacing of 1 mm its square fits in a byte.


def compute_distance_map(
    mask: Bool[Array, "batch depth height width channel"],
    spacing: Spacing = (1.0, 1.0, 1.0),
    max_distance: float = MAX_DISTANCE,
) -> Float[Array, "..."]:
    """Returns the Euclidean distance to `mask` in mm, capped at `max_distance`."""
    unit = min(spacing)
    cap = math.ceil((max_distance / unit) ** 2)
    dtype = jnp.uint8 if max(spacing) == unit and cap <= MAX_DISTANCE**2 else jnp.float32
    # Channels go first so that the passes run along whole rows.
    squared = jnp.where(jnp.moveaxis(mask, -1, 0), 0, cap).astype(dtype)
    for axis, step in enumerate(spacing, 2):
        squared = _propagate_distances(squared, axis, step / unit, cap)
    squared = jnp.moveaxis(lax.optimization_barrier(squared), 0, -1)
    return jnp.minimum(unit * jnp.sqrt(squared.astype(jnp.float32)), max_distance)


def _propagate_distances(squared: Array, axis: int, step: float, cap: int) -> Array:
    """Returns min over j of squared[j] + (step (i - j))^2 along `axis`, up to `cap`."""
    size = squared.shape[axis]
    radius = min(math.ceil(math.sqrt(cap) / step) - 1, size - 1)
    padded = pad_unfused(squared, axis, radius, cap)
    result = lax.slice_in_dim(padded, radius, radius + size, axis=axis)
    for offset in range(1, radius + 1):
        cost, starts = (
            np.array((step * offset) ** 2, squared.dtype),
            (radius - offset, radius + offset),
        )
        nearer = jnp.minimum(*(lax.slice_in_dim(padded, i, i + size, axis=axis) for i in starts))
        result = jnp.minimum(result, jnp.minimum(nearer, cap - cost) + cost)  # Never overflows.
    return result
