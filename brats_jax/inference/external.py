"""Predicts with a converted model as the tool that trained it does.

nnU-Net and MONAI blend logits, not probabilities, and resample them before they choose labels.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from brats_jax.config.predict_settings import PredictSettings
from brats_jax.data.external_pipeline import (
    ExternalPipeline,
    NetworkGrid,
    find_network_grid,
    preprocess_externally,
    select_images,
)
from brats_jax.data.grids import Box, get_box_shape
from brats_jax.data.scans import Scan
from brats_jax.errors import UserError
from brats_jax.heads import Head
from brats_jax.inference import sliding_window
from brats_jax.inference.fusion import DeviceLabels
from brats_jax.inference.padded_volume import DeviceImage, PaddedVolume, pad_to_device
from brats_jax.inference.predictors import build_forward, choose_batch_size, replicate_variables
from brats_jax.inference.sliding_window import WeightedSums
from brats_jax.inference.tiles import Probabilities, Tiling
from brats_jax.labels import LabelSchema
from brats_jax.models.network import Network, Variables
from brats_jax.runs.members import Member

VolumeLogits = Float[Array, "_class _depth _height _width"]
FLOAT16_QUANTUM = 2.0**-24  # Its smallest positive value.


class AxisSampling(NamedTuple):
    """Where each output voxel along one axis reads the network's logits.

    Attributes:
      previous_index: The voxel before it.
      fraction: The weight of the voxel after it. None if that is 0 for all.
      is_covered: False outside of the network's grid, where the output is background.
    """

    previous_index: Int[np.ndarray, " voxel"]
    fraction: Float[np.ndarray, " voxel"] | None
    is_covered: Bool[np.ndarray, " voxel"]


@dataclasses.dataclass(frozen=True)
class ExternalVolume:
    """A converted network's padded input `image`, and the `box` of the case in it.

    `samplings` map each of its axes to the output's axis in `axes`.
    """

    image: DeviceImage
    box: Box
    axes: tuple[int, ...]
    samplings: tuple[AxisSampling, ...]


def validate_external_member(member: Member, network: Network) -> None:
    """Raises a `UserError` unless the pipeline of the converted `member` fits its `network`."""
    assert member.pipeline
    heads, pairs = network.model.heads, member.pipeline.region_labels
    if len(heads) > 1 or network.model.context > 1 or member.settings.predict.output_size:
        raise UserError(
            f"{member.name} is converted, so it predicts whole tiles with one head; got "
            f"predict.keep={member.settings.predict.output_size} and {len(heads)} heads."
        )
    if any(name not in heads[0].classes or t not in member.schema.tissues for name, t in pairs):
        raise UserError(
            f"pipeline.region_labels of {member.name} must pair the classes {heads[0].classes} "
            f"with the tissues {member.schema.tissues}; got {pairs!r:.120}."
        )


def load_external_scan(
    scan: Scan, member: Member, output: PaddedVolume, output_box: Box
) -> ExternalVolume:
    """Returns `scan` as the converted `member` preprocesses it, on the device.

    Its predictions get the voxels of `output`, which covers `output_box` of the scan.
    """
    assert member.pipeline
    scan = select_images(scan, member.normalisations)
    grid = find_network_grid(scan, member.pipeline, member.settings.data.voxel_size)
    image, box = pad_to_device(
        preprocess_externally(
            scan, member.schema.sequences, member.normalisations, member.pipeline, grid
        )
    )
    samplings = (_plan_sampling(grid, axis, box, output, output_box) for axis in range(3))
    return ExternalVolume(image, box, grid.axes, tuple(samplings))


def create_external_predictor(
    network: Network, variables: Variables, settings: PredictSettings, pipeline: ExternalPipeline
) -> Callable[[ExternalVolume, tuple[int, ...]], WeightedSums]:
    """Returns a function from a volume and the axes to mirror its tiles along to summed logits."""
    mesh, variables = replicate_variables(variables)
    model, (head,) = network.model, network.model.heads

    def sum_logits(volume: ExternalVolume, flips: tuple[int, ...]) -> WeightedSums:
        padded_shape = volume.image.shape[:3]
        tiling = Tiling.from_settings(
            settings, get_box_shape(volume.box), padded_shape, model.multiple, model.context
        )
        forward = build_forward(network, (head.name,), tiling.tile, mesh, as_logits=True)

        def forward_mirrored(tiles: Array) -> Array:
            logits = forward(variables, jnp.flip(tiles, [axis + 1 for axis in flips]))[head.name]
            return jnp.flip(logits, [axis + 2 for axis in flips])

        return sliding_window.sum_tiles(
            forward_mirrored,
            volume.image,
            sliding_window.find_origins(volume.box, tiling.tile, settings.overlap, pipeline.tool),
            sliding_window.compute_weights(tiling.tile, pipeline.tool),
            choose_batch_size(tiling, padded_shape, mesh),
            mesh,
        )

    return sum_logits


def compute_logits(sums: WeightedSums, volume: ExternalVolume) -> VolumeLogits:
    """Returns the mean logits in `sums`, resampled from `volume` to the output's grid."""
    return _resample_logits(sums, volume.samplings, volume.axes)


