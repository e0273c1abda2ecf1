"""Sliding-window inference for any callable, with nnU-Net's or MONAI's tiles and weights."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from brats_jax.config.data_settings import PatchSize
from brats_jax.config.schema import Fraction, PositiveInt, validate_value
from brats_jax.data.grids import Box
from brats_jax.errors import UserError
from brats_jax.inference.padded_volume import DeviceImage
from brats_jax.inference.tiles import Shape, TileOutputs, Tiles, Tiling, accumulate_tiles

Convention = Literal["nnunet", "monai"]
WeightedSums = Float[Array, "_output depth height width"]  # The last output is the total weight.
Weights = Float[Array, "depth height width"]


def predict_sliding_window(
    function: Callable[[Array], Array],
    image: Float[np.ndarray | Array, "*shape"],
    tile: Sequence[int],
    *,
    overlap: float = 0.5,
    batch_size: int = 1,
) -> Float[Array, "depth height width output"]:
    """Returns the Gaussian-weighted mean of `function` over the tiles of `image`, as in nnU-Net.

    Args:
      function: Maps float32 (batch_size, *tile, channel) to (batch_size, *tile, output). It is
        called as it is, so wrap a JAX function in `jax.jit`.
      image: (depth, height, width, channel). It is zero-padded where it is smaller than `tile`.
      tile: The depth, height and width of a tile, in voxels.
      overlap: The minimum fraction by which neighbouring tiles overlap.
      batch_size: The number of tiles in each call.
    """
    size = validate_value(PatchSize, np.asarray(tile).tolist(), "tile")
    validate_value(Fraction, overlap, "overlap")
    validate_value(PositiveInt, batch_size, "batch_size")
    if image.ndim != 4:
        raise UserError(f"image must be (depth, height, width, channel); got {image.shape}.")

    def forward(tiles: Tiles) -> TileOutputs:
        outputs = jnp.asarray(function(tiles), jnp.float32)
        if outputs.shape[:-1] != tiles.shape[:-1]:
            raise UserError(
                f"function must map {tiles.shape} to {(*tiles.shape[:-1], 'output')}; "
                f"got {outputs.shape}."
            )
        return jnp.moveaxis(outputs, -1, 1)

    origins = find_origins(tuple(slice(0, n) for n in image.shape[:3]), size, overlap, "nnunet")
    weights, mesh = compute_weights(size, "nnunet"), Mesh(jax.local_devices()[:1], "tiles")
    sums = sum_tiles(forward, jnp.asarray(image, jnp.float32), origins, weights, batch_size, mesh)
    return jnp.moveaxis(divide_by_weights(sums), 0, -1)


def find_origins(
    box: Box, tile: Shape, overlap: float, convention: Convention
) -> Int[np.ndarray, "tile 3"]:
    """Returns the first voxel of each `tile` that covers `box`. A larger tile is centred on it.

    nnU-Net spaces the tiles evenly. MONAI keeps a fixed stride, and moves the last tile back.
    """

    def find_starts(span: slice, size: int) -> np.ndarray:
        excess = span.stop - span.start - size
        if excess <= 0:
            return np.array([span.start - -excess // 2])
        stride = max(1, size * (1 - overlap))
        if convention == "monai":
            return span.start + np.append(np.arange(0, excess, int(stride)), excess)
        step_count = math.ceil(excess / stride)
        return span.start + np.round(excess / step_count * np.arange(step_count + 1))

    return np.array(list(itertools.product(*map(find_starts, box, tile))), np.int32)


@functools.lru_cache(maxsize=4)
def compute_weights(tile: Shape, convention: Convention) -> Float[np.ndarray, "depth height width"]:
    """Returns the weight of each voxel of a `tile`: uniform, or nnU-Net's float16 Gaussian."""
    if convention == "monai":
        return np.ones(tile, np.float32)
    profiles = [np.exp(-0.5 * ((np.arange(n) - n // 2) / (n / 8)) ** 2) for n in tile]
    weights = (10 * functools.reduce(np.multiply.outer, profiles)).astype(np.float16)
    weights = weights.astype(np.float32)
    return np.maximum(weights, weights[weights > 0].min())


def sum_tiles(
    forward: Callable[[Tiles], TileOutputs],
    image: DeviceImage,
    origins: Int[np.ndarray, "tile 3"],
    weights: Float[np.ndarray, "_depth _height _width"],
    batch_size: int,
    mesh: Mesh,
) -> WeightedSums:
    """Returns the sums of `forward` over the tiles of `image` at `origins`, under `weights`.

    `forward` takes `batch_size` tiles, sharded over `mesh`.
    """
    tile, device_weights = weights.shape, jnp.asarray(weights)
    border = tuple(max(0, t - n) // 2 + 2 for t, n in zip(tile, image.shape, strict=False))
    totals = accumulate_tiles(
        lambda tiles: {"": _apply_weights(forward(tiles), device_weights)},
        image,
        origins,
        Tiling(tile, tile, border=border),
        batch_size,
        mesh,
    )
    return totals[""][:, *(slice(n, -n) for n in border)]


@jax.jit
def divide_by_weights(sums: WeightedSums) -> Float[Array, "output depth height width"]:
    """Returns the weighted means in `sums`. A voxel that is in no tile gets 0."""
    return sums[:-1] / jnp.where(sums[-1:] > 0, sums[-1:], 1)


@jax.jit
def _apply_weights(outputs: Array, weights: Weights) -> Array:
    """Returns `outputs` times `weights`, and `weights` as one more channel."""
    return jnp.concatenate([outputs, jnp.ones_like(outputs[:, :1])], 1) * weights[None, None]
