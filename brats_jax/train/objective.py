"""Computes every task's loss terms over the global batch, from one device's patches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from brats_jax.heads.head import BackgroundMask, Labels
from brats_jax.labels import IGNORE_INDEX
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import Scalar
from brats_jax.models.mode import Mode
from brats_jax.models.network import Network, Variables
from brats_jax.ops import partitions
from brats_jax.ops.resample import Features
from brats_jax.train.input.augment import Augmentation
from brats_jax.train.optim.loss_parameters import LossParameters
from brats_jax.train.phases import Phase, Task

DEVICE_AXIS = "devices"
Objective = Callable[
    [Variables, Mapping[str, LossParameters], Mapping[str, Array]], tuple[dict[str, Scalar], Any]
]


def make_objective(
    network: Network,
    augment: Augmentation,
    phase: Phase,
    device_count: int,
    *,
    remat: bool = False,
    deep_supervision: str = "halving",
    voxel_size: Sequence[float] = (1.0, 1.0, 1.0),
    axis_name: str | None = DEVICE_AXIS,
) -> Objective:
    """Returns `(variables, loss_params, microbatch) -> (terms, batch_stats)` for `phase`.

    It applies `augment` and `network`. Its terms are unweighted, and keyed "TASK/TERM".

    Args:
      device_count: The number of devices over which the result is mapped.
      remat, deep_supervision: As in `TrainSettings`.
      voxel_size: The patches' spacing in mm, as (depth, height, width).
      axis_name: The mapped axis. None if the result is not mapped, on one device.
    """
    replica_count = phase.count_replicas(device_count)
    if replica_count == 1 < phase.partition_count:
        axis_name = None  # XLA cannot partition a collective over an axis of size 1.
    task_indices = phase.get_batch_indices(device_count)
    shared_indices = {
        task.name: [
            i for source in task.settings.source_tasks for i in task_indices.get(source, ())
        ]
        for task in phase.tasks
    }
    all_indices = {name: [*task_indices[name], *shared_indices[name]] for name in task_indices}
    index_ranges = {name: range(min(ids), max(ids) + 1) for name, ids in all_indices.items()}
    row_ranges = {
        name: (indices[0] // replica_count, indices[-1] // replica_count + 1)
        for name, indices in index_ranges.items()
    }

    def make_row_mask(indices: Sequence[int]) -> Bool[Array, " batch"]:
        """Returns which of this device's rows are at `indices` of the global microbatch."""
        mask = np.isin(range(phase.count_rows_per_device(device_count) * replica_count), indices)
        replica = jax.lax.axis_index(axis_name) if axis_name else 0
        return jnp.asarray(mask.reshape(-1, replica_count))[:, replica]

    def make_sample_mask(task: Task, labels: Labels) -> Bool[Array, " batch"]:
        """Selects the patches of `task`, and shared ones that contain enough of its region."""
        if not shared_indices[task.name]:
            return make_row_mask(task_indices[task.name])
        in_region = jnp.asarray(network.schema.get_membership(task.settings.shared_region))[labels]
        in_region &= labels != IGNORE_INDEX
        is_eligible = in_region.mean((1, 2, 3)) >= task.settings.shared_region_fraction
        is_shared = is_eligible & make_row_mask(shared_indices[task.name])
        return is_shared | make_row_mask(task_indices[task.name])

    def make_voxels(task: Task, logits: Array, targets: Array, sample_mask: Array) -> Voxels:
        """Pairs `logits` of any scale with the one of `targets` at the centre of each voxel."""
        strides = [n // m for n, m in zip(targets.shape[1:], logits.shape[1:4], strict=True)]
        targets = targets[:, *(slice(stride // 2, None, stride) for stride in strides)]
        spacing = np.multiply(voxel_size, strides)
        channels = task.head.channels()
        return Voxels(logits, targets, channels, sample_mask, axis_name, spacing=spacing)

    def compute_terms(
        variables: Variables,
        loss_params: Mapping[str, LossParameters],
        microbatch: Mapping[str, Array],
    ) -> tuple[Any, Any]:
        seeds, valid_mask = microbatch["seeds"], microbatch["real"]
        image, labels, background_mask = map(
            partitions.partition, _augment_patches(augment, microbatch)
        )
        mode = Mode(
            training=True,
            seeds=seeds,
            real=valid_mask,
            axis_name=axis_name,
            remat=remat,
            rows=tuple(row_ranges.items()),
            head_masks={name: valid_mask & make_row_mask(r) for name, r in index_ranges.items()},
            may_have_padding=phase.count_padding(device_count) > 0,
        )
        logits, batch_stats = network(variables, image, mode)

        terms: dict[str, Scalar] = {}
        for task in phase.tasks:
            rows = slice(*row_ranges[task.name])
            targets = task.head.encode_labels(labels[rows], background_mask[rows])
            sample_mask = (valid_mask & make_sample_mask(task, labels))[rows]
            scales = [make_voxels(task, x, targets, sample_mask) for x in logits[task.name]]
            weights = get_scale_weights(deep_supervision, len(scales))
            for term in task.terms:
                options = loss_params[task.name].options.get(term.name, {})
                losses = [
                    weight * term(voxels, **options)
                    for voxels, weight in zip(scales, weights, strict=True)
                    if weight
                ]
                terms[f"{task.name}/{term.name}"] = jnp.stack(losses).sum()
        return terms, batch_stats

    return compute_terms


def get_scale_weights(deep_supervision: str, scale_count: int) -> list[float]:
    """Returns the loss's weight at each scale, from the finest, for `train.deep_supervision`."""
    weights = 0.5 ** np.arange(scale_count)
    if deep_supervision == "nnunet" and scale_count > 1:
        weights[-1] = 0
        weights /= weights.sum()
    return weights.tolist()


def _augment_patches(
    augment: Augmentation, microbatch: Mapping[str, Array]
) -> tuple[Features, Labels, BackgroundMask]:
    """Applies `augment`, unless a "background_mask" in `microbatch` shows that it was applied."""
    image, labels = microbatch["image"].astype(jnp.float32), microbatch["labels"]
    if "background_mask" in microbatch:
        return image, labels, microbatch["background_mask"]
    # Flips and filters span the whole depth, so each partition augments the whole patch.
    return partitions.replicate(augment(image, labels, microbatch["seeds"]))
