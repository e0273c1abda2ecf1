"""Padding for loops that read each voxel's neighbours as shifted slices."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def pad_unfused(x: Array, axis: int, width: int, value: int = 0) -> Array:
    """Returns `x` with `width` times `value` at both ends of `axis`, as an array of its own.

    A fused pad adds a bounds check to each read, and a CPU then runs the loop unvectorised.
    """
    widths = [(width * (i == axis),) * 2 for i in range(x.ndim)]
    padded = jnp.pad(lax.optimization_barrier(x), widths, constant_values=value)
    return lax.optimization_barrier(padded)
