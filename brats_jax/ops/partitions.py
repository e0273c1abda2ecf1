"""Arrays that are split along their depth over the mesh axis `DEPTH_AXIS`.

XLA partitions any operation on them, so models and losses see whole patches. `map_slabs` is for
the operations whose reshapes would make it move more than halos.
"""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from brats_jax.ops.resample import Features

DEPTH_AXIS = "depth"
_BY_DEPTH = PartitionSpec(None, DEPTH_AXIS)


def is_partitioned(x: Array) -> bool:
    """Returns whether the current mesh splits `x`: a batch of volumes whose depth it divides."""
    count = _count_partitions()
    return count > 1 and x.ndim >= 4 and x.shape[1] % count == 0


def partition(x: Array) -> Array:
    """Returns `x`, split along axis 1 if the current mesh can."""
    if not is_partitioned(x):
        return x
    # Without the barrier, XLA keeps the complete array and slices it in each consumer.
    return jax.lax.optimization_barrier(jax.lax.with_sharding_constraint(x, _BY_DEPTH))


def replicate[T](tree: T) -> T:
    """Returns `tree`, with each array complete on every partition."""
    if _count_partitions() == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())


def map_slabs(function: Callable[[Array, Array], Array], x: Array, kernel: Array) -> Array:
    """Returns `function(slab, kernel)` of each device's slab of `x`, concatenated in depth."""
    return jax.shard_map(
        function,
        in_specs=(_BY_DEPTH, PartitionSpec()),
        out_specs=_BY_DEPTH,
        axis_names={DEPTH_AXIS},
        check_vma=False,
    )(x, kernel)


def exchange_halos(slab: Features) -> tuple[Array, Array]:
    """Inside `map_slabs`, returns the slices before and after `slab`: zeros outside the patch."""
    pairs = [(i, i + 1) for i in range(jax.lax.axis_size(DEPTH_AXIS) - 1)]
    # One strided slice, so that the backward pass pads one array instead of two.
    edges = jax.lax.slice_in_dim(slab, 0, None, max(1, slab.shape[1] - 1), axis=1)
    before = jax.lax.ppermute(edges[:, -1], DEPTH_AXIS, pairs)
    return before, jax.lax.ppermute(edges[:, 0], DEPTH_AXIS, [(j, i) for i, j in pairs])


def _count_partitions() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[DEPTH_AXIS] if DEPTH_AXIS in mesh.auto_axes else 1