def compute_probabilities(
    logits: VolumeLogits, volume: ExternalVolume, head: Head, pipeline: ExternalPipeline
) -> Probabilities:
    """Returns the tissue probabilities for the `logits` of `head` in `volume`."""
    coverage = [volume.samplings[axis].is_covered for axis in np.argsort(volume.axes)]
    return _compute_probabilities(logits, coverage, head, pipeline.region_labels)


@functools.partial(jax.jit, static_argnames=("schema", "region_labels"))
def choose_external_labels(
    probabilities: Probabilities, schema: LabelSchema, region_labels: tuple[tuple[str, str], ...]
) -> DeviceLabels:
    """Returns the most probable tissue, or that of the last of `region_labels` above 0.5."""
    if not region_labels:
        return probabilities.argmax(0).astype(jnp.uint8)
    labels, total = (
        jnp.zeros(probabilities.shape[1:], jnp.uint8),
        jnp.zeros(probabilities.shape[1:]),
    )
    for _, tissue in reversed(region_labels):
        label = schema.tissues.index(tissue)
        total += probabilities[label]
        labels = jnp.where((labels == 0) & (total > 0.5), label, labels)
    return labels


def _plan_sampling(
    grid: NetworkGrid, axis: int, box: Box, output: PaddedVolume, output_box: Box
) -> AxisSampling:
    """Returns the sampling of the network's `axis`, whose voxels of the case are in `box`."""
    output_axis, length = grid.axes[axis], grid.shape[axis]
    span, scan_span = output.box[output_axis], output_box[output_axis]
    voxel_count = span.stop - span.start
    voxels = np.arange(output.foreground.shape[output_axis]) - span.start
    scale = (scan_span.stop - scan_span.start) / voxel_count
    positions = grid.locate_voxels(axis, scan_span.start + scale * (voxels + 0.5) - 0.5)
    is_covered = (voxels >= 0) & (voxels < voxel_count) & (abs(2 * positions + 1 - length) < length)
    positions = np.clip(
        np.floor(positions + 0.5) if axis == grid.thick_axis else positions, 0, None
    )
    index, fraction = np.divmod(np.minimum(positions, length - 1), 1)
    return AxisSampling(
        (box[axis].start + index).astype(np.int32),
        fraction.astype(np.float32) if fraction.any() else None,
        is_covered,
    )


@functools.partial(jax.jit, static_argnames="axes")
def _resample_logits(
    sums: WeightedSums, samplings: Sequence[AxisSampling], axes: tuple[int, ...]
) -> VolumeLogits:
    # nnU-Net sums in float16. That rounds small logits to 0 in a volume's corners.
    logits = sliding_window.divide_by_weights(jnp.round(sums / FLOAT16_QUANTUM) * FLOAT16_QUANTUM)
    for axis, (index, fraction, _) in enumerate(samplings, start=1):
        before, after = (logits.take(i, axis, mode="clip") for i in (index, index + 1))
        if fraction is None:
            logits = before
        else:
            weights = jnp.expand_dims(fraction, [other for other in range(4) if other != axis])
            logits = before + weights * (after - before)
    return logits.transpose(0, *(1 + np.argsort(axes)))


@functools.partial(jax.jit, static_argnames=("head", "region_labels"))
def _compute_probabilities(
    logits: VolumeLogits,
    coverage: Sequence[Array],
    head: Head,
    region_labels: tuple[tuple[str, str], ...],
) -> Probabilities:
    tissues = head.scheme.tissues
    if region_labels:  # Each region keeps the probability that the later ones leave.
        maps, taken = [jnp.zeros(logits.shape[1:])] * len(tissues), jnp.zeros(logits.shape[1:])
        for name, tissue in reversed(region_labels):
            total = jnp.maximum(taken, jax.nn.sigmoid(logits[head.classes.index(name)]))
            maps[tissues.index(tissue)], taken = total - taken, total
        maps[0] = 1 - taken
    else:
        maps = [p[0] for p in head.tissue_probabilities(jnp.moveaxis(logits, 0, -1)[None])]
    is_covered = functools.reduce(jnp.logical_and, jnp.meshgrid(*coverage, indexing="ij"))
    return jnp.stack([jnp.where(is_covered, p, float(i == 0)) for i, p in enumerate(maps)])
