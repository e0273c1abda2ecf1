"""Pooling, cropping and upsampling of (batch, depth, height, width, channel) arrays."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from brats_jax.ops import interpolation

# An axis that begins with an underscore may differ between the arrays of one call.
Features = Float[Array, "batch _depth _height _width _channel"]


def max_pool(x: Features, window: Sequence[int]) -> Features:
    """Returns the maximum of `x` in each `window` (depth, height, width).

    It compares pairs: the gradient of `max` tests equality with the maximum, and is NaN where XLA
    recomputes the values with other rounding.
    """
    x = _split_into_windows(x, window)
    for axis in (2, 3, 4):
        x = functools.reduce(lambda a, b: jnp.where(a >= b, a, b), jnp.unstack(x, axis=axis))
    return x


def mean_pool(x: Features, window: Sequence[int]) -> Features:
    """Returns the mean of `x` in each `window` (depth, height, width)."""
    return _split_into_windows(x, window).mean((2, 4, 6))


def fold(x: Features, window: Sequence[int]) -> Features:
    """Space to depth: returns `x` with the voxels of each `window` moved into the channels."""
    windows = _split_into_windows(x, window).transpose(0, 1, 3, 5, 2, 4, 6, 7)
    return windows.reshape(*windows.shape[:4], -1)


def unfold(x: Features, window: Sequence[int]) -> Features:
    """Depth to space: returns `x` with channels moved into each `window`. Inverts `fold`."""
    windows = x.reshape(*x.shape[:4], *window, -1).transpose(0, 1, 4, 2, 5, 3, 6, 7)
    return windows.reshape(x.shape[0], *np.multiply(x.shape[1:4], window), -1)


def crop_centre(x: Array, size: Sequence[int]) -> Array:
    """Returns the central `size` of axes 1 to 3 of `x`. An odd margin is larger at the end."""
    starts = [(length - n) // 2 for length, n in zip(x.shape[1:4], size, strict=True)]
    return x[:, *(slice(start, start + n) for start, n in zip(starts, size, strict=True))]


def upsample(x: Features, size: Sequence[int]) -> Features:
    """Returns `x` linearly interpolated to `size`, a whole multiple of its spatial shape."""
    for axis, n in enumerate(size, start=1):
        if (length := x.shape[axis]) != n:
            x = _interpolate_axis(x, n // length, axis).reshape(
                *x.shape[:axis], n, *x.shape[axis + 1 :]
            )
    return x


def _interpolate_axis(x: Features, scale: int, axis: int) -> Array:
    """Returns `scale` interpolated values per voxel, along a new axis after `axis`."""
    before, after = (_shift_with_edge(x, offset, axis) for offset in (1, -1))
    interior_weights = interpolation.build_matrix(3, 3 * scale)[scale : 2 * scale].tolist()
    parts = [b * x + (a * before if a else c * after) for a, b, c in interior_weights]
    return jnp.stack(parts, axis + 1)


def _shift_with_edge(x: Features, offset: int, axis: int) -> Features:
    """Returns `x` shifted by an `offset` of 1 or -1 along `axis`, with its edge repeated."""
    n, rows = x.shape[axis], functools.partial(lax.slice_in_dim, x, axis=axis)
    if axis == 1:  # On a split depth, a pad exchanges a halo, and a concatenation the whole array.
        is_edge = (np.arange(n) == (0 if offset > 0 else n - 1)).reshape(1, n, 1, 1, 1)
        widths = [(offset, -offset, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        return jnp.where(is_edge, x, lax.pad(x, x.dtype.type(0), widths))
    parts = [rows(0, 1), rows(0, n - 1)] if offset > 0 else [rows(1, n), rows(n - 1, n)]
    return jnp.concatenate(parts, axis)


def _split_into_windows(x: Features, window: Sequence[int]) -> Array:
    if any(np.mod(x.shape[1:4], window)):
        raise ValueError(f"window {tuple(window)} must divide axes 1 to 3 of x; got {x.shape}.")
    split = [k for n, w in zip(x.shape[1:4], window, strict=True) for k in (n // w, w)]
    return x.reshape(x.shape[0], *split, -1)
