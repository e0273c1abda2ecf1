"""Connected components, found on the device so that they follow the augmentation.

Voxels that touch by a face, an edge or a corner are connected. All of those in a block of
2 x 2 x 2 then belong together, so the work is on blocks, and there can be no more components
than blocks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt8

from brats_jax.ops import partitions
from brats_jax.ops.distance import Spacing
from brats_jax.ops.nearest import Masks, gather_nearest
from brats_jax.ops.segments import sum_segments
from brats_jax.ops.stencils import pad_unfused

Values = Float[Array, "batch depth height width channel"]
Sums = Float[Array, "batch _component channel"]
_CORNERS = list(itertools.product((0, 1), repeat=3))


class Components(NamedTuple):
    """The connected components of each sample and channel of `mask`.

    Attributes:
      is_filled: Whether each block has a voxel of `mask`.
      indices: The component of each filled block, counted from 0, and 0 for other blocks.
    """

    mask: Masks
    is_filled: Bool[Array, "batch blocks_deep blocks_high blocks_wide channel"]
    indices: Int[Array, "batch blocks_deep blocks_high blocks_wide channel"]

    def get_labels(self) -> Int[Array, "batch depth height width channel"]:
        """Returns 0 outside the mask, and inside 1 + the component's index."""
        blocks = np.ix_(*(np.arange(size) // 2 for size in self.mask.shape[1:4]))
        return jnp.where(self.mask, self.indices[:, *blocks] + 1, 0)

    def sum_per_component(self, values: Values) -> Sums:
        """Returns the sum of `values` over each component. Unused indices hold 0."""
        block_sums = _sum_blocks(jnp.where(self.mask, values, 0))
        return sum_segments(block_sums, self.indices, self._max_count)

    def make_cell_sum(self, spacing: Spacing, *, exact: bool) -> Callable[[Values], Sums]:
        """Returns the function that sums over each component's Voronoi cell, at `spacing`.

        Without a component, the whole image is cell 0. Unless `exact` is true, cells consist of
        whole blocks, which takes a sixteenth of the work.
        """
        if exact:
            cells = gather_nearest(jnp.maximum(self.get_labels() - 1, 0), self.mask, spacing)
            return lambda values: sum_segments(values, cells, self._max_count)
        cells = gather_nearest(self.indices, self.is_filled, spacing)
        return lambda values: sum_segments(_sum_blocks(values), cells, self._max_count)

    @property
    def _max_count(self) -> int:
        return math.prod(self.indices.shape[1:4])


def find_components(mask: Masks) -> Components:
    """Returns the 26-connected components of each sample and channel of `mask`."""
    blocks = _split_into_blocks(mask).astype(jnp.uint8)
    depth, height, width = blocks.shape[2:7:2]
    corners = [  # A slice's voxels stand for both the upper and the lower corners.
        blocks[:, :, z % depth, :, y % height, :, x % width] << bit
        for bit, (z, y, x) in enumerate(_CORNERS)
    ]
    # The loops' lengths differ between replicas, so they must not communicate across partitions.
    filled = partitions.replicate(functools.reduce(jnp.bitwise_or, corners))
    indices = partitions.replicate(_number_components(jnp.moveaxis(filled, -1, 1)))
    return Components(mask, filled > 0, jnp.moveaxis(indices, 1, -1))


def _split_into_blocks(values: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """Splits each spatial axis of `values` into blocks, and voxels within a block."""
    batch_size, *sizes, channel_count = values.shape
    padded = jnp.pad(values, [(0, 0), *((0, n % min(n, 2)) for n in sizes), (0, 0)])
    split_sizes = itertools.chain(*(((n + 1) // 2, min(n, 2)) for n in sizes))
    return padded.reshape(batch_size, *split_sizes, channel_count)


def _sum_blocks(values: Values) -> Float[Array, "batch _d _h _w channel"]:
    """Returns the sum of each block. The barriers keep a CPU's loops over whole rows vectorised."""
    rows = _split_into_blocks(lax.optimization_barrier(values)).sum((2, 4))
    return functools.reduce(jnp.add, jnp.unstack(lax.optimization_barrier(rows), axis=4))


def _number_components(filled: UInt8[Array, "*image d h w"]) -> Int[Array, "*image d h w"]:
    """Returns each block's component, by union-find. `filled` has one bit per voxel of a block."""
    # With an empty block after each row, plane and image, a neighbour is at a fixed offset.
    sizes = filled.shape[-3:]
    padded = jnp.pad(filled, [(0, 0)] * (filled.ndim - 3) + [(0, int(n > 1)) for n in sizes])
    _, height, width = padded.shape[-3:]
    flat = padded.ravel()
    directions = itertools.product(*((-1, 0, 1) if n > 1 else (0,) for n in sizes))
    offsets = {
        direction: (direction[0] * height + direction[1]) * width + direction[2]
        for direction in directions
        if any(direction)
    }
    max_offset = max(offsets.values(), default=0)

    def shift_to_neighbours(values: Array) -> list[Array]:
        around = pad_unfused(values, 0, max_offset)
        return [around[max_offset + step :][: len(flat)] for step in offsets.values()]

    touching = jnp.zeros(len(flat), jnp.uint32)
    for bit, (direction, other) in enumerate(zip(offsets, shift_to_neighbours(flat), strict=True)):
        touch = (flat & _get_face_bits(direction) > 0) & (
            other & _get_face_bits([-n for n in direction]) > 0
        )
        touching |= touch.astype(jnp.uint32) << bit

    def find_lowest_neighbour(roots: Array) -> Array:
        candidates = [
            jnp.where(touching & (1 << bit) > 0, other, roots)
            for bit, other in enumerate(shift_to_neighbours(roots))
        ]
        return functools.reduce(jnp.minimum, candidates, roots)

    def link_trees(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Links each tree to its lowest neighbour. Two rounds at least halve the tree count."""
        roots, lowest = state
        roots = _find_roots(roots.at[roots].min(lowest, mode="promise_in_bounds"))
        return roots, find_lowest_neighbour(roots)

    roots = _find_roots(find_lowest_neighbour(jnp.arange(len(flat), dtype=jnp.int32)))
    roots, _ = lax.while_loop(
        lambda s: (s[0] != s[1]).any(), link_trees, (roots, find_lowest_neighbour(roots))
    )

    is_root = (roots == jnp.arange(len(flat))) & (flat > 0)
    counts = is_root.reshape(-1, math.prod(padded.shape[-3:])).cumsum(1, dtype=jnp.int32)
    indices = jnp.where(flat > 0, counts.ravel()[roots] - 1, 0)
    return indices.reshape(padded.shape)[..., : sizes[0], : sizes[1], : sizes[2]]


def _find_roots(parents: Int[Array, " block"]) -> Int[Array, " block"]:
    """Returns each block's root, by pointer jumping on `parents`."""

    def jump_pointers(state: tuple[Array, Array]) -> tuple[Array, Array]:
        higher = state[0].at[state[0]].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return higher, (higher != state[0]).any()

    return lax.while_loop(lambda state: state[1], jump_pointers, (parents, jnp.bool_(True)))[0]


def _get_face_bits(direction: Sequence[int]) -> int:
    """Returns the bitmask of a block's corners that face `direction`."""
    return sum(
        1 << bit
        for bit, corner in enumerate(_CORNERS)
        if all(n in (0, 2 * end - 1) for n, end in zip(direction, corner, strict=True))
    )
