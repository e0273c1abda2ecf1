"""Converts between the API's flat batches and the step's (device, microbatch, row) layout.

A flat batch has each task's patches in turn, without padding, on any number of devices.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Shaped

from brats_jax.train.objective import DEVICE_AXIS
from brats_jax.train.phases import Phase
from brats_jax.train.plan import TrainingPlan

TASK_PREFIX = "task/"  # Of the keys that name a batch's tasks, and so its phase.

Flat = Shaped[Array, "batch ..."]
ByDevice = Shaped[Array, "device microbatch row ..."]


def get_mesh() -> Mesh:
    """Returns the mesh of this process's devices."""
    return Mesh(jax.local_devices(), DEVICE_AXIS)


def list_phases(plan: TrainingPlan) -> list[Phase]:
    """Returns the phases of `plan`, with whole patches on each device."""
    return [dataclasses.replace(phase, partition_count=1) for phase in plan.phases]


def merge_devices(values: ByDevice, phase: Phase) -> Flat:
    """Returns the patches of `phase` in `values` along one axis."""
    ordered = jax.lax.collapse(jnp.moveaxis(values, 0, 2), 1, 3)
    ranges = phase.get_batch_indices(len(values)).values()
    return jnp.concatenate([jax.lax.collapse(ordered[:, r.start : r.stop], 0, 2) for r in ranges])


def split_devices(values: Flat, phase: Phase, device_count: int) -> ByDevice:
    """The inverse of `merge_devices`, for `device_count` devices. Padding is zero."""
    count, shape = phase.microbatch_count, values.shape[1:]
    row_count, start = phase.count_rows_per_device(device_count), 0
    ordered = jnp.zeros((count, row_count * device_count, *shape), values.dtype)
    for indices in phase.get_batch_indices(device_count).values():
        patches = values[start : start + count * len(indices)].reshape(count, -1, *shape)
        ordered = ordered.at[:, indices.start : indices.stop].set(patches)
        start += count * len(indices)
    return jnp.moveaxis(ordered.reshape(count, row_count, device_count, *shape), 2, 0)
