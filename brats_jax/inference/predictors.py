"""A predictor maps a padded volume to tissue probabilities: a network, or a mean of predictors."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from brats_jax.config.predict_settings import PredictSettings
from brats_jax.data.grids import get_box_shape
from brats_jax.inference.fusion import fuse_heads
from brats_jax.inference.padded_volume import DeviceMask, PaddedVolume
from brats_jax.inference.tiles import Probabilities, TileOutputs, Tiles, Tiling, predict_tiles
from brats_jax.models.mode import ALL_ROWS, Mode
from brats_jax.models.network import Network, Variables
from brats_jax.runtime import platform

Predictor = Callable[[PaddedVolume], Probabilities]


def create_network_predictor(
    network: Network, variables: Variables, settings: PredictSettings
) -> Predictor:
    """Returns a predictor that runs `network` with `variables` on the tiles of `settings`.

    It shards the tiles over this process's devices, and fuses the heads if there are three.
    """
    model, (mesh, variables) = network.model, replicate_variables(variables)
    head_names = tuple(head.name for head in model.heads)

    def predict_heads(
        heads: tuple[str, ...], volume: PaddedVolume, mask: DeviceMask
    ) -> dict[str, Probabilities]:
        case_shape = get_box_shape(volume.box)
        tiling = Tiling.from_settings(
            settings, case_shape, mask.shape, model.multiple, model.context
        )
        batch_size = choose_batch_size(tiling, mask.shape, mesh)
        forward = build_forward(network, heads, tiling.output_size, mesh)
        return predict_tiles(
            functools.partial(forward, variables), volume, mask, tiling, batch_size, mesh
        )

    def predict_volume(volume: PaddedVolume) -> Probabilities:
        if len(head_names) == 1:
            return predict_heads(head_names, volume, volume.foreground)[head_names[0]]
        if model.heads_share_work:
            outputs = predict_heads(head_names, volume, volume.foreground)
            return fuse_heads(lambda head, _: outputs[head], volume.foreground, network.schema)
        return fuse_heads(
            lambda head, mask: predict_heads((head,), volume, mask)[head],
            volume.foreground,
            network.schema,
        )

    return predict_volume


def replicate_variables(variables: Variables) -> tuple[Mesh, Variables]:
    """Returns the mesh of this process's devices, and `variables` on each of them."""
    mesh = Mesh(jax.local_devices(), "tiles")
    return mesh, jax.device_put(variables, NamedSharding(mesh, PartitionSpec()))


def choose_batch_size(tiling: Tiling, padded_shape: tuple[int, ...], mesh: Mesh) -> int:
    """Returns how many tiles of a volume of `padded_shape` one call on `mesh` takes."""
    tiles_per_device = math.ceil(tiling.count_tiles(padded_shape) / mesh.size)
    max_tiles_per_device = max(1, platform.get_current().voxels_per_call // math.prod(tiling.tile))
    return mesh.size * min(tiles_per_device, max_tiles_per_device)


def list_flips(axes: Iterable[int]) -> list[tuple[int, ...]]:
    """Returns every combination of `axes`, starting with the empty one."""
    distinct = sorted(set(axes))
    return [flip for n in range(len(distinct) + 1) for flip in itertools.combinations(distinct, n)]


def predict_flipped(
    predictor: Predictor, volume: PaddedVolume, axes: tuple[int, ...]
) -> Probabilities:
    """Returns the output of `predictor` for `volume` mirrored along `axes`, mirrored back."""
    if not axes:
        return predictor(volume)
    return jnp.flip(predictor(volume.flip_axes(axes)), [axis + 1 for axis in axes])


def compute_weighted_mean(
    outputs: Iterable[Probabilities], weights: Sequence[float]
) -> Probabilities:
    """Returns the mean of `outputs` under `weights` that sum to 1, holding one output at a time."""
    total: Any = 0.0
    for output, weight in zip(outputs, weights, strict=True):
        total = output if len(weights) == 1 else _add_scaled(total, output, weight)
    return total


@jax.jit
def _add_scaled(
    total: Probabilities | float, output: Probabilities, weight: float
) -> Probabilities:
    return total + weight * output


@functools.lru_cache(maxsize=64)
def build_forward(
    network: Network,
    heads: tuple[str, ...],
    output_size: tuple[int, ...],
    mesh: Mesh,
    *,
    as_logits: bool = False,
) -> Callable[[Variables, Tiles], dict[str, TileOutputs]]:
    """Returns the sharded forward pass to the tissue probabilities of `heads`, or their logits.

    Runs with one architecture share its compilation.
    """

    def forward(variables: Variables, tiles: Tiles) -> dict[str, TileOutputs]:
        mode = Mode(rows=tuple((head, ALL_ROWS) for head in heads), keep=output_size)
        logits, _ = network(variables, tiles, mode)
        if as_logits:
            return {head: jnp.moveaxis(scales[0], -1, 1) for head, scales in logits.items()}
        return {
            head.name: jnp.stack(head.tissue_probabilities(logits[head.name][0]), 1)
            for head in network.model.heads
            if head.name in heads
        }

    replicated, sharded = PartitionSpec(), PartitionSpec("tiles")
    return jax.jit(
        jax.shard_map(
            forward, mesh=mesh, in_specs=(replicated, sharded), out_specs=sharded, check_vma=False
        )
    )
