"""The training state and step, for a loop of one's own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from brats_jax.api.batch_layout import TASK_PREFIX, get_mesh, list_phases, split_devices
from brats_jax.api.models import SegmentationModel
from brats_jax.config.loading import apply_overrides
from brats_jax.config.train_settings import AugmentSettings, OptimizerSettings
from brats_jax.errors import UserError
from brats_jax.losses.arguments import validate_indices
from brats_jax.losses.voxels import Voxels
from brats_jax.losses.voxelwise import Scalar
from brats_jax.models.network import Variables
from brats_jax.runtime import platform, startup
from brats_jax.train import state as internal
from brats_jax.train.input.augment import build_augmentation
from brats_jax.train.objective import DEVICE_AXIS
from brats_jax.train.optim import loss_parameters
from brats_jax.train.optim.optimizers import Optimizer
from brats_jax.train.phases import Phase
from brats_jax.train.plan import TrainingPlan, make_plan
from brats_jax.train.resuming import create_initial_state
from brats_jax.train.step import Batch, Metrics


class TrainState(internal.TrainState):
    """A pytree of everything that a step updates.

    Attributes:
      step: The number of completed steps, which the schedules follow.
      params, batch_stats: The weights for inference. `variables` has both, for `apply` and
        `save_model`.
      optimizer: The optimiser's state.
      transformation: The optax transformation, if it is not the config's.
    """

    step: Any = 0
    transformation: optax.GradientTransformation | None = flax.struct.field(
        pytree_node=False, default=None
    )


def create_train_state(
    model: SegmentationModel,
    optimizer: optax.GradientTransformation | None = None,
    *,
    variables: Variables | None = None,
) -> TrainState:
    """Returns the state before the first step, on every device.

    Args:
      model: From `build_model`.
      optimizer: Any optax transformation. The default is the config's, with its schedule.
      variables: The initial weights. The default is `model.variables`. To start from a stored
        model, set `train.init_from` instead, which also takes its channel order and normalisation.
    """
    plan = _replace_optimizer(model.plan, optimizer)
    state = create_initial_state(plan)
    if variables is not None:
        state = state.replace(**model.validate_variables(variables))
    if variables is not None or plan.settings.train.init_from:  # Some states copy the parameters.
        state = state.replace(optimizer=jax.jit(plan.optimizer.init)(state.params))
    state = TrainState(**vars(state), step=np.int32(0), transformation=optimizer)
    return jax.device_put(state, NamedSharding(get_mesh(), PartitionSpec()))


def make_train_step(
    model: SegmentationModel,
    loss: str | Callable[[Voxels], Scalar] | None = None,
    *,
    axis_name: str | None = None,
) -> Callable[[TrainState, Batch], tuple[TrainState, Metrics]]:
    """Returns the step of `train` as a pure function, `(state, batch) -> (state, metrics)`.

    It is compiled and divides the batch over the devices, and it composes with `jit`, `vmap`,
    `scan` and `pmap`. `metrics` has "loss", and each term as "loss/TASK/TERM". A batch that is not
    from `make_batches` needs only "image" and "labels", and may have any size. Labels out of
    range are an error, or under a transformation make the loss NaN.

    Args:
      model: From `build_model`.
      loss: A loss's name, or a function of `Voxels`. The default is the config's.
      axis_name: For your own `pmap` or `shard_map` with this axis. Each device then passes its
        shard of the batch, and gets the state that one device would.
    """
    plan = model.plan
    if loss is not None:
        overrides = {f"tasks.{name}.loss": loss for name in plan.settings.tasks}
        plan = make_plan(apply_overrides(plan.settings, overrides), model.schema)
    compiled_step = jax.jit(
        functools.partial(_run_step, plan, axis_name),
        compiler_options=startup.get_compiler_options(),
    )
    learnt = loss_parameters.create_states(plan.phases)
    may_queue_steps = platform.get_current().max_pending_steps > 0

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        _validate_batch(model, batch)
        if jax.tree.structure(state.learnt) != jax.tree.structure(learnt):  # type: ignore[operator]
            state = state.replace(learnt=learnt)  # The state was made for the config's loss.
        result = compiled_step(state, batch)
        return result if may_queue_steps else jax.block_until_ready(result)

    return train_step


def _validate_batch(model: SegmentationModel, batch: Batch) -> None:
    """Raises a `UserError` unless `batch` has an image and labels that fit `model`."""
    if not (isinstance(batch, Mapping) and {"image", "labels"} <= batch.keys()):
        actual = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise UserError(f'batch must be a dict with "image" and "labels"; got {actual}.')
    if (shape := model.validate_image(batch["image"])) != np.shape(batch["labels"]):
        raise UserError(
            f"labels must have the shape {shape}, for an image of {batch['image'].shape}; "
            f"got {np.shape(batch['labels'])}."
        )
    if "seeds" not in batch:  # Fetching the labels of `make_batches` would stall the devices.
        validate_indices(batch["labels"], len(model.schema.tissues))


def _run_step(
    plan: TrainingPlan, axis_name: str | None, state: TrainState, batch: Batch
) -> tuple[TrainState, Metrics]:
    """Arranges the flat `batch` as the loader does, and runs the step of `plan` on it."""
    plan = _replace_optimizer(plan, state.transformation)
    if axis_name:
        batch = jax.lax.all_gather(batch, axis_name, tiled=True)
    is_valid = validate_indices(batch["labels"], len(plan.network.schema.tissues))
    phase, batch = _select_phase(plan, batch), _complete_batch(batch, state.step)
    progress = jnp.clip(phase.get_progress(state.step), 0, 1)
    updated, metrics = _map_step(plan, phase, axis_name, state, batch, progress)
    if is_valid is not None:  # Traced labels cannot raise.
        metrics["loss"] = jnp.where(is_valid, metrics["loss"], jnp.nan)
    if state.transformation:
        del metrics["learning_rate"]  # It is the config's.
    return state.replace(**vars(updated) | {"step": state.step + 1}), metrics


def _map_step(
    plan: TrainingPlan,
    phase: Phase,
    axis_name: str | None,
    state: TrainState,
    batch: Batch,
    progress: Scalar,
) -> tuple[internal.TrainState, Metrics]:
    """Runs the step on each device's rows of `batch`. Inside a map it adds no map of its own."""
    mesh, is_mapped = get_mesh(), axis_name or jax.sharding.get_abstract_mesh().manual_axes
    count = jax.lax.axis_size(axis_name) if axis_name else 1 if is_mapped else mesh.size
    shards = {name: split_devices(values, phase, count) for name, values in batch.items()}
    if is_mapped or count == 1:
        index = jax.lax.axis_index(axis_name) if axis_name else 0
        shard = {name: values[index] for name, values in shards.items()}
        return plan.build_step(phase, count, axis_name)(state, shard, progress)

    replicated, sharded = PartitionSpec(), PartitionSpec(DEVICE_AXIS)
    step = jax.shard_map(
        plan.build_step(phase, count),
        mesh=mesh,
        in_specs=(replicated, sharded, replicated),
        out_specs=replicated,
        check_vma=False,
    )
    return step(state, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), shards), progress)


