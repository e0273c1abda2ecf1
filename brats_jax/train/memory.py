"""Estimates the memory of a run from its trace, and explains running out of it."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from brats_jax.config.loading import apply_overrides
from brats_jax.config.settings import Settings
from brats_jax.data.cache import CachedCase
from brats_jax.data.formats.files import MAX_VOXEL_COUNT
from brats_jax.errors import UserError
from brats_jax.models.mode import Mode
from brats_jax.planning import memory
from brats_jax.planning.counting import get_variable_shapes
from brats_jax.planning.devices import Target, get_current_target
from brats_jax.planning.liveness import count_bytes, estimate_peak_bytes
from brats_jax.planning.memory import MemoryEstimate, Overrides, Remedy
from brats_jax.runtime import platform
from brats_jax.train.input import loader
from brats_jax.train.input.pool import count_volume_bytes
from brats_jax.train.objective import DEVICE_AXIS
from brats_jax.train.optim import loss_parameters
from brats_jax.train.phases import Phase, plan_phases
from brats_jax.train.plan import DEFAULT_POOL_SIZE, TrainingPlan
from brats_jax.train.validation_loss import PATCH_COUNT

WORKSPACE_FRACTION = 0.2  # Of the activations: convolutions' scratch space, and fragmentation.
CPU_WORKSPACE_FRACTION = 0.5  # XLA fuses less there. This and the next were fitted to peaks.
CPU_RUNTIME_BYTES = 1_300_000_000  # Python, the libraries and the compiler.
MAX_BYTES_PER_VOXEL = 8000  # Of a step's patches, in the widest shipped network on a CPU.
MAX_OVERSUBSCRIPTION = 1.5  # Of the physical memory. Below it, the estimate may be wrong.
FAILED_CAPACITY_FRACTION = 0.75  # Of the estimate of a run that has run out of memory.


class DataSize(NamedTuple):
    """The number of training cases, and the largest size of one along each axis, in voxels."""

    case_count: int
    max_shape: Sequence[int]


class MemoryEstimator:
    """Estimates the memory of `plan` on `target`. A call reuses the traces of earlier ones."""

    def __init__(self, plan: TrainingPlan, target: Target, data: DataSize) -> None:
        if math.prod(patch := plan.settings.data.patch) > MAX_VOXEL_COUNT:
            raise UserError(
                f"data.patch must have at most {MAX_VOXEL_COUNT:,} voxels; got {patch}."
            )
        self.plan, self.target, self.data = plan, target, data
        self.variables = get_variable_shapes(plan.network, patch)
        self._opt_state = jax.eval_shape(plan.optimizer.init, self.variables["params"])
        self._step_bytes: dict[Any, int] = {}
        self._estimate_tile_bytes = functools.cache(self._trace_tile_bytes)

    @property
    def phase(self) -> Phase:
        """The phase with the largest batch."""
        return max(reversed(self.plan.phases), key=lambda phase: phase.batch_size)

    def apply_overrides(self, overrides: Overrides) -> Self:
        """Returns an estimator that shares these traces. `overrides` keep the model and patch."""
        settings, model = apply_overrides(self.plan.settings, overrides), self.plan.network.model
        phases = plan_phases(settings.tasks, settings.train, model.heads, model.masks_rows)
        estimator = copy.copy(self)
        estimator.plan = dataclasses.replace(self.plan, settings=settings, phases=phases)
        return estimator

    def estimate(self, overrides: Overrides, device_count: int) -> MemoryEstimate:
        """Returns the estimate on `device_count` devices, after `apply_overrides`."""
        changed, network = self.apply_overrides(overrides), self.plan.network
        settings, phase = changed.plan.settings, changed.phase
        *patch_shape, channel_count = network.get_input_shape(settings.data.patch)
        patch_bytes = count_volume_bytes(patch_shape, channel_count)
        microbatch_bytes = phase.count_rows_per_device(device_count) * patch_bytes
        with platform.assume_platform(self.target.platform):
            activations = changed._estimate_step_bytes(device_count) // phase.partition_count
            if phase.partition_count > 1:  # Each device augments whole patches, in float32.
                activations += 4 * microbatch_bytes
            activations = max(activations, self._estimate_validation_bytes(settings))

        case_bytes = count_volume_bytes(self.data.max_shape, channel_count)
        pool = self.count_pooled_cases(settings) * case_bytes
        is_pool_too_large = pool > loader.MAX_POOL_FRACTION * self.target.capacity_bytes
        if is_pool_too_large and not settings.augment.needs_whole_cases:
            pool, is_pool_too_large = 0, False  # The host extracts the patches instead.
        is_shared = self.target.platform.shares_memory
        copy_count = device_count if is_shared else 1
        queue_length = loader.BATCHES_PER_THREAD * (
            loader.count_threads() if is_shared else loader.MAX_THREADS
        )
        if pool:  # Only the patches of the validation loss then come from the host.
            queue_length = min(queue_length, math.ceil(PATCH_COUNT / phase.batch_size))
        workspace_fraction = CPU_WORKSPACE_FRACTION if is_shared else WORKSPACE_FRACTION
        workspace = int(workspace_fraction * copy_count * activations)
        return MemoryEstimate(
            state=copy_count * self._count_state_bytes(settings),
            activations=copy_count * activations,
            pool=pool + copy_count * queue_length * phase.microbatch_count * microbatch_bytes,
            runtime=workspace + CPU_RUNTIME_BYTES * is_shared,
            capacity=self.target.capacity_bytes,
            is_pool_refused=is_pool_too_large,
        )

    def find_remedies(self) -> list[Remedy]:
        """Returns the changes with which the run would fit."""
        settings = self.plan.settings
        pool_size = self.count_pooled_cases(settings)
        return memory.find_remedies(settings, self.target.device_count, pool_size, self.estimate)

    def count_pooled_cases(self, settings: Settings) -> int:
        """Returns the number of cases that `settings` keep on each device."""
        pool_size = settings.data.pool or DEFAULT_POOL_SIZE * settings.augment.needs_whole_cases
        return min(pool_size, self.data.case_count)

    def _count_state_bytes(self, settings: Settings) -> int:
        train, parameter_bytes = settings.train, count_bytes(self.variables["params"])
        state = count_bytes([self.variables, self._opt_state])
        state += parameter_bytes * bool(train.average_weights)
        gradients = parameter_bytes * (2 if train.accumulate > 1 else 1)
        rounded_weights = parameter_bytes // 2 * (self.plan.network.dtype != "float32")
        # The validation loss runs the step on a copy of the state.
        return state * (2 if train.validation_losses else 1) + gradients + rounded_weights

    def _estimate_step_bytes(self, device_count: int) -> int:
        """Returns the activations' bytes in a replica of the step, as if that were one device."""
        key = self.plan.settings.train.remat, self.phase.count_rows_per_device(device_count)
        if key not in self._step_bytes:
            self._step_bytes[key] = self._trace_step_bytes(self.phase.count_replicas(device_count))
        return self._step_bytes[key]

    def _trace_step_bytes(self, replica_count: int) -> int:
        plan, phase = self.plan, dataclasses.replace(self.phase, partition_count=1)
        objective, patch = plan.build_objective(phase, replica_count), plan.settings.data.patch
        rows = phase.count_rows_per_device(replica_count)
        image_shape = rows, *plan.network.get_input_shape(patch)[1:]
        microbatch = {
            "image": jax.ShapeDtypeStruct(image_shape, jnp.float16),
            "labels": jax.ShapeDtypeStruct((rows, *patch), jnp.uint8),
            "seeds": jax.ShapeDtypeStruct((rows,), jnp.uint32),
            "real": jax.ShapeDtypeStruct((rows,), bool),
        }

        def compute_gradients(variables: Any, opt_state: Any, microbatch: Any) -> Any:
            def compute_loss(params: Any) -> Any:
                current = {"batch_stats": {}, **variables, "params": variables["params"] | params}
                return sum(objective(current, loss_params, microbatch)[0].values())

            loss_states = loss_parameters.create_states([phase])
            loss_params = loss_parameters.get_active_values(loss_states, phase)
            tasks = [task.name for task in phase.tasks]
            point = plan.optimizer.get_gradient_point(variables["params"], opt_state, tasks)
            return jax.value_and_grad(compute_loss)(point)

        trace = jax.make_jaxpr(compute_gradients, axis_env=[(DEVICE_AXIS, replica_count)])
        return self._estimate_peak_bytes(trace(self.variables, self._opt_state, microbatch))

    def _estimate_validation_bytes(self, settings: Settings) -> int:
        network, shape = self.plan.network, self.data.max_shape
        sizes = zip(settings.predict.tile, shape, network.model.multiple, strict=True)
        tile = tuple(size or m * math.ceil(n / m) for size, n, m in sizes)
        tile_count = min(
            max(1, self.target.platform.voxels_per_call // math.prod(tile)),
            np.ceil(np.divide(shape, settings.predict.output_size or tile)).prod(),
        )
        # Each head's sums and their normalised copy, and the image and its padded copy.
        map_count = 2 * len(network.model.heads) * len(network.schema.tissues)
        volume_bytes = 4 * math.prod(shape) * (map_count + len(network.schema.sequences))
        return volume_bytes + self._estimate_tile_bytes(tile, int(tile_count))

    def _trace_tile_bytes(self, tile: tuple[int, ...], tile_count: int) -> int:
        network = self.plan.network
        tiles = jax.ShapeDtypeStruct((tile_count, *network.get_input_shape(tile)[1:]), jnp.float16)
        trace = jax.make_jaxpr(lambda variables, tiles: network(variables, tiles, Mode()))
        return self._estimate_peak_bytes(trace(self.variables, tiles))

    def _estimate_peak_bytes(self, traced: Any) -> int:
        """Gradients and rounded weights have a parameter's shape, and count as state."""
        parameter_shapes = {leaf.shape for leaf in jax.tree.leaves(self.variables["params"])}
        return estimate_peak_bytes(traced.jaxpr, parameter_shapes)


@contextlib.contextmanager
def explain_memory_errors(plan: TrainingPlan, cases: Sequence[CachedCase]) -> Iterator[None]:
    """Turns running out of memory, while `plan` trains on `cases`, into a `UserError` with advice.

    An operating system kills a process instead, so on a CPU a far too large step is refused first.
    """
    target = get_current_target()
    data = DataSize(len(cases), np.max([case.shape for case in cases], 0).tolist())
    if target.platform.shares_memory and jax.process_count() == 1:
        _refuse_oversized_step(plan, target, data)
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        texts = "resource_exhausted", "out of memory"
        if not (isinstance(error, MemoryError) or any(t in str(error).lower() for t in texts)):
            raise
        estimator = MemoryEstimator(plan, target, data)
        estimate = estimator.estimate({}, target.device_count)
        cause = _describe_excess(estimate)
        if estimate.fits:
            cause += " Another program may be using it, or the estimate is too low."
            capacity = int(FAILED_CAPACITY_FRACTION * estimate.total)
            estimator.target = target._replace(capacity_bytes=capacity)
        raise _make_memory_error(f"Training ran out of memory. {cause}", estimator) from error


def _refuse_oversized_step(plan: TrainingPlan, target: Target, data: DataSize) -> None:
    sample_count = max(phase.batch_size // phase.microbatch_count for phase in plan.phases)
    voxel_count = sample_count * math.prod(plan.settings.data.patch)
    if MAX_BYTES_PER_VOXEL * voxel_count > target.capacity_bytes:  # A usual run is not traced.
        estimator = MemoryEstimator(plan, target, data)
        estimate = estimator.estimate({}, target.device_count)
        if estimate.total > MAX_OVERSUBSCRIPTION * estimate.capacity:
            cause = f"Training would run out of memory. {_describe_excess(estimate)}"
            raise _make_memory_error(cause, estimator)


def _describe_excess(estimate: MemoryEstimate) -> str:
    return (
        f"It needs an estimated {estimate.format_text()}, and the device has "
        f"{estimate.capacity / 1e9:.2f} GB."
    )


def _make_memory_error(cause: str, estimator: MemoryEstimator) -> UserError:
    advice = memory.format_remedies(estimator.find_remedies(), estimator.target.device_count)
    return UserError(
        f"{cause}\n{advice}\nOnce a run has logged a step, a change to any key but train.remat "
        "and train.spatial_partitions needs another --workdir."
    )
