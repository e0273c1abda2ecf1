"""Winograd's 3x3 and 3x3x3 convolution (Lavin and Gray, 2016), shaped for XLA on a CPU.

A tile of m outputs an axis needs m + 2 products in place of 3m. The time then goes into
the transforms, which memory bandwidth limits, so the batch is worked through in chunks
that stay in cache, and the two gradients share one transform of the cotangent.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from brats_jax.ops.native import Batch, Kernel, mirror_kernel

Chunk = Float[Array, "*_space slab channel"]
Chunks = Float[Array, "chunk slab *_space channel"]
Spectrum = Float[Array, "point tile channel"]

CHUNK_VALUES = 2**20
MIN_CHUNK_TILES = 64  # Fewer, and reading the kernel costs more than multiplying by it.
MIN_LAST_AXIS_LENGTH = 32
MAX_SLAB_EXCESS = 2  # A slab of this many times the size of a chunk is cut into strips.


class Transforms(NamedTuple):
    """One axis of the algorithm: y = output @ ((kernel @ w) * (input @ x))."""

    input: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


TRANSFORMS = {
    2: Transforms(
        np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]),
        np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
        np.array([[1, 1, 1, 0], [0, 1, -1, -1]]),
    ),
    4: Transforms(
        np.array(
            [
                [4, 0, -5, 0, 1, 0],
                [0, -4, -4, 1, 1, 0],
                [0, 4, -4, -1, 1, 0],
                [0, -2, -1, 2, 1, 0],
                [0, 2, -1, -2, 1, 0],
                [0, 4, 0, -5, 0, 1],
            ]
        ),
        np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
        np.array(
            [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
        ),
    ),
}


@dataclasses.dataclass(frozen=True)
class Partition:
    """The partition of an output into tiles, slabs one tile thick, and chunks of `slabs` slabs.

    A slab spans the other axes, except that a large one is cut into `strips` along the second.
    Inside a chunk the slabs lie beside the channels, in the last axis. That keeps the
    innermost loop long, which XLA needs to vectorise it when there are few channels.
    """

    batch: int
    size: tuple[int, ...]
    tile: tuple[int, ...]
    slabs: int = 1
    strips: int = 1

    @property
    def counts(self) -> tuple[int, ...]:
        """Tiles along each axis of a sample."""
        return tuple(math.ceil(n / m) for n, m in zip(self.size, self.tile, strict=True))

    @property
    def slab_counts(self) -> tuple[int, ...]:
        """Tiles along each axis of a slab."""
        return 1, self.counts[1] // self.strips, *self.counts[2:]

    @property
    def slab_grid(self) -> tuple[int, int, int]:
        """Slabs along the batch and the first two axes."""
        return self.batch, self.counts[0], self.strips

    @property
    def extent(self) -> tuple[int, ...]:
        """Outputs along each axis of a slab."""
        return tuple(n * m for n, m in zip(self.slab_counts, self.tile, strict=True))

    @property
    def chunks(self) -> int:
        return math.ceil(math.prod(self.slab_grid) / self.slabs)

    @property
    def points(self) -> tuple[int, ...]:
        return tuple(m + 2 for m in self.tile)

    @property
    def kernel_transform(self) -> Float[np.ndarray, "point tap"]:
        return functools.reduce(np.kron, [TRANSFORMS[m].kernel for m in self.tile]).astype("f4")


def convolve(x: Batch, kernel: Kernel, padding: int) -> Batch:
    """Returns `native.convolve(x, kernel, padding)`."""
    dtype = x.dtype
    x, kernel = jnp.float32(x), jnp.float32(kernel)  # The transforms amplify rounding errors.
    size = tuple(n + 2 * padding - 2 for n in x.shape[1:-1])
    plan = _choose_partition(len(x), size, *kernel.shape[-2:])
    weights = _transform_kernel(kernel, plan)

    def process_chunk(index: Int[Array, ""], chunks: Chunks) -> Chunks:
        spectrum = _transform_input(x, index, plan, padding)
        return _write_chunk(chunks, index, spectrum @ weights, plan)

    chunks = lax.fori_loop(0, plan.chunks, process_chunk, _allocate_chunks(x, weights, plan))
    return _assemble_chunks(chunks, plan).astype(dtype)


def compute_gradients(
    x: Batch, kernel: Kernel, cotangent: Batch, padding: int
) -> tuple[Batch, Kernel]:
    """Returns the VJP of `convolve` at `cotangent`, with respect to `x` and `kernel`.

    The first is a convolution of the cotangent with the mirrored kernel. Its inner product
    with `x` equals that of the output with the cotangent, so differentiating it by the
    mirrored kernel gives the second.
    """
    dtype = x.dtype
    x, kernel, cotangent = jnp.float32(x), jnp.float32(kernel), jnp.float32(cotangent)
    plan = _choose_partition(len(x), x.shape[1:-1], *kernel.shape[-2:])
    weights = _transform_kernel(mirror_kernel(kernel), plan)
    adjoints = [TRANSFORMS[m].output.T for m in plan.tile]

    def process_chunk(index: Int[Array, ""], carry: tuple[Array, Chunks]) -> tuple[Array, Chunks]:
        total, chunks = carry
        spectrum = _transform_input(cotangent, index, plan, 2 - padding)
        total += _transform_tiles(_read_chunk(x, index, plan, 0), adjoints, plan).mT @ spectrum
        return total, _write_chunk(chunks, index, spectrum @ weights, plan)

    carry = jnp.zeros_like(weights).mT, _allocate_chunks(cotangent, weights, plan)
    total, chunks = lax.fori_loop(0, plan.chunks, process_chunk, carry)
    reversed_taps = jnp.tensordot(plan.kernel_transform.T, total, 1).reshape(kernel.shape)
    kernel_gradient = jnp.flip(reversed_taps, range(kernel.ndim - 2))
    return _assemble_chunks(chunks, plan).astype(dtype), kernel_gradient.astype(dtype)


def _choose_partition(batch: int, size: tuple[int, ...], inputs: int, outputs: int) -> Partition:
    """Returns the cheapest tile shape, and a chunk size that fits the cache."""

    def estimate_cost(plan: Partition) -> int:
        # In multiply-adds: transforming a value takes about 35 of them, or 70 for the kernel.
        tiles = batch * math.prod(plan.counts) * (inputs * outputs + 35 * (inputs + outputs))
        return math.prod(plan.points) * (tiles + 70 * inputs * outputs)

    tiles = itertools.product(TRANSFORMS, repeat=len(size))
    plan = min((Partition(batch, size, tile) for tile in tiles), key=estimate_cost)
    values_per_tile = math.prod(plan.points) * max(inputs, outputs)
    target_tiles = max(MIN_CHUNK_TILES, CHUNK_VALUES / values_per_tile)
    if len(size) == 3:
        row_count, excess = plan.counts[1], math.prod(plan.counts[1:]) / target_tiles
        divisors = (n for n in range(1, row_count + 1) if row_count % n == 0)
        strips = next((n for n in divisors if excess / n < MAX_SLAB_EXCESS), row_count)
        plan = dataclasses.replace(plan, strips=strips)
    target_slabs, total = target_tiles / math.prod(plan.slab_counts), math.prod(plan.slab_grid)
    min_slabs = min(total, math.ceil(MIN_LAST_AXIS_LENGTH / max(inputs, outputs)))

    def compute_penalty(slabs: int) -> float:
        """A chunk length that divides the total saves padding and a copy."""
        return (
            abs(math.log(slabs / target_slabs)) + (total % slabs > 0) + 4 * (-total % slabs) / total
        )

    return dataclasses.replace(plan, slabs=min(range(min_slabs, total + 1), key=compute_penalty))


def _read_chunk(x: Batch, index: Int[Array, ""], plan: Partition, padding: int) -> Chunk:
    """Returns chunk `index` of `x` with its halo, zero-padded."""
    rank = 1 if plan.strips == 1 else 2  # Of the axes that are gathered. The others are padded.
    lengths, rest = x.shape[1 + rank : -1], [n + 2 for n in plan.extent[rank:]]
    if tuple(rest) == lengths:
        rest[0] += 1  # Without any padding XLA would fuse the gather into the transform, slowly.
    slab_index = index * plan.slabs + jnp.arange(plan.slabs)
    flat_index, strip_index = jnp.divmod(slab_index, plan.strips)
    flat_index, depth_index = jnp.divmod(flat_index, plan.counts[0])  # The first is the sample's.
    inside = flat_index < len(x)
    for axis, position in enumerate([depth_index, strip_index][:rank], start=1):
        extent = plan.extent[axis - 1]
        coordinates = jnp.expand_dims(position * extent - padding, range(1, axis + 1))
        coordinates += lax.broadcasted_iota(coordinates.dtype, (1,) * axis + (extent + 2,), axis)
        inside = inside[..., None] & (coordinates >= 0) & (coordinates < x.shape[axis])
        flat_index = flat_index[..., None] * x.shape[axis] + coordinates
    rows = jnp.take(x.reshape(-1, *x.shape[1 + rank :]), flat_index, axis=0, mode="clip")
    rows = jnp.where(jnp.expand_dims(inside, range(1 + rank, x.ndim)), rows, 0)
    widths = [(padding, n - padding - length) for n, length in zip(rest, lengths, strict=True)]
    return jnp.pad(jnp.moveaxis(rows, 0, -2), [*[(0, 0)] * rank, *widths, (0, 0), (0, 0)])


def _transform_input(x: Batch, index: Int[Array, ""], plan: Partition, padding: int) -> Spectrum:
    chunk = _read_chunk(x, index, plan, padding)
    return _transform_tiles(chunk, [TRANSFORMS[m].input for m in plan.tile], plan)


def _transform_tiles(chunk: Chunk, matrices: Sequence[np.ndarray], plan: Partition) -> Spectrum:
    """Transforms every tile, one axis at a time. Only the last pass moves the points first."""
    rank, channels = len(plan.tile), chunk.shape[-1]
    chunk = chunk.reshape(*chunk.shape[:-2], -1)
    for i, (matrix, m, extent) in enumerate(zip(matrices, plan.tile, plan.extent, strict=True)):
        axis = 2 * i
        taps = [
            lax.slice_in_dim(chunk, t, t + extent - m + 1, m, axis) for t in range(len(matrix.T))
        ]
        if i < rank - 1:
            chunk = _apply_matrix(matrix, taps, axis + 1)
        else:
            chunk = _apply_matrix(
                matrix, [jnp.moveaxis(t, range(1, axis, 2), range(i)) for t in taps], i
            )
    return chunk.reshape(math.prod(plan.points), -1, channels)


def _transform_output(spectrum: Spectrum, plan: Partition) -> Float[Array, "slab *_space channel"]:
    chunk = spectrum.reshape(*plan.points, *plan.slab_counts, -1)
    for i, m in reversed(list(enumerate(plan.tile))):
        chunk = _apply_matrix(TRANSFORMS[m].output, jnp.unstack(chunk, axis=i), 2 * i + 1)
    return jnp.moveaxis(chunk.reshape(*plan.extent, plan.slabs, -1), -2, 0)


def _allocate_chunks(x: Batch, weights: Array, plan: Partition) -> Chunks:
    """Returns a buffer for the output. Its values, which are all overwritten, are taken from `x`.

    XLA would make each buffer of zeros a copy of one array, long before it is needed.
    """
    return jnp.full((plan.chunks, plan.slabs, *plan.extent, weights.shape[-1]), x[(0,) * x.ndim])


def _write_chunk(
    chunks: Chunks, index: Int[Array, ""], spectrum: Spectrum, plan: Partition
) -> Chunks:
    return lax.dynamic_update_index_in_dim(
        chunks, _transform_output(spectrum, plan), index, 0, allow_negative_indices=False
    )


def _assemble_chunks(chunks: Chunks, plan: Partition) -> Batch:
    slabs = chunks.reshape(-1, *chunks.shape[2:])[: math.prod(plan.slab_grid)]
    ordered = slabs.reshape(*plan.slab_grid, *slabs.shape[1:]).swapaxes(2, 3)
    padded_output = ordered.reshape(plan.batch, *np.multiply(plan.counts, plan.tile), -1)
    if plan.strips > 1:  # XLA would merge the transpose into a norm's sums, which then are scalar.
        padded_output = lax.optimization_barrier(padded_output)
    return padded_output[:, *map(slice, plan.size)]


def _transform_kernel(kernel: Kernel, plan: Partition) -> Float[Array, "point inputs outputs"]:
    return jnp.tensordot(plan.kernel_transform, kernel.reshape(-1, *kernel.shape[-2:]), 1)


def _apply_matrix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Returns `matrix @ parts`, with the matrix's rows along a new `axis`.

    It is computed in two halves because XLA ends a fusion at a concatenation, and drops
    `optimization_barrier` before it fuses. Fused passes would redo each other's sums.
    """

    parts = [lax.expand_dims(part, [axis]) for part in parts]

    def apply_rows(rows: np.ndarray) -> Array:
        shape = [len(rows) if i == axis else 1 for i in range(parts[0].ndim)]
        products = (
            lax.mul(column.reshape(shape).astype(np.float32), part)
            for column, part in zip(rows.T, parts, strict=True)
            if column.any()
        )
        return functools.reduce(lax.add, products)

    return lax.concatenate([apply_rows(rows) for rows in np.array_split(matrix, 2)], axis)
