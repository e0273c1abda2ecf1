"""The arithmetic of batch, instance and group normalisation.

The functions are jitted so that layers of one shape share a trace. XLA inlines them.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from brats_jax.ops.resample import Features

PerChannel = Float[Array, " channel"]
PerSample = Float[Array, "#batch channel"]


@functools.partial(jax.jit, static_argnames="axis_name")
def compute_moments(
    x: Features, valid_mask: Bool[Array, " batch"] | None, axis_name: str | None
) -> tuple[PerChannel, PerChannel]:
    """Returns each channel's mean and variance in float32.

    They cover the samples of `x` in `valid_mask` (all if None), on all devices along `axis_name`.
    """
    weights = jnp.ones(len(x)) if valid_mask is None else valid_mask.astype(jnp.float32)
    x = _flatten_voxels(x).astype(jnp.float32)
    sums = [(values.sum(1) * weights[:, None]).sum(0) for values in (x, x * x)]
    count = jnp.full(x.shape[-1], weights.sum() * x.shape[1])
    totals = jnp.stack([*sums, count])
    if axis_name:
        totals = jax.lax.psum(totals, axis_name)
    mean = totals[0] / totals[2]
    return mean, jnp.maximum(totals[1] / totals[2] - mean**2, 0)


@functools.partial(jax.jit, static_argnames="groups")
def compute_group_moments(x: Features, groups: int) -> tuple[PerSample, PerSample]:
    """Returns each sample's mean and variance in each of `groups`, repeated per channel."""
    x = _flatten_voxels(x).astype(jnp.float32)
    size = x.shape[-1] // groups
    mean, square = (
        values.mean(1).reshape(-1, groups, size).mean(-1).repeat(size, 1) for values in (x, x * x)
    )
    return mean, jnp.maximum(square - mean**2, 0)


@jax.jit
def rescale(x: Features, scale: PerSample, shift: PerSample) -> Features:
    """Returns `x * scale + shift` in the dtype of `x`."""
    return (_flatten_voxels(x) * scale[:, None] + shift[:, None]).astype(x.dtype).reshape(x.shape)


def _flatten_voxels(x: Features) -> Float[Array, "batch voxel channel"]:
    """XLA copies a whole array before it sums over axes of which one has length 1."""
    return x.reshape(x.shape[0], -1, x.shape[-1])
