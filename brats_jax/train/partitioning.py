"""Maps a step over replicas that each consist of several devices (`train.spatial_partitions`)."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from brats_jax.ops.partitions import DEPTH_AXIS
from brats_jax.runtime import startup
from brats_jax.train.objective import DEVICE_AXIS

_REPLICATED, _BY_REPLICA = PartitionSpec(), PartitionSpec(DEVICE_AXIS)


def map_partitioned_step(
    step: Callable[..., Any],
    partition_count: int,
    *,
    donate: bool,
    devices: Sequence[Any] | None = None,
) -> Callable[..., Any]:
    """Like `pmap_step`, but `step` runs once on each `partition_count` consecutive `devices`.

    Those get the same rows of the batch. `DEVICE_AXIS` is mapped as under `jax.pmap`, and XLA
    partitions the step over `DEPTH_AXIS`.
    """
    devices = devices or sorted(jax.devices(), key=lambda device: device.process_index)
    device_mesh = Mesh(devices, DEVICE_AXIS)
    mesh = Mesh(np.reshape(devices, (-1, partition_count)), (DEVICE_AXIS, DEPTH_AXIS))
    in_specs = _REPLICATED, _BY_REPLICA, _REPLICATED

    def run_replica(state: Any, batch: Any, progress: Any) -> Any:
        return step(state, jax.tree.map(lambda x: x[0], batch), progress)

    def run_replicas(state: Any, batch: Any, progress: Any) -> Any:
        # Declares a replica's copies of its rows to be one replicated array. No data moves.
        batch = jax.shard_map(
            lambda rows: rows,
            mesh=mesh,
            in_specs=PartitionSpec(mesh.axis_names),
            out_specs=_BY_REPLICA,
            check_vma=False,
        )(batch)
        return jax.shard_map(
            run_replica,
            mesh=mesh,
            in_specs=in_specs,
            out_specs=_REPLICATED,
            axis_names={DEVICE_AXIS},
            check_vma=False,
        )(state, batch, progress)

    jitted = jax.jit(
        run_replicas,
        in_shardings=tuple(NamedSharding(device_mesh, spec) for spec in in_specs),
        out_shardings=NamedSharding(device_mesh, _REPLICATED),
        donate_argnums=(0,) if donate else (),
        compiler_options=startup.get_compiler_options(),
    )

    def run_on_processes(*args: Any) -> Any:
        """Takes and returns each process's own arrays, as `jax.pmap` does."""
        results = jitted(
            *multihost_utils.host_local_array_to_global_array(args, device_mesh, in_specs)
        )
        return multihost_utils.global_array_to_host_local_array(results, device_mesh, _REPLICATED)

    return run_on_processes if device_mesh.is_multi_process else jitted
