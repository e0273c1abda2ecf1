"""Builds and validates the components of training from the settings, before any data is read."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax

from brats_jax.config.settings import Settings
from brats_jax.data.cache import CachedCase
from brats_jax.data.sampling import Sampler
from brats_jax.errors import UserError, make_list_error
from brats_jax.inference.decision_thresholds import validate_thresholds
from brats_jax.labels import LabelSchema
from brats_jax.losses.callbacks import CALLBACK_MESSAGE, has_host_callback
from brats_jax.models.adapters import reject_sown_logits
from brats_jax.models.freezing import freeze_modules
from brats_jax.models.network import Network, build_network
from brats_jax.train.averaging import average_weights, enable_averaging
from brats_jax.train.input.augment import Augmentation, build_augmentation
from brats_jax.train.objective import DEVICE_AXIS, Objective, make_objective
from brats_jax.train.optim import loss_parameters
from brats_jax.train.optim.compatibility import find_conflicts
from brats_jax.train.optim.optimizers import Optimizer
from brats_jax.train.partitioning import map_partitioned_step
from brats_jax.train.phases import Phase, plan_phases
from brats_jax.train.state import TrainState, create_train_state
from brats_jax.train.step import TrainStep, make_train_step, pmap_step

logger = logging.getLogger(__name__)

DEFAULT_POOL_SIZE = 32  # For augmentations that need whole cases, if `data.pool` is 0.


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """The components of training, each built from its section of `settings`."""

    settings: Settings
    network: Network
    augmentation: Augmentation
    optimizer: Optimizer
    phases: Sequence[Phase]

    def create_state(self) -> TrainState:
        """Returns the state before the first step, on the host."""
        seed, patch = self.settings.seed, self.settings.data.patch
        state = create_train_state(self.network, self.optimizer, seed, patch)
        state = state.replace(learnt=loss_parameters.create_states(self.phases))
        return enable_averaging(state) if self.settings.train.average_weights else state

    def build_sampler(self, cases: Sequence[CachedCase], *, pooled: bool = True) -> Sampler:
        """Returns a patch sampler for `cases`. Unless `pooled`, it uses no on-device pool."""
        data = self.settings.data
        if not pooled:
            data = dataclasses.replace(data, pool=0)
        elif self.settings.augment.needs_whole_cases and not data.pool:
            data = dataclasses.replace(data, pool=DEFAULT_POOL_SIZE)
        return Sampler(cases, self.settings.seed, data, self.network.model.context)

    def build_objective(
        self, phase: Phase, device_count: int, axis_name: str | None = DEVICE_AXIS
    ) -> Objective:
        """Returns the loss terms' function for `phase` on `device_count` devices."""
        return make_objective(
            self.network,
            self.augmentation,
            phase,
            device_count,
            remat=self.settings.train.remat,
            deep_supervision=self.settings.train.deep_supervision,
            voxel_size=self.settings.data.voxel_size,
            axis_name=axis_name,
        )

    def build_step(
        self, phase: Phase, device_count: int, axis_name: str | None = DEVICE_AXIS
    ) -> TrainStep:
        """Returns the training step for `phase`, to be mapped over `device_count` devices.

        `axis_name` names the mapped axis. With None, the step runs unmapped on one device.
        """
        objective, train = self.build_objective(phase, device_count, axis_name), self.settings.train
        step = make_train_step(objective, self.optimizer, phase, axis_name)
        if train.average_weights:
            first_step = train.steps - round(train.average_weights * train.steps)
            # Half a step earlier, since the progress is rounded to float32.
            step = average_weights(step, phase.get_progress(first_step - 0.5))
        # The precision also applies to augmentation, losses and Muon.
        return self.network.set_matmul_precision()(step)

    def map_step(
        self, step: Callable[..., Any], *, donate: bool, devices: Sequence[Any] | None = None
    ) -> Callable[..., Any]:
        """Returns `step` mapped over `devices` as by `pmap_step`, with any spatial partitions."""
        if (partition_count := self.settings.train.spatial_partitions) > 1:
            return map_partitioned_step(step, partition_count, donate=donate, devices=devices)
        return pmap_step(step, donate=donate, devices=devices)


def make_plan(
    settings: Settings, schema: LabelSchema, *, is_resuming: bool = False
) -> TrainingPlan:
    """Returns the plan for `settings`, on data with the label schema `schema`.

    Settings that the optimiser cannot honour are an error. With `is_resuming` they are a warning,
    since a stored run's settings cannot change.
    """
    network = build_network(settings.model, settings.targets, schema, settings.train.precision)
    network.validate_input_size("data.patch", settings.data.patch)
    network.validate_input_size("predict.tile", settings.predict.tile)
    reject_sown_logits(network.model, network.get_input_shape(settings.data.patch))
    network = freeze_modules(network, settings.train.freeze, settings.data.patch)
    validate_thresholds(settings.predict.thresholds, schema)
    phases = plan_phases(
        settings.tasks, settings.train, network.model.heads, network.model.masks_rows
    )
    if jax.device_count() > 1:
        _reject_host_callbacks(phases, settings.data.patch)
    optimizer = Optimizer(
        settings.optimizer, network, settings.data.patch, freeze=settings.train.freeze
    )
    if conflicts := list(find_conflicts(optimizer, settings.tasks)):
        error = make_list_error(
            f"optimizer.name={settings.optimizer.name} does not fit:", conflicts
        )
        if not is_resuming:
            raise error
        logger.warning("%s\nThis stored run continues with its settings.", error)
    augmentation = build_augmentation(settings.augment, schema.sequences)
    return TrainingPlan(settings, network, augmentation, optimizer, phases)


def _reject_host_callbacks(phases: Sequence[Phase], patch: Sequence[int]) -> None:
    for task in {task.name: task for phase in phases for task in phase.tasks}.values():
        logits_shape = task.settings.batch, *patch, len(task.head.classes)
        for term in task.terms:
            is_plugin = ":" in task.settings.loss[term.name].fn
            if is_plugin and has_host_callback(term, logits_shape):
                raise UserError(
                    f"The loss {term.name} {CALLBACK_MESSAGE} Or train on one device, with "
                    "JAX_NUM_CPU_DEVICES=1 or CUDA_VISIBLE_DEVICES=0."
                )