def _select_phase(plan: TrainingPlan, batch: Batch) -> Phase:
    """Returns the phase of the tasks in `batch`. A single task takes the batch's size."""
    phases, size = list_phases(plan), len(batch["image"])
    if len(plan.settings.tasks) == 1 and size % phases[0].microbatch_count == 0:
        (task,) = phases[0].tasks
        task = dataclasses.replace(task, settings=dataclasses.replace(task.settings, batch=size))
        return dataclasses.replace(phases[0], tasks=(task,))
    names = {key.removeprefix(TASK_PREFIX) for key in batch if key.startswith(TASK_PREFIX)}
    for phase in phases:
        if names == {task.name for task in phase.tasks} and size == phase.batch_size:
            return phase
    sizes = {phase.name: phase.batch_size for phase in phases}
    raise UserError(
        f"A batch of {size} patches with the tasks {sorted(names)} fits no phase of the config, "
        f"{sizes}. Use the batches of make_batches, for the same config."
    )


def _complete_batch(batch: Batch, step: Array) -> Batch:
    """Returns the arrays that the objective reads, with defaults for those that `batch` lacks."""
    image, labels = jnp.float32(batch["image"]), batch["labels"].astype(jnp.uint8)
    seeds = batch.get("seeds", jnp.uint32(step * len(image) + jnp.arange(len(image))))
    _, _, background_mask = build_augmentation(AugmentSettings())(image, labels, seeds)
    return {
        "image": image,
        "labels": labels,
        "background_mask": batch.get("background_mask", background_mask),
        "seeds": seeds,
        "real": jnp.ones(len(image), bool),
    }


def _replace_optimizer(
    plan: TrainingPlan, transformation: optax.GradientTransformation | None
) -> TrainingPlan:
    """Returns `plan` with `transformation`, if any, in place of the config's optimiser."""
    if transformation is None:
        return plan
    if not isinstance(transformation, optax.GradientTransformation):
        raise UserError(
            f"optimizer must be an optax transformation, such as optax.adam(1e-3); "
            f"got {transformation!r}."
        )
    settings = plan.settings
    neutral = OptimizerSettings(
        roles=settings.optimizer.roles, loss_learning_rate=settings.optimizer.loss_learning_rate
    )
    optimizer = Optimizer(
        neutral, plan.network, settings.data.patch, transformation, freeze=settings.train.freeze
    )
    return dataclasses.replace(plan, optimizer=optimizer)
