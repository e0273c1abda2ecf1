"""The nearest voxel of a mask at any distance: the Euclidean feature transform."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from brats_jax.ops.distance import Spacing, compute_distance_map

Masks = Bool[Array, "batch depth height width channel"]
NEAR_RADIUS = 3  # In voxels of the finest axis.
LATTICE_STRIDE = 4


def gather_nearest(
    values: Int[Array, "batch depth height width channel"],
    mask: Masks,
    spacing: Spacing,
    strides: tuple[int, ...] = (1, 1, 1),
) -> Int[Array, "batch _d _h _w channel"]:
    """Returns `values` at the voxel of `mask` that is nearest to the centre of each block.

    Blocks have the shape `strides`. Ties are broken arbitrarily, and so is an empty `mask`. Each
    axis takes one min-plus product. An integer holds both the squared distance and the index
    that attains it, so that the product needs no arg-min.
    """
    sizes = mask.shape[1:4]
    index_bits = max(sizes).bit_length()
    infinity = 1 << (30 - index_bits)
    scale = infinity / 2 / np.square(np.multiply(sizes, spacing)).sum()
    costs = jnp.where(jnp.moveaxis(mask, -1, 1), 0, infinity << index_bits)
    values = jnp.moveaxis(values, -1, 1)
    for size, step, stride in zip(sizes, spacing, strides, strict=True):
        sources = np.arange(size)[:, None]
        centres = np.minimum(np.arange(0, size, stride) + stride // 2, size - 1)
        offsets = np.ceil(scale * (step * (centres - sources)) ** 2).astype(np.int32)
        minima = _multiply_min_plus(jnp.moveaxis(costs, 2, 0), offsets << index_bits | sources)
        nearest = minima & ((1 << index_bits) - 1)
        costs = minima - nearest
        values = jnp.take_along_axis(jnp.moveaxis(values, 2, -1), nearest, -1, "promise_in_bounds")
    return jnp.moveaxis(values, 1, -1)


def compute_surface_distances(
    inside: Masks, outside: Masks, spacing: Spacing, *, exact: bool
) -> Float[Array, "batch depth height width channel"]:
    """Returns the squared distance in mm² to `outside` for voxels `inside`, and else to `inside`.

    It has no cap, and is 0 if the other side is empty. Unless `exact` is true, a voxel that is
    `NEAR_RADIUS` or more away measures to the voxel that is nearest to the centre of its block of
    `LATTICE_STRIDE`. That overestimates slightly.
    """
    batch_size, *sizes, _ = inside.shape
    # With the channels in the batch, all loops run along whole rows.
    inside, outside = lax.optimization_barrier(
        [jnp.moveaxis(mask, -1, 1).reshape(-1, *sizes, 1) for mask in (inside, outside)]
    )
    sides = (_compute_squared_distances(mask, spacing, exact) for mask in (outside, inside))
    squared = lax.optimization_barrier(jnp.where(inside, *sides))
    return jnp.moveaxis(squared.reshape(batch_size, -1, *sizes), 1, -1)


def _compute_squared_distances(mask: Masks, spacing: Spacing, exact: bool) -> Array:
    sizes, finest = mask.shape[1:4], min(spacing)
    strides = tuple(1 if exact else max(1, round(LATTICE_STRIDE * finest / s)) for s in spacing)
    # One integer holds a voxel's three coordinates.
    bits = [(size - 1).bit_length() for size in sizes]
    shifts = bits[1] + bits[2], bits[2], 0
    z, y, x = coordinates = [lax.broadcasted_iota(jnp.int32, mask.shape, i) for i in (1, 2, 3)]
    nearest = gather_nearest(z << shifts[0] | y << shifts[1] | x, mask, spacing, strides)
    nearest = lax.optimization_barrier(nearest.repeat(strides[2], 3)[:, :, :, : sizes[2]])
    nearest = nearest.repeat(strides[0], 1).repeat(strides[1], 2)[:, : sizes[0], : sizes[1]]
    squared = jnp.zeros(mask.shape)
    for coordinate, shift, count, step in zip(coordinates, shifts, bits, spacing, strict=True):
        squared += (step * (coordinate - (nearest >> shift & (1 << count) - 1))) ** 2
    if not exact:
        near = compute_distance_map(mask, spacing, NEAR_RADIUS * finest)
        squared = jnp.where(near < 0.999 * NEAR_RADIUS * finest, near**2, squared)
    return jnp.where(mask.any((1, 2, 3), keepdims=True), squared, 0)


def _multiply_min_plus(costs: Int[Array, "source *rest"], offsets: np.ndarray) -> Array:
    """Returns result[..., i] = min over j of costs[j] + offsets[j, i]."""

    def add_source(minima: Array, source: tuple[Array, Array]) -> tuple[Array, None]:
        cost, offset = source
        return jnp.minimum(
            minima, cost[..., None] + lax.expand_dims(offset, range(cost.ndim))
        ), None

    initial = jnp.full((*costs.shape[1:], offsets.shape[1]), np.iinfo(np.int32).max)
    return lax.scan(add_source, initial, (costs, jnp.asarray(offsets, jnp.int32)), unroll=16)[0]
