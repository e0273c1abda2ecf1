"""Sliding-window inference on the device. The host selects the tiles and queues the work."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from brats_jax.config.predict_settings import PredictSettings
from brats_jax.data.grids import Box
from brats_jax.inference.padded_volume import DeviceImage, DeviceMask, PaddedVolume
from brats_jax.runtime import platform

Probabilities = Float[Array, "_tissue _depth _height _width"]
Tiles = Float[Array, "tile _depth _height _width channel"]
TileOutputs = Float[Array, "tile tissue _depth _height _width"]
Origins = Int[Array, "tile 3"]
Shape = tuple[int, ...]
PADDING_ORIGIN = -(2**20)  # Of a tile that only fills a batch. It is out of every volume's bounds.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A sliding window. All sizes are in voxels, as (depth, height, width).

    Attributes:
      output_size: The central part of each `tile` that is used.
      overlap: The fraction by which neighbouring outputs overlap. They are then blended.
      context: The network's input is this many times as large as a tile.
      border: How far an output can extend beyond the padded volume, for any case in it.
    """

    tile: Shape
    output_size: Shape
    overlap: float = 0.0
    context: int = 1
    border: Shape = (0, 0, 0)

    @classmethod
    def from_settings(
        cls,
        settings: PredictSettings,
        case_shape: Shape,
        padded_shape: Shape,
        multiple: Sequence[int],
        context: int,
    ) -> Self:
        """Returns the tiling that `settings` give a volume of `padded_shape`.

        A tile size of 0 becomes that of `case_shape`, rounded up to the network's `multiple`.
        """
        sizes = zip(settings.tile, case_shape, multiple, strict=True)
        tile = tuple(size or m * math.ceil(n / m) for size, n, m in sizes)
        tiling = cls(tile, settings.output_size or tile, settings.overlap, context)
        border = []
        for axis, length in enumerate(padded_shape):
            starts = tiling._get_starts(length if settings.tile[axis] else case_shape[axis], axis)
            excess = starts[-1] + tiling.output_size[axis] - starts[0] - length
            border.append(max(0, excess) // 2 + 2)  # Centring rounds twice.
        return dataclasses.replace(tiling, border=tuple(border))

    def count_tiles(self, shape: Shape) -> int:
        """Returns how many tiles cover a volume of `shape`, including empty ones."""
        return math.prod(len(self._get_starts(n, axis)) for axis, n in enumerate(shape))

    def find_origins(self, mask: DeviceMask, box: Box) -> Int[np.ndarray, "tile 3"]:
        """Returns the first voxel of each output that tiles `box` and intersects `mask`."""
        starts = []
        for axis, (span, length) in enumerate(zip(box, mask.shape, strict=True)):
            in_box = span.start + np.array(self._get_starts(span.stop - span.start, axis), np.int32)
            padding = len(self._get_starts(length, axis)) - len(in_box)  # One shape for all cases.
            starts.append(np.pad(in_box, (0, padding), constant_values=PADDING_ORIGIN))
        indices = np.nonzero(np.asarray(_find_occupied_tiles(mask, starts, self.output_size)))
        return np.stack([s[i] for s, i in zip(starts, indices, strict=True)], 1)

    def _get_starts(self, extent: int, axis: int) -> list[int]:
        size = self.output_size[axis]
        if self.overlap and size < extent:
            count = math.ceil((extent - size) / max(1, size * (1 - self.overlap))) + 1
            return np.linspace(0, extent - size, count).round().astype(int).tolist()
        count = math.ceil(extent / size)
        return [(extent - count * size) // 2 + i * size for i in range(count)]


def predict_tiles(
    forward: Callable[[Tiles], Mapping[str, TileOutputs]],
    volume: PaddedVolume,
    mask: DeviceMask,
    tiling: Tiling,
    batch_size: int,
    mesh: Mesh,
) -> dict[str, Probabilities]:
    """Returns each head's probabilities for `volume`, which are background outside `mask`.

    `forward` takes `batch_size` tiles, sharded over the devices of `mesh`.
    """
    origins = tiling.find_origins(mask, volume.box)
    totals = accumulate_tiles(forward, volume.image, origins, tiling, batch_size, mesh)
    return {head: _normalise_total(total, mask, tiling) for head, total in totals.items()}


def accumulate_tiles(
    forward: Callable[[Tiles], Mapping[str, TileOutputs]],
    image: DeviceImage,
    origins: Int[np.ndarray, "tile 3"],
    tiling: Tiling,
    batch_size: int,
    mesh: Mesh,
) -> dict[str, Probabilities]:
    """Returns the sums of `forward`'s outputs for the tiles of `image` at `origins`.

    They include `tiling.border`, and are Gaussian-weighted if `tiling.overlap` is not 0.
    """
    batch_count = max(1, math.ceil(len(origins) / batch_size))
    padding = batch_count * batch_size - len(origins)
    origins = np.pad(origins, [(0, padding), (0, 0)], constant_values=PADDING_ORIGIN)
    replicated, sharded = (NamedSharding(mesh, PartitionSpec(*s)) for s in ((), mesh.axis_names))
    padded = jax.device_put(_pad_for_tiles(image, tiling), replicated)
    device = jax.local_devices()[0]

    totals: dict[str, Probabilities] = {}
    outputs: Mapping[str, TileOutputs] = {}
    for batch in np.split(origins, batch_count):
        previous_outputs = outputs
        outputs = forward(_extract_tiles(padded, jax.device_put(batch, sharded), tiling))
        if platform.get_current().shares_memory:  # A CPU allocates each queued call's outputs.
            jax.block_until_ready(previous_outputs)
        for head, output in outputs.items():
            if head not in totals:
                shape = np.add(image.shape[:3], 2 * np.array(tiling.border))
                totals[head] = jnp.zeros((output.shape[1], *shape), device=device)
            for shard in output.addressable_shards:
                data = jax.device_put(shard.data, device)
                totals[head] = _add_outputs(totals[head], data, batch[shard.index[0]], tiling)
    return totals


@functools.partial(jax.jit, static_argnames="output_size")
def _find_occupied_tiles(
    mask: DeviceMask, starts: Sequence[Array], output_size: Shape
) -> Bool[Array, "d h w"]:
    """Returns, for each combination of the axes' `starts`, whether the output meets `mask`."""
    windows = []
    for start, size, length in zip(starts, output_size, mask.shape, strict=True):
        offsets = jnp.arange(length)[None] - start[:, None]
        windows.append(jnp.float32((offsets >= 0) & (offsets < size)))
    return jnp.einsum("dhw,id,jh,kw->ijk", jnp.float32(mask), *windows) > 0


@functools.partial(jax.jit, static_argnames="tiling")
def _pad_for_tiles(image: DeviceImage, tiling: Tiling) -> Float[Array, "d h w channel"]:
    """Pads `image` so that the input for the output at `origin` begins at `origin + border`."""
    widths = []
    for tile, output, border in zip(tiling.tile, tiling.output_size, tiling.border, strict=True):
        before = (tile - output) // 2 + (tiling.context - 1) * tile // 2
        widths.append((border + before, border + tiling.context * tile - output - before))
    return jnp.pad(image, [*widths, (0, 0)])


@functools.partial(jax.jit, static_argnames="tiling")
def _extract_tiles(padded: DeviceImage, origins: Origins, tiling: Tiling) -> Tiles:
    shape = *(tiling.context * n for n in tiling.tile), padded.shape[-1]

    def extract_tile(origin: Array) -> Array:
        return lax.dynamic_slice(padded, (*(origin + np.array(tiling.border)), 0), shape)

    return jax.vmap(extract_tile)(origins)


@functools.partial(jax.jit, static_argnames="tiling", donate_argnames="total")
def _add_outputs(
    total: Probabilities, outputs: TileOutputs, origins: Origins, tiling: Tiling
) -> Probabilities:
    if tiling.overlap:  # A network is most accurate in the centre of its tile.
        for axis, n in enumerate(tiling.output_size, start=2):
            gaussian = np.exp(-0.5 * np.linspace(-3, 3, n) ** 2) if n > 1 else np.ones(1)
            outputs *= jnp.expand_dims(np.float32(gaussian), [a for a in range(5) if a != axis])
    dimensions = lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (1, 2, 3))
    indices = origins + np.array([tiling.border])
    return lax.scatter_add(total, indices, outputs, dimensions, mode="drop")


@functools.partial(jax.jit, static_argnames="tiling")
def _normalise_total(total: Probabilities, mask: DeviceMask, tiling: Tiling) -> Probabilities:
    total = total[:, *(slice(border, -border) for border in tiling.border)]
    if tiling.overlap:  # Probabilities sum to 1, so the sum over tissues is the total weight.
        total /= functools.reduce(jnp.add, total)[None]
    background = jnp.eye(len(total), 1).reshape(-1, 1, 1, 1)
    return jnp.where(mask[None], total, background)
